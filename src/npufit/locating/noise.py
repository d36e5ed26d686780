"""How far two tensors are apart, and how much of that a precision's rounding explains."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from npufit.model.cut import upstream
from npufit.model.graph import reads
from npufit.model.stepwise import compute
from npufit.tensors.compare import Answer, compare
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array
from npufit.verdict.sameness import MOST_OVER_FLOOR, Allowance, Errors
from npufit.verdict.scale import groups_of

FP16_MAX = float(np.finfo(np.float16).max)
# An attention mask's "minus infinity", and the least that compilers make of it.
_MASK, _LEAST_MASK = 1e30, 9e3
# An engine rounds at other places than the imitation does.
_TIMES_THE_IMITATION = 4.0
# Past this, nothing of the tensor is left, whatever the cause.
_MOST_NOISE = 0.7
_INT8_STEPS, _FEWEST_LEVELS, _VALUES_TO_LOOK_AT = 255, 8, 1 << 14


def masked(wanted: Array) -> Array:
    return np.asarray(~(np.abs(wanted.astype(np.float32, copy=False)) < _MASK))


@dataclass(frozen=True)
class Noise:
    precision: str
    tolerance: float
    # Whether an error within the tolerance is a fault too, if it is well above the floor.
    strict: bool = False

    def distance(self, wanted: Array, got: Array) -> float:
        """Relative to `wanted`. For integers, the share that differs; a new NaN is infinite."""
        if wanted.dtype.kind != "f":
            return float(np.mean(wanted != got)) if wanted.size else 0.0
        wanted, got = (each.astype(np.float32, copy=False).ravel() for each in (wanted, got))
        if (skipped := masked(wanted)).any():
            if (got[wanted <= -_MASK] > -_LEAST_MASK).any():
                return 1.0
            wanted, got = wanted[~skipped], got[~skipped]
        if not np.isfinite(got).all():
            return math.inf
        # A tensor of zeros has no range, so its error is absolute.
        peak = float(np.abs(wanted).max(initial=0))
        with np.errstate(over="ignore"):
            difference = (got - wanted) / (peak or 1.0)
            size = float(np.linalg.norm(wanted / peak)) if peak else math.sqrt(wanted.size or 1)
            typical = float(np.linalg.norm(difference)) / size
        if self.precision == "int8":
            return typical
        return max(typical, float(np.abs(difference).max(initial=0)))

    def distance_as_output(self, wanted: Array, got: Array) -> float:
        """Also by the measure of a model's outputs, which holds small slices to their own range."""
        error = self.distance(wanted, got)
        if wanted.dtype.kind != "f" or self.precision == "int8":
            return error
        (strict,) = compare(
            [Answer({"": wanted})], [{"": got}], self.tolerance, "simulator"
        ).outputs
        return max(error, strict.error or 0.0)

    def explains(
        self,
        error: float,
        model: ir.Model,
        value: ir.Value,
        known: Mapping[ir.Value, Any],
        distance: Callable[[Array, Array], float] | None = None,
    ) -> bool:
        """Whether rounding each step from `known` to `value` moves it about as far as `error`."""
        lost = error > _MOST_NOISE and (self.precision == "int8" or error == math.inf)
        if error <= self.tolerance or self.precision == "fp32" or lost:
            return error <= self.tolerance
        # The other run may have rounded these once more before it read them.
        read = {each for node in upstream([value], known) for each in reads(node)}
        start = {
            v: self._round(a) if isinstance(a, np.ndarray) else a
            for v, a in known.items()
            if v in read
        }
        exact = compute(model, [value], known)[value]
        rounded = compute(model, [value], start or known, self._round)[value]
        if exact.shape != rounded.shape:
            return error <= _MOST_NOISE
        imitated = (distance or self.distance)(exact, rounded)
        # Where terms cancel, rounding leaves nothing either.
        total = error <= _MOST_NOISE or imitated > _MOST_NOISE
        return total and error <= _TIMES_THE_IMITATION * imitated

    def is_over_floor(
        self, got: Array, model: ir.Model, value: ir.Value, known: Mapping[ir.Value, Any]
    ) -> bool:
        """The verdict's first question, asked of the steps from `known` to `value`."""
        if not self.strict or got.dtype.kind != "f" or not got.size:
            return False
        exact, rounded = (compute(model, [value], known, way)[value] for way in (None, self._round))
        if not exact.shape == rounded.shape == got.shape:
            return False
        skipped = masked(exact) | masked(rounded) | masked(got)
        exact, rounded, got = (
            np.where(skipped, 0, each).astype(np.float64)[None] for each in (exact, rounded, got)
        )
        errors = Errors(exact, got, groups_of(exact), self.precision, Allowance())
        if self.precision != "fp32":
            errors.add_draw(rounded - exact)
        return errors.excess([0]).times > MOST_OVER_FLOOR

    def _round(self, array: Array) -> Array:
        if array.dtype.kind != "f" or not array.size:
            return array
        kept = masked(array) if self.precision == "int8" else ~(np.abs(array) <= FP16_MAX)
        plain = np.where(kept, 0, array)
        if self.precision == "int8":
            step = (max(plain.max(), 0) - min(plain.min(), 0)) / _INT8_STEPS or 1.0
            # A few constants, such as a Resize's scales, are no weights.
            rounded = np.round(plain / step) * step if array.size > _FEWEST_LEVELS else plain
        else:
            rounded = plain.astype(
                np.float16 if self.precision == "fp16" else ir.DataType.BFLOAT16.numpy()
            )
        return np.where(kept, array, rounded).astype(array.dtype)


def evident_precision(records: Sequence[Recorded]) -> str | None:
    """What the values themselves show, if they show anything."""
    kinds = [kind for each in records if (kind := _precision_of(each.array))]
    for precision in ("int8", "fp16"):
        if kinds and kinds.count(precision) >= len(kinds) / 3:
            return precision
    return None


def _precision_of(array: Array) -> str | None:
    if array.dtype.kind != "f":
        return "int8" if array.dtype.kind != "b" and array.dtype.itemsize <= 2 else None
    values = array.flat[:_VALUES_TO_LOOK_AT]
    levels = np.unique(values[np.abs(values) <= FP16_MAX]).astype(np.float64)
    if len(levels) < _FEWEST_LEVELS:
        return None
    steps = (levels - levels[0]) / np.diff(levels).min()
    if steps[-1] < 1.1 * _INT8_STEPS and np.abs(steps - steps.round()).mean() < 0.1:
        return "int8"
    return "fp16" if np.array_equal(levels, levels.astype(np.float16)) else "fp32"
