"""The least and the greatest value that an integer tensor can hold."""

import math

import onnx_ir as ir

from npufit.model.axes import axes_of
from npufit.model.graph import attribute, constant, given, name_of, names_a_mask, static_shape
from npufit.model.seeded import index_ranges
from npufit.model.work import VIEWS

Bounds = tuple[float, float]
MOVES = (*VIEWS, "Expand", "Gather", "GatherND", "Slice", "Tile", "Transpose")
_ANY: Bounds = (-math.inf, math.inf)


class IntegerBounds:
    """An input named "mask" holds zeros and ones, and an index lies within its table."""

    def __init__(self) -> None:
        self._known: dict[ir.Value, Bounds] = {}

    def largest(self, value: ir.Value) -> float:
        return max(map(abs, self.of(value)))

    def of(self, value: ir.Value) -> Bounds:
        if value not in self._known:
            low, high = self._find(value)
            self._known[value] = (low, high) if low <= high else _ANY  # 0 times infinity
        return self._known[value]

    def _find(self, value: ir.Value) -> Bounds:
        if (fixed := constant(value)) is not None and fixed.size:
            return float(fixed.min()), float(fixed.max())
        if value.dtype == ir.DataType.BOOL:
            return 0, 1
        if value.dtype is None or not value.dtype.is_integer():
            return _ANY
        if node := value.producer():
            return self._of_result(node)
        if names_a_mask(name_of(value)):
            return 0, 1
        size = min((high for _, high in index_ranges(value)), default=math.inf)
        return -size, size

    def _of_result(self, node: ir.Node) -> Bounds:
        operator, operands = node.op_type, given(node.inputs)
        if operator in (*MOVES, "Cast"):
            return self.of(operands[0])
        if operator in ("Concat", "Where"):
            ends = [end for each in operands[operator == "Where" :] for end in self.of(each)]
            return min(ends), max(ends)
        if operator in ("CumSum", "ReduceSum"):
            shape, axes = static_shape(operands[0]), axes_of(node)
            count = math.prod(shape[axis] for axis in axes) if shape and axes else math.inf
            low, high = self.of(operands[0])
            least = 0 if attribute(node, "exclusive") else 1
            return min(low * least, low * count), max(high * least, high * count)
        if operator not in ("Add", "Mul", "Sub"):
            return _ANY
        (a, b), (c, d) = map(self.of, operands)
        if not math.isfinite(a - b + c - d):
            return _ANY
        if operator == "Mul":
            return min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
        return (a + c, b + d) if operator == "Add" else (a - d, b - c)
