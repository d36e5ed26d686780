"""Approximations of the functions that an NPU lacks, in steps that fp16 can hold."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import attribute, name_of
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule
from npufit.transforms.rewrites.rules.reductions import largest

_LARGEST_EXPONENT = 11.0  # e to this power is near fp16's end
_LARGEST_TO_SQUARE = 250.0  # in fp16
_MOST_TRIPLINGS = 3
_WIDEST_LOGARITHM = 1e7


def _odd_polynomial(
    new: Attempt, x: ir.Value, function: Callable[[Array], Array], reach: float, terms: int
) -> ir.Value:
    """The least-squares fit of an odd function on [-reach, reach]."""
    points = reach * np.cos(np.linspace(0, np.pi / 2, 200, endpoint=False))
    powers = points[:, None] ** (2 * np.arange(terms) + 1)
    first, *rest = np.linalg.lstsq(powers, function(points), rcond=None)[0][::-1].tolist()
    square = new.op("Mul", x, x)
    result = new.op("Add", new.op("Mul", square, first), rest[0])
    for coefficient in rest[1:]:
        result = new.op("Add", new.op("Mul", result, square), coefficient)
    return new.op("Mul", result, x)


def _exp(new: Attempt, x: ir.Value) -> ir.Value:
    x = new.op("Clip", x, None, _LARGEST_EXPONENT)
    return new.op("Div", new.op("Sigmoid", x), new.op("Sigmoid", new.op("Mul", x, -1.0)))


def _log(new: Attempt, x: ir.Value, low: float, high: float) -> ir.Value:
    need(high / low <= _WIDEST_LOGARITHM and low >= 6e-5, "its range is too wide for fp16")
    centre, spread = (low * high) ** 0.125, (high / low) ** 0.125
    root = new.op("Sqrt", new.op("Sqrt", x))
    ratio = new.op("Div", new.op("Sub", root, centre), new.op("Add", root, centre))
    reach = max((spread - 1) / (spread + 1), 0.1)
    logarithm = _odd_polynomial(new, ratio, lambda t: 8 * np.arctanh(t), reach, 4)
    return new.op("Add", logarithm, 4 * math.log(centre))


@rule("NF600", "Cosh Exp Sinh", "divides two Sigmoids", exact=False)
def exp_as_sigmoids(new: Attempt) -> ir.Value:
    """exp(x) = sigmoid(x) / sigmoid(-x). That holds while exp(x) fits fp16, and past x = 11 the
    result stays at its value there."""
    low, high = new.cover(new.x)
    operator = new.node.op_type
    need(max(high, high if operator == "Exp" else -low) <= _LARGEST_EXPONENT, "it is too large")
    if operator == "Exp":
        return _exp(new, new.x)
    both = _exp(new, new.x), _exp(new, new.op("Mul", new.x, -1.0))
    return new.op("Mul", new.op("Add" if operator == "Cosh" else "Sub", *both), 0.5)


@rule("NF601", "Erf", "approximates it with Tanh", exact=False)
def erf_as_tanh(new: Attempt) -> ir.Value:
    """The Tanh of a cubic, as in Gelu's Tanh form. It holds for all values."""
    new.cover(new.x)
    x = new.op("Clip", new.x, -4.0, 4.0)
    slope = 2 / math.sqrt(math.pi)
    factor = new.op("Add", new.op("Mul", new.op("Mul", x, x), 2 * 0.044715 * slope), slope)
    return new.op("Tanh", new.op("Mul", factor, x))


@rule("NF602", "Cos Sin", "approximates it with a polynomial", exact=False)
def sine_as_polynomial(new: Attempt) -> ir.Value:
    """A polynomial of a small angle, which is then tripled up to three times. Past the range that
    it covers, the result stays at its value on the edge."""
    low, high = new.cover(new.x)
    # Whole turns are taken off, so that the range lies around zero.
    phase = math.pi / 2 if new.node.op_type == "Cos" else 0.0
    shift = phase - 2 * math.pi * round(((low + high) / 2 + phase) / (2 * math.pi))
    reach = max(abs(low + shift), abs(high + shift), 1.0)
    triplings = max(0, math.ceil(math.log(reach / (math.pi / 2), 3)))
    need(triplings <= _MOST_TRIPLINGS, "its range is too wide for fp16")
    x = new.op("Clip", new.op("Add", new.x, shift), -reach, reach)
    small = new.op("Mul", x, 3.0**-triplings)
    sine = _odd_polynomial(new, small, np.sin, reach / 3**triplings, 4)
    for _ in range(triplings):
        factor = new.op("Add", new.op("Mul", new.op("Mul", sine, sine), -4.0), 3.0)
        sine = new.op("Mul", factor, sine)
    return sine


