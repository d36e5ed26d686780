"""Divisions and logarithms near zero, in forms that fp16 holds."""

import math
from itertools import zip_longest

import onnx_ir as ir

from npufit.analysis.floors import Floored, division, floored
from npufit.codes import AT_AN_EDGE, LOST_FLOOR
from npufit.graph.declined import need, need_shape
from npufit.graph.queries import attribute, given, input_at
from npufit.profiles.constants import LEAST_FLOOR
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.in_range import InRange
from npufit.transforms.rewrites.rule import rule


@rule("NF593", "Div Mul", "divides in steps that fp16 holds", asked_by=(LOST_FLOOR, AT_AN_EDGE))
def divide_in_steps(new: Attempt) -> ir.Value:
    """A divisor such as max(length, 1e-12) or sqrt(power + 1e-14) becomes a product of factors,
    each at least 6e-5, and the tensor is divided by one after the other. So zeros stay zeros. A sum
    of squares in it is taken of rows that were divided by their own size."""
    dividend, divisor = need(division(new.node), "it divides no tensor by another")
    in_range = InRange(new)
    divisors = _whole_powers(new, *in_range.factors(divisor))
    factors, gain, above = [new.floats(dividend)], 1 / divisor.gain, floored(dividend)
    if 0 < above.floor < LEAST_FLOOR and above.power > 0:  # as in (a + e) / (b + e)
        factors, gain = _whole_powers(new, *in_range.factors(above)), gain * above.gain
    result = factors[0]
    for below, factor in zip_longest(divisors, factors[1:]):
        result = new.op("Div", result, below) if below else result
        result = new.op("Mul", result, factor) if factor else result
    return new.expanded(result if gain == 1 else new.op("Mul", result, gain), new.output_shape)


def _whole_powers(new: Attempt, factors: list[ir.Value], power: float) -> list[ir.Value]:
    whole, rest = divmod(power, 1)
    roots = [new.op("Sqrt", x) if rest == 0.5 else new.op("Pow", x, rest) for x in factors if rest]
    return [*(x for x in factors for _ in range(int(whole))), *roots]


@rule("NF594", "Log", "takes the Log of a root", asked_by=(LOST_FLOOR, AT_AN_EDGE))
def log_of_a_root(new: Attempt) -> ir.Value:
    """log(max(power, 1e-10)) is 4 log of its fourth root, which fp16 holds from silence to loud
    sound. The root is taken before any square can leave the range."""
    operand, in_range = floored(new.x), InRange(new)
    factors, power = in_range.factors(operand)
    # After these roots, the product of all factors is no smaller than one of them was.
    for _ in range(max(math.ceil(math.log2(len(factors))), 1)):
        factors, power = [new.op("Sqrt", factor) for factor in factors], 2 * power
    result = new.op("Mul", new.op("Log", new.chain("Mul", factors)), power)
    shift = math.log(operand.gain)
    return new.expanded(new.op("Add", result, shift) if shift else result, new.output_shape)


@rule("NF595", "LayerNormalization", "writes it out in fp16's range", asked_by=(AT_AN_EDGE,))
def layer_norm_in_range(new: Attempt) -> ir.Value:
    """For a chip whose own layer loses a small epsilon or variance. Each row is divided by its own
    size before it is squared."""
    node = new.node
    need(len(given(node.outputs)) == 1, "it has further outputs")
    axes = list(range(new.axes[0], len(need_shape(new.x))))
    result = new.op("Sub", new.x, new.op("ReduceMean", new.x, axes))
    variance = new.op("ReduceMean", new.op("Mul", result, result), axes)
    deviation = Floored(variance, attribute(node, "epsilon", 1e-5), adds=True, power=0.5)
    for divisor in _whole_powers(new, *InRange(new).factors(deviation)):
        result = new.op("Div", result, divisor)
    result, shift = new.op("Mul", result, node.inputs[1]), input_at(node, 2)
    return new.op("Add", result, shift) if shift else result
