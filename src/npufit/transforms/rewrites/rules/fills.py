"""A mask's fill, as a number that fp16 holds, or that leaves the scores their steps in int8."""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from npufit.analysis.fills import (
    FP16_LARGEST,
    KNOWN_FILL,
    MOVE_FILLS,
    TAKE_FILLS,
    WIDE_IN_INT8,
    ends_of_fill,
    fill_readers,
    fills_of,
    is_huge,
    masks_in_int8,
    whole_unless,
)
from npufit.analysis.floors import scalar
from npufit.codes import AT_AN_EDGE, HUGE_FILL, WIDE_FILL
from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import attribute, constant, given, is_constant, is_float, made_by, name_of
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.numbers import ramp
from npufit.transforms.rewrites.rule import rule

# A fill is two levels deep, and three masks may hide one score.
_LEVEL, _LEVELS_OF_A_FILL, _MOST_LEVELS = 1e4, 2.0, 6.0
# From here on, float32's steps are larger than a score.
_SWALLOWS = 2.0**24
# This far below a score, and the logarithm of their number, hidden ones weigh 1e-6 together.
_GAP = 14.0


@rule("NF596", " ".join(TAKE_FILLS), "masks with -20,000", asked_by=(HUGE_FILL, AT_AN_EDGE))
def moderate_fill(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Before a Softmax, an Exp or a Sigmoid, a fill such as -1e9 becomes one that fp16 holds. In
    float32 such a fill swallows the score that it is added to, so hidden scores are set to zero
    too. A row that is all hidden then still gets equal weights."""
    need(fills_of(new.node).size, "it has no fill")
    ends, masks = need(ends_of_fill(new.node), "the fill's own value counts"), _Masks(new)
    return {end.outputs[0]: new.again(end, masks.before(end)) for end in ends}


@rule("NF597", " ".join(TAKE_FILLS), "masks with a fill near the scores", asked_by=(WIDE_FILL,))
def fill_near_the_scores(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Only `build` does it, in int8 for an NPU. The fill becomes about 18 less than the lowest
    score of the calibration samples, where int8 ends the scores' range in any case. A row that is
    all hidden keeps its weights, as with NF596."""
    need(masks_in_int8(new.node), "it has no fill")
    ends, masks = ends_of_fill(new.node) or [], _MasksInInt8(new)
    return {end.outputs[0]: new.again(end, masks.before(end)) for end in ends}


class _Parts(NamedTuple):
    """A tensor as ordinary values and the fills that were added to them. None: zeros."""

    scores: ir.Value | None
    levels: ir.Value | None = None
    # Not zero where the fill is so large that float32 loses the score beside it.
    swallowed: ir.Value | None = None


class _Masks:
    beyond = FP16_LARGEST

    def __init__(self, new: Attempt) -> None:
        self._new = new
        # All layers share the work on the mask.
        self._parts = cache(self._split)
        self._fill, self._kept = cache(self._as_fill), cache(self._as_gate)

    def before(self, end: ir.Node) -> ir.Value:
        new, value = self._new, given(end.inputs)[0]
        guarded = any(reader.op_type == "IsNaN" for reader in end.outputs[0].consumers())
        deepest = sum(float(np.abs(fills).max()) for fills in self._fills_in(value))
        need(not guarded or deepest <= KNOWN_FILL, "the model counts on the NaN of a hidden row")
        if where := self._only_chosen(value):
            return self._chosen(where, end)
        scores, levels, swallowed = self._parts(value)
        assert levels is not None
        gate = swallowed if not _leaves_each_row_a_score(levels, end) else None
        fill = self._fill(levels, self._depth(end, scores, replaces=gate is not None))
        if scores and gate:
            scores = new.op("Mul", scores, self._kept(gate))
        return self._whole(new.op("Add", scores, fill) if scores else fill, value)

    def _fills_in(self, value: ir.Value) -> list[Array]:
        return [fills_of(reader, self.beyond) for reader in fill_readers(value, self.beyond)]

    def _depth(self, end: ir.Node, scores: ir.Value | None, *, replaces: bool) -> float:
        """The size of the new fill, which replaces the scores or is added to them."""
        return _LEVEL * _LEVELS_OF_A_FILL

    def _only_chosen(self, value: ir.Value) -> ir.Node | None:
        """A Where on the scores themselves needs no more than another constant."""
        where = made_by(value, "Where")
        return where if fill_readers(value, self.beyond) == [where] else None

    def _chosen(self, where: ir.Node, end: ir.Node) -> ir.Value:
        new, (flag, *branches) = self._new, given(where.inputs)
        scores = new.op("Where", flag, *(self._parts(value).scores or 0.0 for value in branches))
        depth = self._depth(end, scores, replaces=True)
        moderate = [
            new.constant(np.where(is_huge(array, self.beyond), array.clip(-depth, depth), array))
            if (array := constant(branch)) is not None
            else branch
            for branch in branches
        ]
        return new.op("Where", flag, *moderate)

    def _as_fill(self, levels: ir.Value, depth: float) -> ir.Value:
        new, level = self._new, depth / _LEVELS_OF_A_FILL
        if (array := constant(levels)) is not None:
            return new.constant(new.weights(array * level))
        return new.op("Mul", new.op("Clip", levels, -_MOST_LEVELS, _MOST_LEVELS), level)

    def _as_gate(self, swallowed: ir.Value) -> ir.Value:
        """1 where a score stays, and 0 where it is lost."""
        new = self._new
        if (array := constant(swallowed)) is not None:
            return new.constant(new.weights(array == 0))
        return new.op("Add", new.negated(new.op("Clip", new.op("Abs", swallowed), 0.0, 1.0)), 1.0)

    def _split(self, value: ir.Value) -> _Parts:
        new, node = self._new, value.producer()
        if (array := constant(value)) is not None:
            huge, signs = is_huge(array, self.beyond), np.sign(array)
            lost = signs * (np.abs(array) >= _SWALLOWS)
            parts = np.where(huge, 0, array), huge * signs * _LEVELS_OF_A_FILL, lost
            return _Parts(*(new.constant(new.weights(p)) if p.any() else None for p in parts))
        if node is None or not fill_readers(value, self.beyond):
            return _Parts(value)
        operands = given(node.inputs)
        if node.op_type == "Mul" and fills_of(node, self.beyond).size:
            fill, flags = operands if is_constant(operands[0]) else operands[::-1]
            return self._multiple(flags, need_constant(fill))
        if node.op_type in ("Add", "Sub"):
            return _Parts(*map(partial(self._sum, node), *map(self._parts, operands)))
        if node.op_type == "Where":
            return _Parts(*map(partial(self._choice, operands[0]), *map(self._parts, operands[1:])))
        if node.op_type in MOVE_FILLS:
            return _Parts(*(part and self._moved(node, part) for part in self._parts(operands[0])))
        source, gain = operands[::-1] if is_constant(operands[0]) else operands
        inner = self._parts(source)
        scores = inner.scores and new.op(node.op_type, inner.scores, scalar(gain))
        return inner._replace(scores=scores)

    def _multiple(self, flags: ir.Value, fill: Array) -> _Parts:
        """Any flag but 0 hides a score, and of two soft flags the larger hides it more."""
        new = self._new
        need(
            is_huge(fill, self.beyond).all() and not fill_readers(flags, self.beyond),
            "it multiplies by more than a fill",
        )
        new.flags.add(flags)
        depth = new.op("Add", ramp(new, flags, -1.0), new.op("Clip", flags, -1.0, 1.0))
        levels = new.op("Mul", depth, new.weights(np.sign(fill)))
        if (least := _SWALLOWS / float(np.abs(fill).min())) <= 1:
            return _Parts(None, levels, levels)
        # A smaller fill swallows a score only with a large flag, as in a mask of 0 and 255.
        beyond = new.op("Clip", new.op("Add", new.op("Abs", flags), -least), 0.0, 1.0)
        return _Parts(None, levels, beyond)

    def _sum(self, node: ir.Node, a: ir.Value | None, b: ir.Value | None) -> ir.Value | None:
        b = self._new.negated(b) if b and node.op_type == "Sub" else b
        return self._new.op("Add", a, b) if a and b else a or b

    def _choice(self, flag: ir.Value, a: ir.Value | None, b: ir.Value | None) -> ir.Value | None:
        return self._new.op("Where", flag, a or 0.0, b or 0.0) if a or b else None

    def _moved(self, node: ir.Node, part: ir.Value) -> ir.Value:
        return self._new.again(node, self._whole(part, given(node.inputs)[0]))

    def _whole(self, part: ir.Value, like: ir.Value) -> ir.Value:
        shape = need_shape(like)
        return part if need_shape(part) == shape else self._new.op("Expand", part, shape)


class _MasksInInt8(_Masks):
    beyond = WIDE_IN_INT8

    def _depth(self, end: ir.Node, scores: ir.Value | None, *, replaces: bool) -> float:
        value = given(end.inputs)[0]
        low, high = self._span(scores)
        sizes = np.abs(np.concatenate(self._fills_in(value)))
        replaces = replaces and bool(self._only_chosen(value) or sizes.min() >= _SWALLOWS)
        depth = (0 if replaces else high) - low + _GAP + math.log(need_shape(value)[-1])
        lifts = self._new.ranges.get(name_of(value), (low, high))[1] > high + depth
        need(not lifts, "the fill lifts scores, and hides none")
        need(depth < sizes.min(), "the scores are as large as the fill")
        return math.ceil(depth)

    def _span(self, value: ir.Value | None) -> tuple[float, float]:
        """On the samples, and with zero. The draft's own tensors have not seen the samples."""
        if value is None:
            return 0.0, 0.0
        if (array := constant(value)) is not None:
            return float(array.min(initial=0)), float(array.max(initial=0))
        if name_of(value) in self._new.ranges:
            self._new.covered[value] = low, high = self._new.ranges[name_of(value)]
            return min(low, 0.0), max(high, 0.0)
        node = need(made_by(value, *MOVE_FILLS, *TAKE_FILLS, "Div"), "its scores have no range")
        operands = [operand for operand in given(node.inputs) if is_float(operand)]
        spans = np.array([*map(self._span, operands)])
        if node.op_type in ("Div", "Mul"):
            gain = need(scalar(operands[1]), "its scores have no range")
            spans = spans[0] * (gain if node.op_type == "Mul" else 1 / gain)
        elif node.op_type in ("Add", "Sub"):
            spans = spans[0] + (spans[1] if node.op_type == "Add" else -spans[1][::-1])
        return float(spans.min()), float(spans.max())

    def _multiple(self, flags: ir.Value, fill: Array) -> _Parts:
        """Whole flags need no steep Clip, which would make a fill of int8's least error."""
        if whole_unless(flags):
            return super()._multiple(flags, fill)
        new = self._new
        need(is_huge(fill, self.beyond).all(), "it multiplies by more than a fill")
        new.flags.add(flags)
        steps = new.op("Clip", flags, -1.0, 1.0)
        levels = new.op("Mul", steps, new.weights(np.sign(fill) * _LEVELS_OF_A_FILL))
        return _Parts(None, levels, steps if np.abs(fill).min() >= _SWALLOWS else None)


def _leaves_each_row_a_score(levels: ir.Value, end: ir.Node) -> bool:
    array, shape = constant(levels), need_shape(end.inputs[0])
    if end.op_type != "Softmax":
        return True
    if array is None or array.max() > 0:
        return False
    return bool(np.broadcast_to(array == 0, shape).any(attribute(end, "axis", -1)).all())
