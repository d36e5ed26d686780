"""What a rule writes with: a draft that knows its node's data and the sampled ranges."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from npufit.analysis.ranges import Ranges
from npufit.graph.axes import axes_of
from npufit.graph.declined import need, need_shape
from npufit.graph.edit import Draft, Editor, disconnect
from npufit.graph.queries import constant, given, is_float, made_by, name_of, static_shape
from npufit.precisions import PRECISIONS
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.assumptions import Assumptions

MOST_NEW_WEIGHTS = 4 << 20


class Attempt(Draft):
    def __init__(
        self,
        editor: Editor,
        node: ir.Node,
        ranges: Ranges,
        precision: str = "fp16",
        integers: Assumptions | None = None,
    ) -> None:
        super().__init__(editor, node)
        self.ranges, self.largest_integer = ranges, PRECISIONS[precision].largest_integer
        self.integers = integers or Assumptions()
        # The inputs on whose values an approximation depends, and the range that it covers.
        self.covered: dict[ir.Value, tuple[float, float]] = {}
        # Float inputs whose proved bounds the rule needs, so it is compared within them.
        self.bounded: set[ir.Value] = set()
        # Inputs at which the original jumps between near values, so it is compared on 0 and 1.
        self.flags: set[ir.Value] = set()
        # New nodes that stand for one old node each. The others stand for all that are replaced.
        self.stands_for: dict[ir.Node, ir.Node] = {}

    @property
    def x(self) -> ir.Value:
        """The node's first input, which must hold floats."""
        return self.floats(given(self.node.inputs)[0])

    @property
    def output_shape(self) -> tuple[int, ...]:
        return need_shape(self.node.outputs[0])

    @property
    def axes(self) -> tuple[int, ...]:
        return need(axes_of(self.node), "its axes are not constant")

    def floats(self, value: ir.Value) -> ir.Value:
        need(is_float(value), "it works on floats only")
        need(math.prod(need_shape(value)), "the tensor is empty")
        return value

    def weights(self, values: npt.ArrayLike) -> Array:
        """In the type of the node's floats."""
        types = (value.dtype for value in given([*self.node.outputs, *self.node.inputs]))
        floats = (dtype for dtype in types if dtype and dtype.is_floating_point())
        return np.asarray(values, next(floats, ir.DataType.FLOAT).numpy())

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        if static_shape(value) != tuple(shape) and (own := made_by(value, "Reshape")) in self.nodes:
            value = given(own.inputs)[0] if own else value
        if (fixed := constant(value)) is not None:
            return self.constant(fixed.reshape(shape))
        return value if static_shape(value) == tuple(shape) else self.op("Reshape", value, shape)

    def drop_unread(self, results: Collection[ir.Value]) -> None:
        for node in reversed(self.nodes[:]):
            if not any(value.uses() or value in results for value in node.outputs):
                self.nodes.remove(node)
                disconnect(node)

    def slice(self, value: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        whole = (start, end) == (0, need_shape(value)[axis])
        return value if whole else self.op("Slice", value, [start], [end], [axis])

    def expanded(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        if math.prod(need_shape(value)) == math.prod(shape):
            return self.reshape(value, shape)
        return self.op("Expand", value, shape)

    def negated(self, value: ir.Value) -> ir.Value:
        """A product, which more chips have than Neg, and which merges into a Conv."""
        fixed = constant(value)
        return self.op("Mul", value, -1.0) if fixed is None else self.constant(-fixed)

    def again(self, node: ir.Node, operand: ir.Value) -> ir.Value:
        """That node, with this first input."""
        return self.op(node.op_type, operand, *node.inputs[1:], **node.attributes)

    def cover(self, value: ir.Value, *, positive: bool = False) -> tuple[float, float]:
        """Twice the range that the samples give `value`; an approximation must hold on it."""
        low, high = self.ranges.get(name_of(self.floats(value)), (math.nan, math.nan))
        usable = math.isfinite(high - low) and (low > 0 or not positive)
        need(usable, "the samples give it no range that the approximation can cover")
        if positive:
            self.covered[value] = low / 2, high * 2
        else:
            margin = (high - low) / 2
            self.covered[value] = min(2 * low, low - margin), max(2 * high, high + margin)
        return self.covered[value]
