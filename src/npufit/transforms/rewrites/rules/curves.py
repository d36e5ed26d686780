"""Roots and divisions as straight pieces, for a chip that has only integer Convs and Relu."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import given, is_constant, is_one_number, name_of, read_by
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

# With this ratio between the ends of a piece, 1 / sqrt(x) is right to 0.1%, and 1 / x to 0.3%.
_RATIO = 1.16
# A chip computes this many channels at once.
_BLOCK = 16
_WIDEST = 1e6
# Of the tensor with a channel for each piece.
_MOST_VALUES = 4 << 20
# Beyond the samples' values, on each side.
_ROOM = 4.0


@rule(
    "NF608",
    "Div Pow Reciprocal Sqrt",
    "follows the curve with straight pieces in two Convs",
    exact=False,
    finer_than_int8=True,
)
def power_as_pieces(new: Attempt) -> dict[ir.Value, ir.Value]:
    """For positive values, from a quarter of the samples' lowest to four times their highest. Past
    that it stays at its value on the edge. It is off by 0.3% at most, which is less than a step of
    int8. So an int8 `build` uses it without --approximate where the chip would refuse the node."""
    node, result = new.node, new.node.outputs[0]
    if node.op_type == "Div":
        return {result: _quotient(new, node, given(node.inputs)[1], -1.0)}
    exponent = {"Reciprocal": -1.0, "Sqrt": 0.5}.get(node.op_type)
    if exponent is None:
        need(is_one_number(node.inputs[1]), "it has several exponents")
        exponent = float(need_constant(node.inputs[1]).item())
        need(-1 <= exponent < 1, "its curve is too steep")
    division = read_by(result, "Div", "Reciprocal")
    if exponent > 0 and division and division.inputs.index(result) == len(division.inputs) - 1:
        return {division.outputs[0]: _quotient(new, division, new.x, -exponent)}
    return {result: _power(new, new.x, exponent)}


def _quotient(new: Attempt, division: ir.Node, base: ir.Value, exponent: float) -> ir.Value:
    """Its dividend, times that power of the base."""
    need(not is_constant(base), "its divisor is constant")
    dividend = given(division.inputs)[0]
    if division.op_type == "Reciprocal":
        return _power(new, base, exponent)
    if is_one_number(dividend):
        curve = _power(new, base, exponent, float(need_constant(dividend).item()))
        return new.reshape(curve, need_shape(division.outputs[0]))
    return new.op("Mul", dividend, _power(new, base, exponent))


def _power(new: Attempt, x: ir.Value, exponent: float, gain: float = 1.0) -> ir.Value:
    low, high = new.ranges.get(name_of(new.floats(x)), (math.nan, math.nan))
    need(0 <= low <= high < math.inf and high, "the samples give it no positive range")
    need(exponent > 0 or high < _WIDEST * low, "its divisor comes too near to zero")
    low, high = max(low, high / _WIDEST) / _ROOM, high * _ROOM
    new.covered[x] = low, high
    return _pieces(new, x, lambda values: gain * values**exponent, low, high)


def _pieces(
    new: Attempt, x: ir.Value, curve: Callable[[Array], Array], low: float, high: float
) -> ir.Value:
    """Each channel falls from 1 to 0 at a place of its own, so all can share one int8 scale."""
    shape = need_shape(x)
    count = _BLOCK * math.ceil(math.log(high / low, _RATIO) / _BLOCK)
    need(count * math.prod(shape) <= _MOST_VALUES, "the tensor is too large")
    ends = np.geomspace(low, high, count)
    # A chord lies on one side of the curve, so its ends move by half of that distance.
    middles = (ends[1:] + ends[:-1]) / 2
    sag = (curve(ends[1:]) + curve(ends[:-1])) / 2 / curve(middles) - 1
    heights = curve(ends) / (1 + sag[0] / 2)
    bends = np.diff([0, *(np.diff(heights) / np.diff(ends)), 0])
    first = new.weights(-1 / ends).reshape(count, 1, 1, 1), new.weights(np.ones(count))
    second = new.weights(bends * ends).reshape(1, count, 1, 1), new.weights(heights[-1:])
    is_image = len(shape) == 4 and shape[1] == 1
    image = x if is_image else new.reshape(x, [1, 1, math.prod(shape[:-1]), *(shape[-1:] or [1])])
    falls = new.op("Relu", new.op("Conv", image, *first, kernel_shape=[1, 1]))
    return new.reshape(new.op("Conv", falls, *second, kernel_shape=[1, 1]), shape)
