"""The least and the greatest value that a tensor can hold, as the graph alone proves them."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from npufit.analysis.indices import Span, counted_from_start, index_at
from npufit.graph.axes import axes_of
from npufit.graph.queries import attribute, constant, given, input_at, name_of, static_shape
from npufit.graph.work import VIEWS

MOVES = (*VIEWS, "Expand", "Gather", "GatherND", "Slice", "Tile", "Transpose")
ANY: Span = (-math.inf, math.inf)
# Each value of the first input is in the result; of a Concat, each value of each.
_KEEP_ALL = (*VIEWS, "Concat", "Expand", "Split", "Tile", "Transpose")
_FROM_FIRST = (*MOVES, "Cast", "GatherElements", "ReduceMax", "ReduceMin", "Split")
_OF_ONE = (*_FROM_FIRST, "Abs", "Ceil", "CumSum", "Floor", "Neg", "ReduceSum", "Relu", "Round")
_OF_ALL = ("Add", "Clip", "Concat", "Div", "Max", "Min", "Mod", "Mul", "Range", "Sub", "Where")
_FIXED: dict[str, Span] = {
    **dict.fromkeys(("Exp", "Softplus"), (0, math.inf)),
    **dict.fromkeys(("Sigmoid", "Softmax"), (0, 1)),
    **dict.fromkeys(("Sign", "Tanh"), (-1, 1)),
}
_MOST_DEPTH = 64


class IntegerBounds:
    """`inputs` holds what is known of the graph's inputs, by name.

    With `trusts_indices`, an index lies within its table, as the original fails for any other.
    It follows floats too, as far as an index can be made from them.
    """

    def __init__(
        self, inputs: Mapping[str, Span] | None = None, *, trusts_indices: bool = True
    ) -> None:
        self._inputs, self._trusts_indices = dict(inputs or {}), trusts_indices
        self._known: dict[ir.Value, Span] = {}
        self._wrapped: set[ir.Value] = set()

    def largest(self, value: ir.Value) -> float:
        return max(map(abs, self.of(value)))

    def within(self, value: ir.Value, span: Span) -> bool:
        low, high = self.of(value)
        return span[0] <= low and high <= span[1]

    def wraps(self, value: ir.Value) -> bool:
        """Whether it can pass an end of a small type, as 1 - 255 does in uint8."""
        self.of(value)
        return value in self._wrapped

    def of(self, value: ir.Value) -> Span:
        pending = [value]  # a network is deeper than Python's stack
        while pending:
            if missing := [o for o in _operands(pending[-1]) if o not in self._known]:
                pending += missing
            elif (ready := pending.pop()) not in self._known:
                self._known[ready] = self._settled(ready)
        return self._known[value]

    def _settled(self, value: ir.Value) -> Span:
        if (fixed := constant(value)) is not None and fixed.size and fixed.dtype.kind in "biuf":
            return float(fixed.min()), float(fixed.max())
        node, whole = value.producer(), type_span(value)
        span = self.of_result(node, value) if node else self._inputs.get(name_of(value), whole)
        if is_integer(value) and node and node.op_type == "Cast":
            span = float(np.trunc(span[0])), float(np.trunc(span[1]))
        if value.dtype == ir.DataType.BOOL or not whole[0] <= span[0] <= span[1] <= whole[1]:
            span = whole  # also for a NaN, from 0 times infinity
            if node and node.op_type in (*_OF_ONE, *_OF_ALL) and is_integer(value, below=32):
                self._wrapped.add(value)
        return overlap(span, required_span(value)) if self._trusts_indices else span

    def of_result(self, node: ir.Node, value: ir.Value) -> Span:
        operator = "" if node.domain else node.op_type
        spans = [self._known[operand] for operand in _operands(value)]
        if operator in _FIXED:
            return _FIXED[operator]
        if operator in ("ArgMax", "ArgMin") or (operator == "TopK" and value.index()):
            return 0, _count(node) - 1
        if not spans:
            return ANY
        if operator in _OF_ONE:
            return _of_one(node, *spans[0])
        if operator == "Where" and (wrapped := counted_from_start(value)):
            (low, high), size = self._known[wrapped[0]], wrapped[1]
            return min(low + size, 0), max(high, size - 1)
        if operator == "Range":
            return _hull(spans[:2])
        if operator in ("Concat", "Where"):
            return _hull(spans[operator == "Where" :])
        if operator in ("Max", "Min"):
            choose = max if operator == "Max" else min
            return choose(low for low, _ in spans), choose(high for _, high in spans)
        if operator == "Clip":
            least, most = (
                self._known[limit] if (limit := input_at(node, place)) else (end, end)
                for place, end in ((1, -math.inf), (2, math.inf))
            )
            low, high = (min(max(spans[0][end], least[end]), most[end]) for end in (0, 1))
            return low, high
        return _of_two(node, spans[0], spans[1])


def _operands(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None or node.domain or value.const_value is not None:
        return []
    count = len(node.inputs) if node.op_type in _OF_ALL else int(node.op_type in _OF_ONE)
    return [] if value.dtype == ir.DataType.BOOL else given(node.inputs[:count])


def _of_one(node: ir.Node, low: float, high: float) -> Span:
    if node.op_type in ("CumSum", "ReduceSum"):
        least, count = int(not attribute(node, "exclusive")), _count(node)
        return _product((low, high), (least, count))
    ends: dict[str, Span] = {
        "Abs": (max(low, -high, 0), max(-low, high)),
        "Neg": (-high, -low),
        "Relu": (max(low, 0), max(high, 0)),
    }
    if node.op_type in ("Ceil", "Floor", "Round"):
        rounded = getattr(np, node.op_type.lower())
        return float(rounded(low)), float(rounded(high))
    return ends.get(node.op_type, (low, high))


def _of_two(node: ir.Node, first: Span, second: Span) -> Span:
    (a, b), (c, d) = first, second
    if node.op_type == "Mul":
        return _product(first, second)
    if node.op_type == "Mod":
        most = max(-c, d) - is_integer(node.outputs[0])
        # The result has the sign of the dividend with fmod, and else that of the divisor.
        low, high = first if attribute(node, "fmod") else second
        return -most * (low < 0), most * (high > 0)
    if node.op_type == "Div":
        if c <= 0 <= d or not math.isfinite(a - b + c - d):
            return ANY
        quotients = [top / bottom for top in first for bottom in second]
        quotients = [*map(math.trunc, quotients)] if is_integer(node.outputs[0]) else quotients
        return min(quotients), max(quotients)
    return (a + c, b + d) if node.op_type == "Add" else (a - d, b - c)


def _product(first: Span, second: Span) -> Span:
    ends = [one * other if one and other else 0 for one in first for other in second]
    return min(ends), max(ends)


def _count(node: ir.Node) -> float:
    """Of the values that it sums or chooses from."""
    shape, axes = static_shape(node.inputs[0]), axes_of(node)
    return math.prod(shape[axis] for axis in axes) if shape and axes else math.inf


def _hull(spans: list[Span]) -> Span:
    return min(low for low, _ in spans), max(high for _, high in spans)


def overlap(first: Span, second: Span) -> Span:
    return max(first[0], second[0]), min(first[1], second[1])


def is_integer(value: ir.Value, *, below: int = 128) -> bool:
    """`below` is a number of bits."""
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    return dtype is not None and dtype.is_integer() and dtype.bitwidth < below


def type_span(value: ir.Value) -> Span:
    if value.dtype is not None and is_integer(value):
        return float(value.dtype.min), float(value.dtype.max)
    return (0, 1) if value.dtype == ir.DataType.BOOL else ANY


def required_span(value: ir.Value, from_zero: frozenset[ir.Node] = frozenset()) -> Span:
    """Outside it the original fails, as an index that is made from `value` leaves its table.

    It may fail inside it too. The nodes of `from_zero` take no negative index.
    """
    known: dict[ir.Value, Span] = {}

    def required(tensor: ir.Value, depth: int) -> Span:
        if tensor not in known:
            known[tensor] = ANY
            # A draft is not in the graph yet, and a branch of an If may never run.
            for node, place in tensor.uses() if depth < _MOST_DEPTH else ():
                if node.graph is tensor.graph and node.graph is not None:
                    known[tensor] = overlap(known[tensor], by_use(node, place, depth + 1))
        return known[tensor]

    def by_use(node: ir.Node, place: int, depth: int) -> Span:
        if (index := index_at(node, place)) and index.is_strict:
            return 0 if node in from_zero else index.widest[0], index.widest[1]
        result = node.outputs[0]
        if node.domain:
            return ANY
        if node.op_type in _KEEP_ALL and (not place or node.op_type == "Concat"):
            return _hull([required(output, depth) for output in node.outputs])
        if not is_integer(result) or is_integer(result, below=32):
            return ANY
        if node.op_type == "Where" and place == 2 and (wrapped := counted_from_start(result)):
            low, high = required(result, depth)
            # Exporters write this for a language in which an index goes down to -size.
            return (-wrapped[1], high) if high + 1 == wrapped[1] else (low - wrapped[1], high)
        if node.op_type not in ("Add", "Cast", "Mul", "Sub"):
            return ANY
        return _before(node, place, required(result, depth))

    return required(value, 0)


def _before(node: ir.Node, place: int, result: Span) -> Span:
    """What an operand must keep to, if the result is to keep to this."""
    (low, high), operand = result, given(node.inputs)[place]
    if result == ANY:
        return ANY
    if node.op_type == "Cast":  # it cuts a float's fraction off
        fraction = 0 if is_integer(operand) else 1 - 2**-24
        return low - fraction * (low <= 0), high + fraction * (high >= 0)
    other = constant(node.inputs[1 - place])
    if other is None or not other.size or (node.op_type == "Mul" and other.min() <= 0):
        return ANY

    def against(number: int) -> Span:
        if node.op_type == "Mul":
            return math.ceil(low / number), math.floor(high / number)
        if node.op_type == "Sub":
            return (number - high, number - low) if place else (low + number, high + number)
        return low - number, high - number

    ends = [against(int(other.min())), against(int(other.max()))]
    # A lone value meets each of the constants, and each of several values may meet only one.
    shape = static_shape(operand)
    return overlap(*ends) if shape is not None and math.prod(shape) == 1 else _hull(ends)
