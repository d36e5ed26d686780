"""int8 weights beside float activations. One token of a decoder waits for its weights alone."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from npufit.backends.int8_sums import channel_axis
from npufit.graph.edit import Draft, Editor
from npufit.graph.opsets.convert import convert
from npufit.graph.queries import attribute, constant, opset_of
from npufit.graph.simplifying.simplify import drop_unused
from npufit.tensors.spec import Array
from npufit.transforms.quantization.layers import PRODUCTS, WEIGHT_STEPS

# With a scale for each block, one large weight coarsens few others. It costs the engines no time.
_BLOCK, _OPSET_WITH_BLOCKS = 32, 21
# These change their meaning on the way to that opset, and the converter stops before it.
_CHANGED = ("DFT", "GridSample", "GroupNormalization")


def with_int8_weights(model: ir.Model, names: Collection[str], *, blocks: bool) -> ir.Model:
    """A copy in which these layers read their weights through a DequantizeLinear.

    With `blocks`, its opset may rise.
    """
    model = (_for_blocks(model) if blocks else model).clone()
    blocks = blocks and opset_of(model) >= _OPSET_WITH_BLOCKS
    editor, made = Editor(model), dict[object, ir.Value]()
    for node in [n for n in model.graph if n.name in names]:
        weights, turned = np.asarray(constant(node.inputs[1])), bool(attribute(node, "transB"))
        product = node.op_type in PRODUCTS
        if not np.isfinite(weights).all():
            continue
        if turned:  # onnxruntime has no kernel for these weights the other way round
            weights = weights.T
            del node.attributes["transB"]
        if (key := (node.inputs[1], turned, product)) not in made:
            draft = editor.draft(node)
            in_blocks = blocks and product and len(weights) % _BLOCK == 0
            made[key] = (_by_block if in_blocks else _by_channel)(draft, weights)
            draft.keep_node()
        node.replace_input_with(1, made[key])
    drop_unused(model)
    return model


def _for_blocks(model: ir.Model) -> ir.Model:
    stays = model.functions or any(node.op_type in _CHANGED for node in model.graph.all_nodes())
    if stays or opset_of(model) >= _OPSET_WITH_BLOCKS:
        return model
    return convert(model, _OPSET_WITH_BLOCKS)[0]


def _by_block(draft: Draft, weights: Array) -> ir.Value:
    integers, steps = _rounded(weights.reshape(-1, _BLOCK, weights.shape[1]), (1,))
    operands = integers.reshape(weights.shape), steps[:, 0]
    return draft.op("DequantizeLinear", *operands, axis=0, block_size=_BLOCK)


def _by_channel(draft: Draft, weights: Array) -> ir.Value:
    axis = channel_axis(draft.node)
    integers, steps = _rounded(weights, tuple(o for o in range(weights.ndim) if o != axis))
    zeros = np.zeros(steps.size, np.int8)
    return draft.op("DequantizeLinear", integers, steps.ravel(), zeros, axis=axis)


def _rounded(weights: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    steps = np.abs(weights).max(axis=axes, keepdims=True, initial=0) / WEIGHT_STEPS
    steps[steps < np.finfo(np.float32).tiny] = 1
    return np.rint(weights / steps).astype(np.int8, order="C"), steps
