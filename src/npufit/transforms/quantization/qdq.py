"""A float model as standard QDQ: uint8 activations, and int8 weights with a scale a channel."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from npufit.analysis.ranges import Ranges
from npufit.backends.int8_sums import channel_axis, largest_pairs
from npufit.graph.edit import Editor
from npufit.graph.io import to_proto
from npufit.graph.lineage import make_names_unique, origins, set_origins
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    made_by,
    name_of,
    read_by,
    sole_consumer,
)
from npufit.runtime.onnxruntime_executor import VERSION
from npufit.transforms.quantization.layers import CONVOLUTIONS, PRODUCTS, WEIGHT_STEPS, has_weights

# The first with a scale for each channel, and the last that this onnxruntime has kernels for.
OLDEST_QDQ_OPSET, NEWEST_QDQ_OPSET = 13, 22 if VERSION.startswith("1.23.") else 23


def fold_batch_norms(model: ir.Model) -> None:
    """Left alone, each would stay in floats between a Conv and its activation."""
    editor = Editor(model)
    for node in [n for n in model.graph if n.op_type == "BatchNormalization"]:
        conv = made_by(node.inputs[0], "Conv")
        numbers = [array for array in map(constant, node.inputs[1:]) if array is not None]
        plain = len(numbers) == 4 and len(given(node.outputs)) == 1
        if not (plain and conv and has_weights(conv) and sole_consumer(conv.outputs[0])):
            continue
        scale, shift, mean, variance = numbers
        weights, *bias = (np.asarray(constant(value)) for value in given(conv.inputs[1:]))
        gain = scale / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
        draft = editor.draft(node)
        folded = (weights.T * gain).T.copy(), (sum(bias) - mean) * gain + shift
        result = draft.op("Conv", conv.inputs[0], *folded, **conv.attributes)
        set_origins(draft.nodes[0], origins(conv, node))
        draft.commit([result])


def with_plain_biases(model: ir.Model) -> None:
    """onnxruntime's quantizer takes a Gemm's bias only as one value for each column."""
    editor = Editor(model)
    for node in [n for n in model.graph if n.op_type == "Gemm" and has_weights(n)]:
        weights, bias = np.asarray(constant(node.inputs[1])), constant(input_at(node, 2))
        if bias is None or bias.shape == (columns := (weights.shape[channel_axis(node)],)):
            continue
        draft, own = editor.draft(node), {**node.attributes}
        if bias.ndim < 2 or len(bias) == 1:
            row = np.broadcast_to(bias.ravel(), columns).copy()
            draft.commit([draft.op("Gemm", *node.inputs[:2], row, **own)])
        else:
            product = draft.op("Gemm", *node.inputs[:2], **own)
            draft.commit([draft.op("Sum", product, bias * np.float32(attribute(node, "beta", 1)))])


def to_qdq(
    model: ir.Model, nodes: Sequence[ir.Node], ranges: Ranges, *, inputs_only: bool = False
) -> ir.Model:
    """With `inputs_only`, a Conv gives floats too, as a product always does."""
    from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import TensorsData

    from npufit.transforms.quantization.indexed_model import IndexedModel

    bounds = {name: tuple(np.array(pair, np.float32)[:, None]) for name, pair in ranges.items()}
    quantizer = QDQQuantizer(
        to_proto(model),
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, bounds),
        nodes_to_quantize=[name_of(node) for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        extra_options={
            "OpTypesToExcludeOutputQuantization": (*PRODUCTS, *CONVOLUTIONS * inputs_only),
            "TensorQuantOverrides": _weight_scales(nodes),
        },
    )
    quantizer.model = IndexedModel(quantizer.model.model)
    # It logs to the root logger, which installs a handler for good unless it has one.
    logging.root.addHandler(silent := logging.NullHandler())
    try:
        proto: onnx.ModelProto = quantizer.quantize_model()
    finally:
        logging.root.removeHandler(silent)
    quantized = ir.serde.deserialize_model(proto)
    quantized.graph.sort()
    make_names_unique(quantized)
    lineage = {name_of(node): origins(node) for node in model.graph}
    for node in quantized.graph:
        set_origins(node, lineage.get(name_of(node), ()))
    _keep_products_integer(quantized)
    if inputs_only:
        _unround_float_layers(quantized)
        _round_before_pools(quantized)
    return quantized


def _weight_scales(nodes: Sequence[ir.Node]) -> dict[str, list[dict[str, Any]]]:
    """Wide enough for each two neighbours' sum, so that no x86 processor saturates it.

    That costs a part of a bit, where 7-bit weights cost a whole one.
    """
    scales, zero = {}, np.array(0, np.int8)
    for node in filter(has_weights, nodes):
        weights, axis = given(node.inputs)[1], channel_axis(node)
        alike = all(has_weights(r) and channel_axis(r) == axis for r in weights.consumers())
        bounds = largest_pairs(node, np.asarray(constant(weights))) if alike else None
        if bounds is not None:
            # Given ranges instead, it takes seconds to turn them into these, channel by channel.
            steps = (bounds.astype(np.float64) / WEIGHT_STEPS).astype(np.float32)
            steps[steps < np.finfo(np.float32).tiny] = 1
            scales[name_of(weights)] = [
                {"axis": axis, "scale": np.array(step), "zero_point": zero} for step in steps
            ]
    return scales


def _unround_float_layers(model: ir.Model) -> None:
    """Such a layer may share its input with one in int8."""
    for node in filter(_has_float_weights, model.graph):
        floats = made_by(node.inputs[0], "DequantizeLinear")
        if integers := floats and made_by(floats.inputs[0], "QuantizeLinear"):
            node.replace_input_with(0, integers.inputs[0])


def _has_float_weights(node: ir.Node) -> bool:
    return node.op_type in (*CONVOLUTIONS, *PRODUCTS) and is_constant(node.inputs[1])


def _round_before_pools(model: ir.Model) -> None:
    """That changes no value, and the pool then reads a quarter of the bytes."""
    editor = Editor(model)
    for pool in [node for node in reversed(model.graph) if node.op_type == "MaxPool"]:
        after = read_by(pool.outputs[0], "QuantizeLinear")
        if after and len(given(pool.outputs)) == 1:
            draft, grid = editor.draft(pool), after.inputs[1:]
            integers = draft.op("QuantizeLinear", pool.inputs[0], *grid)
            pool.replace_input_with(0, draft.op("DequantizeLinear", integers, *grid))
            draft.keep_node()


def _keep_products_integer(model: ir.Model) -> None:
    """onnxruntime would merge a MatMul and the Add after it into a float Gemm, but not a Sum."""
    for node in model.graph:
        product = next(filter(None, (made_by(value, "MatMul") for value in node.inputs)), None)
        if node.op_type == "Add" and product and made_by(product.inputs[1], "DequantizeLinear"):
            node.op_type = "Sum"
