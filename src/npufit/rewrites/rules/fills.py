"""A mask's fill, as a number that fp16 holds."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from npufit.model.declined import need, need_constant, need_shape
from npufit.model.fills import (
    MOVE_FILLS,
    TAKE_FILLS,
    ends_of_fill,
    fill_readers,
    fills_of,
    is_huge,
)
from npufit.model.floors import scalar
from npufit.model.graph import attribute, constant, given, is_constant, made_by
from npufit.profiles.constants import HUGE_FILL
from npufit.profiles.overflow import AT_AN_EDGE
from npufit.rewrites.attempt import Attempt
from npufit.rewrites.numbers import ramp
from npufit.rewrites.rule import rule
from npufit.tensors.spec import Array

# A fill is two levels deep, and three masks may hide one score.
_LEVEL, _LEVELS_OF_A_FILL, _MOST_LEVELS = 1e4, 2.0, 6.0
# From here on, float32's steps are larger than a score.
_SWALLOWS = 5e7


@rule("NF596", " ".join(TAKE_FILLS), "masks with -20,000", asked_by=(HUGE_FILL, AT_AN_EDGE))
def moderate_fill(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Before a Softmax, an Exp or a Sigmoid, a fill such as -1e9 becomes one that fp16 holds. In
    float32 such a fill swallows the score that it is added to, so hidden scores are set to zero
    too. A row that is all hidden then still gets equal weights."""
    ends = ends_of_fill(new.node) if fills_of(new.node).size else None
    need(ends, "it has no fill, or the fill's own value counts")
    masks = _Masks(new)
    return {
        end.outputs[0]: new.op(end.op_type, masks.before(end), **end.attributes)
        for end in ends or ()
    }


@dataclass(frozen=True)
class _Parts:
    """A tensor as ordinary values, and how many levels of fill were added. None: zeros."""

    scores: ir.Value | None
    levels: ir.Value | None = None


class _Masks:
    def __init__(self, new: Attempt) -> None:
        self._new = new
        # All layers share the work on the mask.
        self._parts, self._gates = cache(self._split), cache(self._gates_of)

    def before(self, end: ir.Node) -> ir.Value:
        new, value = self._new, given(end.inputs)[0]
        if chosen := self._only_chosen(value):
            return chosen
        parts = self._parts(value)
        assert parts.levels is not None
        kept, fill = self._gates(parts.levels)
        if parts.scores is None:
            return self._whole(fill, value)
        least = min(np.abs(fills_of(reader)).min() for reader in fill_readers(value))
        swallows = least >= _SWALLOWS and not _leaves_each_row_a_score(parts.levels, end)
        scores = new.op("Mul", parts.scores, kept) if swallows else parts.scores
        return self._whole(new.op("Add", scores, fill), value)

    def _only_chosen(self, value: ir.Value) -> ir.Value | None:
        """A Where on the scores themselves needs no more than another constant."""
        where = made_by(value, "Where")
        if where is None or fill_readers(value) != [where]:
            return None
        flag, *branches = given(where.inputs)
        largest = _LEVEL * _LEVELS_OF_A_FILL
        moderate = [
            self._new.constant(np.where(is_huge(array), np.clip(array, -largest, largest), array))
            if (array := constant(branch)) is not None
            else branch
            for branch in branches
        ]
        return self._new.op("Where", flag, *moderate)

    def _gates_of(self, levels: ir.Value) -> tuple[ir.Value, ir.Value]:
        """1 where a score is not hidden, and what is added to it."""
        new = self._new
        if (array := constant(levels)) is not None:
            return new.constant(new.weights(array == 0)), new.constant(new.weights(array * _LEVEL))
        hidden = new.op("Clip", new.op("Abs", levels), 0.0, 1.0)
        fill = new.op("Mul", new.op("Clip", levels, -_MOST_LEVELS, _MOST_LEVELS), _LEVEL)
        return new.op("Add", new.negated(hidden), 1.0), fill

    def _split(self, value: ir.Value) -> _Parts:
        new, node = self._new, value.producer()
        if (array := constant(value)) is not None:
            huge = is_huge(array)
            parts = np.where(huge, 0, array), huge * np.sign(array) * _LEVELS_OF_A_FILL
            return _Parts(*(new.constant(new.weights(e)) if e.any() else None for e in parts))
        if node is None or not fill_readers(value):
            return _Parts(value)
        operands = given(node.inputs)
        if node.op_type == "Mul" and fills_of(node).size:
            fill, flags = operands if is_constant(operands[0]) else operands[::-1]
            return self._multiple(flags, need_constant(fill))
        if node.op_type in ("Add", "Sub"):
            a, b = map(self._parts, operands)
            return _Parts(self._sum(node, a.scores, b.scores), self._sum(node, a.levels, b.levels))
        if node.op_type == "Where":
            a, b = map(self._parts, operands[1:])
            pairs = (a.scores, b.scores), (a.levels, b.levels)
            return _Parts(*(self._choice(operands[0], *pair) for pair in pairs))
        if node.op_type in MOVE_FILLS:
            inner = self._parts(operands[0])
            return _Parts(*(e and self._moved(node, e) for e in (inner.scores, inner.levels)))
        source, gain = operands[::-1] if is_constant(operands[0]) else operands
        inner = self._parts(source)
        scores = inner.scores and new.op(node.op_type, inner.scores, scalar(gain))
        return _Parts(scores, inner.levels)

    def _multiple(self, flags: ir.Value, fill: Array) -> _Parts:
        """Any flag but 0 hides a score, and of two soft flags the larger hides it more."""
        new = self._new
        need(is_huge(fill).all() and not fill_readers(flags), "it multiplies by more than a fill")
        new.flags.add(flags)
        depth = new.op("Add", ramp(new, flags, -1.0), new.op("Clip", flags, -1.0, 1.0))
        return _Parts(None, new.op("Mul", depth, new.weights(np.sign(fill))))

    def _sum(self, node: ir.Node, a: ir.Value | None, b: ir.Value | None) -> ir.Value | None:
        b = self._new.negated(b) if b and node.op_type == "Sub" else b
        return self._new.op("Add", a, b) if a and b else a or b

    def _choice(self, flag: ir.Value, a: ir.Value | None, b: ir.Value | None) -> ir.Value | None:
        return self._new.op("Where", flag, a or 0.0, b or 0.0) if a or b else None

    def _moved(self, node: ir.Node, part: ir.Value) -> ir.Value:
        whole = self._whole(part, given(node.inputs)[0])
        return self._new.op(node.op_type, whole, *node.inputs[1:], **node.attributes)

    def _whole(self, part: ir.Value, like: ir.Value) -> ir.Value:
        shape = need_shape(like)
        return part if need_shape(part) == shape else self._new.op("Expand", part, shape)


def _leaves_each_row_a_score(levels: ir.Value, end: ir.Node) -> bool:
    array, shape = constant(levels), need_shape(end.inputs[0])
    if end.op_type != "Softmax":
        return True
    if array is None or array.max() > 0:
        return False
    return bool(np.broadcast_to(array == 0, shape).any(attribute(end, "axis", -1)).all())
