"""int8 weights beside float activations. One token of a decoder waits for its weights alone."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from npufit.backends.int8_sums import channel_axis
from npufit.model.edit import Editor
from npufit.model.graph import attribute, constant
from npufit.model.simplify import drop_unused
from npufit.quantization.layers import WEIGHT_STEPS


def with_int8_weights(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy in which these layers read their weights through a DequantizeLinear."""
    model = model.clone()
    editor, made = Editor(model), dict[object, ir.Value]()
    for node in [each for each in model.graph if each.name in names]:
        weights, turned = np.asarray(constant(node.inputs[1])), bool(attribute(node, "transB"))
        if not np.isfinite(weights).all() or (node.op_type != "Conv" and weights.ndim != 2):
            continue
        if turned:  # onnxruntime has no kernel for these weights the other way round
            weights = weights.T
            del node.attributes["transB"]
        axis = channel_axis(node)
        if (key := (node.inputs[1], turned, axis)) not in made:
            others = tuple(each for each in range(weights.ndim) if each != axis)
            steps = np.abs(weights).max(axis=others, keepdims=True, initial=0) / WEIGHT_STEPS
            steps[steps < np.finfo(np.float32).tiny] = 1
            integers = np.rint(weights / steps).astype(np.int8, order="C")
            draft, zeros = editor.draft(node), np.zeros(steps.size, np.int8)
            made[key] = draft.op("DequantizeLinear", integers, steps.ravel(), zeros, axis=axis)
            draft.keep_node()
        node.replace_input_with(1, made[key])
    drop_unused(model)
    return model
