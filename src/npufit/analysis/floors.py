"""The small number that keeps a divisor, or the operand of a Log, away from zero."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from npufit.graph.cut import upstream
from npufit.graph.queries import constant, given, input_at, is_constant, made_by, read_by
from npufit.graph.work import VIEWS

SPREADS = (*VIEWS, "Expand", "Tile", "Transpose")
_UNDEFINED_SOMEWHERE = ("Acos", "Acosh", "Asin", "Atanh", "Div", "Log", "Mod", "Pow", "Sqrt")
_GREATER, _LESS = ("Greater", "GreaterOrEqual"), ("Less", "LessOrEqual")


@dataclass(frozen=True)
class Floored:
    """gain * max(base, floor) ** power, or the same of base + floor."""

    base: ir.Value
    # 0: it has none.
    floor: float = 0.0
    adds: bool = False
    # Of a Clip with two ends.
    ceiling: ir.Value | None = None
    power: float = 1.0
    gain: float = 1.0
    # The nodes that move it after the floor, in their order.
    moves: tuple[ir.Node, ...] = ()
    # Whether the floor also takes the place of a NaN, as that of a Where can.
    drops_nan: bool = False


def scalar(value: ir.Value | None) -> float | None:
    """Of a constant whose values are all the same."""
    array = constant(value)
    same = array is not None and array.size and np.all(array == array.flat[0])
    return float(array.flat[0]) if array is not None and same else None


def floored(value: ir.Value) -> Floored:
    """Follows roots, reciprocals, gains and moves back to a floor, in any of its spellings."""
    node = value.producer()
    if node is None or node.domain:
        return Floored(value)
    operator, first = node.op_type, input_at(node, 0)
    if first and operator in SPREADS:
        inner = floored(first)
        return replace(inner, moves=(*inner.moves, node))
    if step := _power_and_gain(node):
        inner, power = floored(step[0]), step[1]
        return replace(inner, power=inner.power * power, gain=inner.gain**power * step[2])
    return _floor_at(node) or Floored(value)


def _power_and_gain(node: ir.Node) -> tuple[ir.Value, float, float] | None:
    operands = given(node.inputs)
    if node.op_type in ("Sqrt", "Reciprocal"):
        return operands[0], 0.5 if node.op_type == "Sqrt" else -1.0, 1.0
    if node.op_type not in ("Div", "Mul", "Pow"):
        return None
    (a, b), (left, right) = operands, map(scalar, operands)
    if node.op_type == "Pow":
        return (a, right, 1.0) if right and abs(right) <= 1 else None
    if right and right > 0:
        return a, 1.0, right if node.op_type == "Mul" else 1 / right
    if left and left > 0:
        return b, 1.0 if node.op_type == "Mul" else -1.0, left
    return None


def _floor_at(node: ir.Node) -> Floored | None:
    operator, operands = node.op_type, given(node.inputs)
    if operator == "Clip" and (floor := scalar(input_at(node, 1))) and floor > 0:
        return Floored(operands[0], floor, ceiling=input_at(node, 2))
    if operator == "Sub" and (floor := scalar(operands[1])) and floor < 0:
        return Floored(operands[0], -floor, adds=True)
    pair = operands[1:] if operator == "Where" else operands
    if operator not in ("Add", "Max", "Sum", "Where") or len(pair) != 2:
        return None
    for base, other in (pair, pair[::-1]):
        floor = scalar(other)
        if floor and floor > 0 and (operator != "Where" or _takes_the_larger(node, base, floor)):
            drops_nan = operator == "Where" and base is operands[1] and may_be_nan(base)
            return Floored(base, floor, operator in ("Add", "Sum"), drops_nan=drops_nan)
    return None


def chooses_a_floor(comparison: ir.Node) -> bool:
    """Then it is a Max, and makes no difference where its two sides are nearly equal."""
    where = read_by(comparison.outputs[0], "Where")
    return bool(where and _floor_at(where))


def may_be_nan(value: ir.Value) -> bool:
    def makes_one(node: ir.Node) -> bool:
        arrays = [array for array in map(constant, node.inputs) if array is not None]
        infinite = any(array.dtype.kind == "f" and np.isinf(array).any() for array in arrays)
        if infinite or node.op_type not in _UNDEFINED_SOMEWHERE or squared(node.outputs[0]):
            return infinite
        operand = given(node.inputs)[node.op_type in ("Div", "Mod")]
        return not is_constant(operand) and not made_by(operand, "Sqrt") and not _has_floor(operand)

    return any(map(makes_one, upstream([value])))


def _has_floor(value: ir.Value) -> bool:
    node = made_by(value, "Add", "Clip", "Max")
    return bool(node and _floor_at(node))


def _takes_the_larger(where: ir.Node, base: ir.Value, floor: float) -> bool:
    test = made_by(where.inputs[0], *_GREATER, *_LESS)
    if test is None:
        return False
    larger, smaller = test.inputs if test.op_type in _GREATER else test.inputs[::-1]
    if where.inputs[1] is base:
        return larger is base and scalar(smaller) == floor
    return smaller is base and scalar(larger) == floor


def division(node: ir.Node) -> tuple[ir.Value, Floored] | None:
    """The dividend and the divisor, of a Div or of a Mul by a reciprocal."""
    if node.op_type not in ("Div", "Mul") or any(map(is_constant, node.inputs)):
        return None
    a, b = given(node.inputs)
    if node.op_type == "Div":
        divisor = floored(b)
        return (a, divisor) if divisor.power > 0 else None
    for dividend, other in ((a, b), (b, a)):
        if (factor := floored(other)).power < 0:
            return dividend, replace(factor, power=-factor.power, gain=1 / factor.gain)
    return None


def squared(value: ir.Value) -> ir.Value | None:
    """What it is the square of."""
    node = made_by(value, "Mul", "Pow")
    if node is None:
        return None
    first, second = given(node.inputs)
    return first if (second is first if node.op_type == "Mul" else scalar(second) == 2) else None


def is_variance(value: ir.Value) -> bool:
    """As in a LayerNormalization that is written out."""
    mean = made_by(value, "ReduceMean")
    centred = mean and made_by(squared(given(mean.inputs)[0]), "Sub")
    centre = centred and made_by(centred.inputs[1], "ReduceMean")
    return bool(centred and centre and centre.inputs[0] is centred.inputs[0])
