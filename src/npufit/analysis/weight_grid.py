"""Weights such as 0 to 15, which turn a Softmax over bins into a distance."""

import numpy as np
import onnx_ir as ir

from npufit.graph.axes import axes_of
from npufit.graph.queries import attribute, constant, given, made_by, static_shape
from npufit.graph.work import value_count
from npufit.tensors.spec import Array

_STEPS = 127
_MOST_BINS = 128


def offset_to_the_grid(node: ir.Node) -> float | None:
    """Less this, each weight is a whole number of int8's steps. None: no such layer, or no need."""
    weights = constant(node.inputs[1]) if node.op_type in ("Conv", "MatMul") else None
    if weights is None or not 1 < weights.size <= _MOST_BINS or not _sums_to_one(node):
        return None
    line = np.unique(weights).astype(np.float64)
    if len(line) < 3 or _is_whole(line * _STEPS / np.abs(line).max()):
        return None
    unit = np.diff(line).min()
    steps_a_unit = 2 * _STEPS // round(np.ptp(line) / unit)
    if not steps_a_unit or not _is_whole((line - line[0]) / unit):
        return None
    return float(line[-1] - unit * _STEPS / steps_a_unit)


def _is_whole(numbers: Array) -> bool:
    return np.allclose(numbers, np.round(numbers), rtol=0, atol=1e-3)


def _sums_to_one(node: ir.Node) -> bool:
    """Whether its one output weighs all the probabilities of one Softmax."""
    value, weights = given(node.inputs)[:2]
    shape, size = static_shape(value) or (), value_count(weights)
    axis = 1 if node.op_type == "Conv" else len(shape) - 1
    if shape[axis : axis + 1] != (size,) or any(attribute(node, "pads", ())):
        return False
    if attribute(node, "group", 1) != 1:
        return False
    while move := made_by(value, "Transpose"):
        axis, value = attribute(move, "perm", range(len(shape))[::-1])[axis], given(move.inputs)[0]
    softmax = made_by(value, "Softmax")
    return softmax is not None and axes_of(softmax) == (axis,)
