"""int8 models on x86 processors without VNNI, which add each two products in 16 bits.

Such a sum saturates unless the two weights add up to 128 at most, as 255 * 129 > 32767.
"""

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import (
    PRODUCTS,
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    is_foreign,
    is_quantized,
    made_by,
    name_of,
    opset_of,
    read_by,
    set_input,
)
from npufit.runtime.saturation import SMALL_SUMS
from npufit.runtime.unsigned import OPERANDS
from npufit.tensors.spec import Array

LARGEST_PAIR = 128
_NEW_QLINEAR_MATMUL = 21


def channel_axis(node: ir.Node) -> int:
    """Of the output channels, in the weights of a Conv, Gemm or MatMul."""
    return int(node.op_type != "Conv" and not attribute(node, "transB", 0))


def largest_pairs(node: ir.Node, weights: Array) -> Array | None:
    """For each output channel: the largest weight, or sum of two that an engine adds together.

    None: the order of this node's sums is not known.
    """
    if node.op_type != "Conv" and not (node.op_type in ("Gemm", "MatMul") and weights.ndim == 2):
        return None
    # onnxruntime and OpenVINO both go through a window with its input channels innermost.
    ordered = np.moveaxis(np.moveaxis(weights, channel_axis(node), 0), 1, -1)
    rows = ordered.reshape(len(ordered), -1).astype(np.float32)
    largest: Array = np.abs(rows).max(axis=1, initial=0)
    if 1 < attribute(node, "group", 1) == len(weights) and weights.shape[1] == 1:
        return largest  # depthwise kernels add in 32 bits
    pairs = np.abs(rows[:, 1:] + rows[:, :-1]).max(axis=1, initial=0)
    return np.asarray(np.maximum(largest, pairs))


def for_any_processor(model: ir.Model) -> ir.Model:
    """The same model, marked if no sum can saturate, or else ready for the runtime's fix."""
    if not is_quantized(model.graph):
        return model
    model = model.clone()
    model.metadata_props.pop(SMALL_SUMS, None)
    if not model.functions and not any(map(_may_saturate, model.graph.all_nodes())):
        model.metadata_props[SMALL_SUMS] = "true"
        return model
    for number, node in enumerate(model.graph):
        _unshare_weights(model, node, number)
    for name, value in list(model.graph.initializers.items()):
        if not value.uses() and not value.is_graph_output() and not value.is_graph_input():
            del model.graph.initializers[name]
    return model


def _may_saturate(node: ir.Node) -> bool:
    if node.op_type in (*OPERANDS, "ConvInteger") or is_foreign(node):
        return True
    if node.op_type not in PRODUCTS:
        return False
    if is_constant(input_at(node, 1)):
        return _is_between_integers(node)
    source = made_by(input_at(node, 1), "DequantizeLinear")
    weights = constant(source.inputs[0]) if source else None
    if weights is None:
        return _comes_from_integers(input_at(node, 1))
    if not _comes_from_integers(node.inputs[0]):
        return False
    pairs = largest_pairs(node, weights) if weights.dtype == np.int8 else None
    return pairs is None or bool((pairs > LARGEST_PAIR).any())


def _is_between_integers(node: ir.Node) -> bool:
    """onnxruntime quantizes the float weights of such a node by itself."""
    last = read_by(node.outputs[0], "Clip", "Relu") or node
    rounded = read_by(last.outputs[0], "QuantizeLinear") is not None
    return rounded and made_by(node.inputs[0], "DequantizeLinear") is not None


def _comes_from_integers(value: ir.Value | None) -> bool:
    """An engine can move a DequantizeLinear down past any node but another product."""
    waiting, seen = given([value]), set[ir.Node]()
    while waiting:
        node = waiting.pop().producer()
        if node is None or node in seen or node.op_type in (*PRODUCTS, "Shape"):
            continue
        if node.op_type == "DequantizeLinear" or _casts_bytes(node):
            return True
        seen.add(node)
        waiting += given(node.inputs)
    return False


def _casts_bytes(node: ir.Node) -> bool:
    """OpenVINO takes that for a DequantizeLinear."""
    bytes_ = (ir.DataType.INT8, ir.DataType.UINT8)
    return node.op_type == "Cast" and given(node.inputs)[0].dtype in bytes_


def _unshare_weights(model: ir.Model, node: ir.Node, number: int) -> None:
    """onnxruntime fails to make weights unsigned if they are shared, or have no zero point."""
    if node.op_type == "DequantizeLinear":
        places, scale = (0, 2), constant(node.inputs[1])
        shape = None if scale is None else scale.shape
    elif node.op_type in OPERANDS:
        places, shape = OPERANDS[node.op_type].weights, ()
    else:
        return
    weights, zero = (input_at(node, place) for place in places)
    arrays = constant(weights), constant(zero) if given([zero]) else np.zeros(shape or (), np.int8)
    if weights is None or weights.dtype != ir.DataType.INT8 or shape is None:
        return
    if arrays[0] is None or arrays[1] is None:
        return
    # onnxruntime overlooks this version of the operator, so its weights are unsigned everywhere.
    overlooked = (
        node.op_type == "QLinearMatMul"
        and opset_of(model) >= _NEW_QLINEAR_MATMUL
        and given(node.inputs)[2].dtype == ir.DataType.UINT8
    )
    for place, old, array in zip(places, (weights, zero), arrays, strict=True):
        if old is None or not old.name or len(old.uses()) > 1 or overlooked:
            values = np.asarray(np.asarray(array).view(np.uint8) ^ 0x80 if overlooked else array)
            tensor = ir.tensor(values, name=f"{name_of(weights)}/{number}/{place}")
            own = ir.val(tensor.name, tensor.dtype, values.shape, const_value=tensor)
            model.graph.register_initializer(own)
            set_input(node, place, own)