@rule("NF603", "Atan", "approximates it with a polynomial", exact=False)
def atan_as_polynomial(new: Attempt) -> ir.Value:
    """Halving the angle brings any value within [-1, 1], where a polynomial fits."""
    new.cover(new.x)
    x = new.op("Clip", new.x, -_LARGEST_TO_SQUARE, _LARGEST_TO_SQUARE)
    hypotenuse = new.op("Sqrt", new.op("Add", new.op("Mul", x, x), 1.0))
    half = new.op("Div", x, new.op("Add", hypotenuse, 1.0))
    return _odd_polynomial(new, half, lambda t: 2 * np.arctan(t), 1.0, 4)


@rule("NF604", "Log Pow ReduceLogSum", "approximates the logarithm with a polynomial", exact=False)
def log_as_polynomial(new: Attempt) -> ir.Value:
    """A polynomial in the fourth root, from half the smallest sampled value to twice the largest.
    Past that it flattens out. A power is the exponential of a multiple of it."""
    node, (low, high) = new.node, new.cover(new.x, positive=True)
    if node.op_type == "ReduceLogSum":
        count = math.prod(need_shape(new.x)) // math.prod(new.output_shape)
        total = new.op("ReduceSum", new.x, new.axes, keepdims=attribute(node, "keepdims", 1))
        return _log(new, total, low * count, high * count)
    logarithm = _log(new, new.x, low, high)
    if node.op_type == "Log":
        return logarithm
    return _exp(new, new.op("Mul", logarithm, new.weights(need_constant(node.inputs[1]))))


@rule("NF605", "LogSoftmax ReduceLogSumExp", "takes it from Softmax", exact=False)
def log_sum_exp_from_softmax(new: Attempt) -> ir.Value:
    """log(sum(exp(x))) = max(x) - log(max(softmax(x))). That logarithm's argument lies between 1/n
    and 1 whatever x is, so the approximation holds for all values."""
    x, axes = new.x, new.axes
    need(len(axes) == 1, "it has several axes")
    new.cover(x)
    likeliest = largest(new, new.op("Softmax", x, axis=axes[0]), axes)
    logarithm = _log(new, likeliest, 1 / need_shape(x)[axes[0]], 1.0)
    total = new.op("Sub", largest(new, x, axes), logarithm)
    if new.node.op_type == "LogSoftmax":
        return new.op("Sub", x, total)
    return new.reshape(total, new.output_shape)


@rule("NF606", "Acos Asin", "approximates it with a polynomial", exact=False)
def asin_as_polynomial(new: Attempt) -> ir.Value:
    """A polynomial in the tangent of half the angle. It holds on the whole domain, and stays at
    its value on the edge where the original would give NaN."""
    new.covered[new.x] = -1.0, 1.0
    x = new.op("Clip", new.x, -1.0, 1.0)
    square = new.op("Mul", new.op("Add", x, 1.0), new.op("Add", new.op("Mul", x, -1.0), 1.0))
    half = new.op("Div", x, new.op("Add", new.op("Sqrt", square), 1.0))
    angle = _odd_polynomial(new, half, lambda t: 2 * np.arctan(t), 1.0, 4)
    if new.node.op_type == "Asin":
        return angle
    return new.op("Add", new.op("Mul", angle, -1.0), math.pi / 2)


@rule("NF607", "Acosh Asinh Atanh", "approximates its logarithm with a polynomial", exact=False)
def inverse_hyperbolic(new: Attempt) -> ir.Value:
    """Each is a logarithm of a root, fitted on the range that the samples give. Past that it
    flattens out."""
    x, operator, (low, high) = new.x, new.node.op_type, new.cover(new.x)
    if operator == "Atanh":
        # Twice the range may leave the domain, so the distance to its end is halved instead.
        reach = (1 + max(map(abs, new.ranges[name_of(x)]))) / 2
        new.covered[x] = -reach, reach
        x = new.op("Clip", x, -reach, reach)
        ratio = new.op("Div", new.op("Add", x, 1.0), new.op("Add", new.op("Mul", x, -1.0), 1.0))
        need(reach < 1, "the samples reach the end of its domain")
        largest = (1 + reach) / (1 - reach)
        return new.op("Mul", _log(new, ratio, 1 / largest, largest), 0.5)
    reach = max(-low, high, 1.0)
    need(reach <= _LARGEST_TO_SQUARE, "it is too large")
    if operator == "Acosh":
        new.covered[x] = 1.0, reach
        x = new.op("Clip", x, 1.0, reach)
        root = new.op("Sqrt", new.op("Mul", new.op("Add", x, 1.0), new.op("Add", x, -1.0)))
        return _log(new, new.op("Add", x, root), 1.0, 2 * reach + 1)

    def of_positive(part: ir.Value) -> ir.Value:
        part = new.op("Clip", part, 0.0, reach)
        root = new.op("Sqrt", new.op("Add", new.op("Mul", part, part), 1.0))
        return _log(new, new.op("Add", part, root), 1.0, 2 * reach + 1)

    return new.op("Sub", of_positive(x), of_positive(new.op("Mul", x, -1.0)))
