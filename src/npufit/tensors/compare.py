"""An output's `error` in floats: its largest difference. It measures, and `verdict` decides."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.tensors.slices import VALUES_IN_A_RANGE, dwarfed, has_a_range, range_groups, show_slices
from npufit.tensors.spec import Array, Sample, show_shape

# fp16's smallest normal number. Below it the type itself cannot keep a relative error.
_FP16_FLOOR = float(np.finfo(np.float16).smallest_normal)


@dataclass(frozen=True)
class Decision:
    """The floats from which an integer output was decided; they tell a near-tie from a fault.

    With an axis, the output holds indices into `scores` along it. Without, it holds the result
    of a comparison, and `scores` is the two sides stacked.
    """

    scores: Array
    axis: int | None

    def reach(self, chosen: Array, near_tie: float) -> tuple[Array, Array]:
        """The lowest and the highest choice that is at a near-tie with each of `chosen`."""
        if self.axis is None:
            tied = _near_ties(chosen, np.logical_not(chosen), self, near_tie)
            return np.where(tied, False, chosen), np.where(tied, True, chosen)
        shape, axis = list(self.scores.shape), self.axis % self.scores.ndim
        shape[axis] = -1
        ours = np.take_along_axis(self.scores, chosen.reshape(shape).astype(np.int64), axis)
        margins = np.abs(np.expand_dims(self.scores, axis) - np.expand_dims(ours, axis + 1))
        tied = margins <= near_tie * _magnitude(self.scores)
        low = tied.argmax(axis + 1)
        high = self.scores.shape[axis] - 1 - np.flip(tied, axis + 1).argmax(axis + 1)
        return low.reshape(chosen.shape), high.reshape(chosen.shape)


@dataclass(frozen=True)
class Answer:
    """What the original gives for one sample."""

    outputs: Sample
    decisions: dict[str, Decision] = field(default_factory=dict)


@dataclass(frozen=True)
class PlainError:
    name: str
    # None: the shape or the type is another, or a NaN is new. `detail` says which.
    error: float | None
    detail: str | None = None
    same_shape: bool = True

    @property
    def size(self) -> float:
        return math.inf if self.error is None else self.error


def require_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise NpufitError(f"--tolerance is {tolerance}. Give a share of the range, such as 0.02.")


def largest_errors(
    answers: Sequence[Answer], results: Sequence[Sample], near_tie: float
) -> list[PlainError]:
    """Each output's worst sample. Scores within `near_tie` of their range may swap places."""
    outputs = []
    for name, first in answers[0].outputs.items():
        # A handful of values has no range within one sample, so the samples lend it theirs.
        few = first.size < VALUES_IN_A_RANGE and first.dtype.kind == "f"
        least_range = max(_magnitude(answer.outputs[name]) for answer in answers) if few else 0.0
        errors = [
            error_of(name, answer, result[name], near_tie, least_range)
            for answer, result in zip(answers, results, strict=True)
        ]
        if all(error.error is not None for error in errors):
            errors += _dwarfed_slices(name, answers, results)
        outputs.append(max(errors, key=lambda error: (error.size, error.detail is not None)))
    return outputs


def _magnitude(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def error_of(
    name: str, answer: Answer, got: Array, near_tie: float, least_range: float = 0.0
) -> PlainError:
    wanted = answer.outputs[name]
    if got.shape != wanted.shape:
        detail = f"shape is {show_shape(got.shape)}, not {show_shape(wanted.shape)}"
        return PlainError(name, None, detail, same_shape=False)
    if got.dtype != wanted.dtype:
        return PlainError(name, None, f"type is {got.dtype}, not {wanted.dtype}")
    if wanted.dtype.kind != "f":
        return _of_integers(name, wanted, got, answer.decisions.get(name), near_tie)

    finite = np.isfinite(wanted)
    if count := np.count_nonzero(finite & ~np.isfinite(got)):
        return PlainError(name, None, f"{count:,} new NaN or infinite values")
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return PlainError(name, None, "differs where the original is NaN or infinite")
    wide = np.promote_types(wanted.dtype, np.float32)
    wanted = np.where(finite, wanted, 0).astype(wide, copy=False)
    difference = np.abs(np.where(finite, got, 0) - wanted)
    # An output of zeros has no range, so its error is absolute.
    whole = float(difference.max(initial=0)) / (max(_magnitude(wanted), least_range) or 1.0)
    errors: list[tuple[float, str | None]] = [(whole, None), *_slice_errors(wanted, difference)]
    error, where = max(errors, key=lambda pair: pair[0])
    return PlainError(name, error, where)


def _slice_errors(wanted: Array, difference: Array) -> Iterator[tuple[float, str]]:
    """The error of each group of slices that has a range of its own, as scores beside boxes do."""
    for axis in range(wanted.ndim if wanted.size else 0):
        for group in range_groups(wanted, axis)[1:]:
            values = wanted.take(group, axis)
            if has_a_range(values):
                error = float(difference.take(group, axis).max()) / _slice_range(values)
                yield error, f"in the smaller values at {show_slices(group, axis)}"


def _dwarfed_slices(
    name: str, answers: Sequence[Answer], results: Sequence[Sample]
) -> Iterator[PlainError]:
    """Over all samples, as a lone score has too few values in each to have a range."""
    arrays = [answer.outputs[name] for answer in answers]
    if arrays[0].dtype.kind != "f" or len({array.shape for array in arrays}) > 1:
        return
    wanted, got = np.stack(arrays), np.stack([result[name] for result in results])
    wanted, got = np.where(np.isfinite(wanted), [wanted, got], 0)
    for axis in range(1, wanted.ndim if wanted.size else 0):
        if len(group := dwarfed(wanted, axis)):
            values = wanted.take(group, axis)
            error = float(np.abs(got.take(group, axis) - values).max()) / _slice_range(values)
            where = f"in the smaller values at {show_slices(group, axis - 1)}"
            yield PlainError(name, error, where if error else None)


def _slice_range(values: Array) -> float:
    peak = _magnitude(values)
    if values.min() > 0 and peak < 1:
        # A small probability p is the exponential of a logit of size ln(1/p), and its relative
        # error is that logit's absolute error. This holds the logit to the tolerance.
        peak *= max(1.0, -math.log(peak))
    return max(peak, _FP16_FLOOR)


def _of_integers(
    name: str, wanted: Array, got: Array, decision: Decision | None, near_tie: float
) -> PlainError:
    differs = np.asarray(wanted != got)
    if not differs.any():
        return PlainError(name, 0.0)
    faults = differs & ~_near_ties(wanted, got, decision, near_tie) if decision else differs
    if count := int(np.count_nonzero(faults)):
        detail = f"{count:,} of {wanted.size:,} values differ"
        return PlainError(name, count / wanted.size, detail)
    detail = f"{np.count_nonzero(differs):,} of {wanted.size:,} values differ, all at near-ties"
    return PlainError(name, 0.0, detail)


def _near_ties(wanted: Array, got: Array, decision: Decision, near_tie: float) -> Array:
    scores, axis = decision.scores, decision.axis
    if axis is None:
        margin, valid = np.abs(scores[0] - scores[1]), np.isin(got, (0, 1))
    else:
        shape = list(scores.shape)
        shape[axis] = -1
        valid = (got >= 0) & (got < scores.shape[axis])
        ours, theirs = (
            np.take_along_axis(scores, indices.reshape(shape).astype(np.int64), axis)
            for indices in (wanted, np.where(valid, got, 0))
        )
        margin = np.abs(ours - theirs)
    return np.asarray(valid & (margin.reshape(wanted.shape) <= near_tie * _magnitude(scores)))
