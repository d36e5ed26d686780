"""Nodes whose result jumps when their input moves a little, and how they may fall at a near-tie."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import COMPARISONS, attribute, given, is_constant
from npufit.graph.stepwise import Tensors
from npufit.precisions import PRECISIONS
from npufit.tensors.spec import Array
from npufit.verdict.sameness import MOST_OVER_FLOOR
from npufit.verdict.scale import groups_of, levels_of, noise_by_level

_RANKERS = frozenset({"ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "TopK"})
_DECIDERS = _RANKERS.union(COMPARISONS, ("Ceil", "Floor", "Mod", "NonZero", "Round", "Sign"))
# However coarse the rounding, values that are this share of their spread apart are no tie.
_WIDEST_DOUBT = 0.1

Evaluate = Callable[[ir.Node, Any], Tensors]


def decides(node: ir.Node) -> bool:
    """Whether it is of such a kind. It is so only if it also reads floats."""
    if node.op_type == "Cast":
        return not ir.DataType(attribute(node, "to")).is_floating_point()
    return node.op_type in _DECIDERS and not node.domain


def deciding_inputs(node: ir.Node, tensors: Tensors) -> list[ir.Value]:
    values = [value for value in given(node.inputs) if not is_constant(value)]
    return [value for value in values if tensors[value].dtype.kind == "f" and tensors[value].size]


def in_doubt(node: ir.Node, array: Array) -> bool:
    """Whole numbers are earlier decisions or counts, and exact. Only equals among them may swap."""
    return node.op_type in _RANKERS or not np.array_equal(array, np.rint(array))


def decided(node: ir.Node) -> list[ir.Value]:
    """A TopK's values move only as far as its input does."""
    return given(node.outputs[1:] if node.op_type == "TopK" else node.outputs)


def selection_axis(node: ir.Node, result: Array) -> int | None:
    """Where its result lists the chosen rows, if it does."""
    if node.op_type == "TopK":
        return int(attribute(node, "axis", -1)) % result.ndim
    return {"NonMaxSuppression": 0, "NonZero": 1}.get(node.op_type)


@dataclass(frozen=True)
class Uncertainty:
    """How far an engine's value of a tensor may be from the original's."""

    size: Array
    # Drawing numbers takes longer than a decision does, so they are drawn once and turned.
    numbers: Array

    @classmethod
    def between(cls, exact: Array, rounded: Array, precision: str) -> "Uncertainty":
        finite = np.isfinite(exact) & np.isfinite(rounded)
        exact, rounded = (np.where(finite, a, 0).astype(np.float64) for a in (exact, rounded))
        size, error = np.zeros(exact.shape), np.abs(rounded - exact)
        for group in groups_of(exact[None]):
            members = group.members[0]
            values, own = exact[members], error[members]
            usual = noise_by_level(levels_of(values, group.spread), np.square(own))
            least = PRECISIONS[precision].least_uncertainty * (
                group.span if PRECISIONS[precision].is_integer else np.abs(values)
            )
            noise = np.maximum(np.maximum(usual, own), least)
            widest = _WIDEST_DOUBT * np.maximum(group.spread, np.abs(values - values.mean()) / 2)
            widest = np.maximum(widest, _WIDEST_DOUBT**2 * np.ptp(values))
            size[members] = np.minimum(MOST_OVER_FLOOR * noise, widest)
        numbers = np.random.default_rng(0).standard_normal(exact.shape, np.float32)
        return cls(size.astype(np.float32), numbers)

    def draw(self, array: Array, random: np.random.Generator) -> Array:
        if array.shape != self.size.shape:  # an earlier decision has changed it
            return np.asarray(random.standard_normal(array.shape) * np.median(self.size))
        if array.size < 1 << 12:
            return np.asarray(random.standard_normal(array.shape) * self.size)
        return np.asarray(np.roll(self.numbers, random.integers(array.size)) * self.size)


def decide_anew(
    node: ir.Node, tensors: Tensors, moves: Tensors, evaluate: Evaluate, random: np.random.Generator
) -> Tensors:
    """The node's results if its inputs were off by `moves`."""
    if node.op_type in ("Equal", "GreaterOrEqual", "LessOrEqual") and len(moves) > 1:
        return _among_equals(node, tensors, moves, evaluate, random)
    moved = {
        value: np.asarray(tensors[value] + move, tensors[value].dtype)
        for value, move in moves.items()
    }
    made = evaluate(node, tensors | moved)
    if node.op_type == "TopK" and node.outputs[0] in made and node.inputs[0] is not None:
        axis, indices = attribute(node, "axis", -1), made[node.outputs[1]]
        values = np.take_along_axis(tensors[node.inputs[0]], indices, axis)
        made[node.outputs[0]] = values
    return made


def _among_equals(
    node: ir.Node, tensors: Tensors, moves: Tensors, evaluate: Evaluate, random: np.random.Generator
) -> Tensors:
    """One side is a copy of the other's largest value, as where peaks are found, and moves with it.

    So a near value may become equal, and only then may an equal one cease to be.
    """
    ((value, before),) = evaluate(node, tensors).items()
    left, right = (tensors[tensor] for tensor in given(node.inputs))
    with np.errstate(invalid="ignore"):
        apart = np.abs(left - right)
    near = (apart > 0) & (apart <= np.abs(np.subtract(*moves.values())))
    largest = np.maximum(left, right)
    lost = (apart == 0) & np.isin(largest, largest[near]) & (random.random(before.shape) < 0.3)
    return {value: (before ^ near) & ~lost}
