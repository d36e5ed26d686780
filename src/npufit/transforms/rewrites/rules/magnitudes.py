"""The length of a pair of values, with no square on the way."""

import math

import numpy as np
import onnx_ir as ir

from npufit.analysis.floors import floored, squared
from npufit.graph.axes import axes_of
from npufit.graph.declined import need, need_shape
from npufit.graph.queries import given, is_constant, made_by
from npufit.graph.work import is_view
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import BEFORE_THE_RANGES, rule

# With these, the length is right to 0.11%.
_DIRECTIONS = 48
# Of the tensor with a channel for each direction.
_MOST_VALUES = 4 << 20


@rule(
    "NF609",
    "Pow ReduceL2 Sqrt",
    "adds up the pair's shadows in 48 directions, with no square",
    exact=False,
    asked_by=(BEFORE_THE_RANGES,),
    finer_than_int8=True,
)
def magnitude_by_directions(new: Attempt) -> ir.Value:
    """For the root of a sum of two squares, as in a spectrum. A square has twice the decibels of
    its root, so even 16 bits lose the quiet values. This form is off by 0.11% at most, for values
    of any size; with an epsilon, by twice that. An int8 `build` uses it without --approximate on a
    chip whose higher precision is int16."""
    root = floored(new.node.outputs[0])
    if new.node.op_type == "ReduceL2":
        pair = _halves(new, new.x, new.node)
    else:
        need((root.power, root.gain) == (0.5, 1), "it is no plain root")
        need(not root.drops_nan and root.ceiling is None, "it has more than a floor")
        need(all(map(is_view, root.moves)), "its values are moved before the root")
        pair = _pair_in(new, root.base)
    shape = need_shape(new.floats(pair[0]))
    need(shape == need_shape(pair[1]) and not any(map(is_constant, pair)), "they are not alike")
    need(_DIRECTIONS * math.prod(shape) <= _MOST_VALUES, "the tensor is too large")
    sides = [size for size in shape if size > 1] or [1]
    first, second = (new.reshape(own, [1, 1, math.prod(sides[:-1]), sides[-1]]) for own in pair)
    length = _length(new, first, second)
    if root.floor and root.adds:
        length = _length(new, length, math.sqrt(root.floor))
    elif root.floor:
        length = new.op("Clip", length, new.weights(math.sqrt(root.floor)))
    return new.reshape(length, new.output_shape)


def _pair_in(new: Attempt, total: ir.Value) -> list[ir.Value]:
    node = need(made_by(total, "Add", "ReduceSum", "ReduceSumSquare"), "it is of no sum")
    terms = given(node.inputs)[: 2 if node.op_type == "Add" else 1]
    if node.op_type != "ReduceSumSquare":
        terms = [need(squared(term), "it is of no sum of squares") for term in terms]
    return terms if terms[1:] else _halves(new, terms[0], node)


def _halves(new: Attempt, value: ir.Value, reduction: ir.Node) -> list[ir.Value]:
    shape = need_shape(value)
    axes = [axis for axis in axes_of(reduction) or () if shape[axis] > 1]
    need([shape[axis] for axis in axes] == [2], "it is of no pair")
    return [new.slice(value, axes[0], start, start + 1) for start in (0, 1)]


def _length(new: Attempt, first: ir.Value, second: ir.Value | float) -> ir.Value:
    """The positive parts of a vector's shadows add up to a fixed multiple of its length."""

    def conv(image: ir.Value, weights: Array, *bias: Array) -> ir.Value:
        constants = map(new.weights, (weights[..., None, None], *bias))
        return new.op("Conv", image, *constants, kernel_shape=[1, 1])

    half_a_step = math.pi / _DIRECTIONS
    angles = (2 * np.arange(_DIRECTIONS)[:, None] + 1) * half_a_step
    if isinstance(second, float):
        shadows = conv(first, np.cos(angles), second * np.sin(angles[:, 0]))
    else:
        # A Concat of single channels can leave the NPU, and a Relu after a sum can be a table.
        pair = new.op("Add", conv(first, np.eye(2, 1)), conv(second, np.eye(2, 1, -1)))
        shadows = conv(pair, np.hstack([np.cos(angles), np.sin(angles)]))
    # The sum lies between 1 / tan and 1 / sin of half a step.
    share = 2 * math.sin(half_a_step) / (1 + math.cos(half_a_step))
    return conv(new.op("Relu", shadows), np.full((1, _DIRECTIONS), share))
