"""An output's largest error, which `--tolerance` bounds in floats. Older bundles are held to it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.results import Comparison, Engine, OutputComparison, Subject
from npufit.tensors.spec import Array, Sample, show_shape

TOLERANCES = {"fp32": 1e-3, "bf16": 2e-2, "fp16": 2e-2, "int8": 1e-1}
# Slices have a range of their own when they are this many times smaller than all the others...
_RANGE_GAP = 8.0
# ...and hold this many nonzero values. Fewer can be small by chance, as a logit near zero is.
_VALUES_IN_A_RANGE = 8
# However few, they count if they reach this size, and all the others that of pixels.
_SCORES, _PIXELS = 0.01, 8.0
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


@dataclass(frozen=True)
class Answer:
    """What the original gives for one sample."""

    outputs: Sample
    decisions: dict[str, Decision] = field(default_factory=dict)


def require_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise NpufitError(f"--tolerance is {tolerance}. Give a share of the range, such as 0.02.")


def compare(
    answers: Sequence[Answer],
    results: Sequence[Sample],
    tolerance: float,
    engine: Engine,
    subject: Subject = "built",
) -> Comparison:
    """Each output's worst sample."""
    outputs = []
    for name, first in answers[0].outputs.items():
        # A handful of values has no range within one sample, so the samples lend it theirs.
        few = first.size < _VALUES_IN_A_RANGE and first.dtype.kind == "f"
        least_range = max(_magnitude(answer.outputs[name]) for answer in answers) if few else 0.0
        verdicts = [
            _compare_output(name, answer, result[name], tolerance, least_range)
            for answer, result in zip(answers, results, strict=True)
        ]
        if all(each.error is not None for each in verdicts):
            verdicts += _dwarfed_slices(name, answers, results, tolerance)
        outputs.append(max(verdicts, key=_badness))
    agrees = all(output.agrees for output in outputs)
    return Comparison(agrees, subject, engine, tolerance, len(answers), tuple(outputs))


def _badness(output: OutputComparison) -> tuple[bool, float, bool]:
    error = math.inf if output.error is None else output.error
    return not output.agrees, error, output.detail is not None


def _magnitude(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _compare_output(
    name: str, answer: Answer, got: Array, tolerance: float, least_range: float
) -> OutputComparison:
    wanted = answer.outputs[name]
    if got.shape != wanted.shape:
        detail = f"shape is {show_shape(got.shape)}, not {show_shape(wanted.shape)}"
        return OutputComparison(name, False, None, detail)
    if got.dtype != wanted.dtype:
        return OutputComparison(name, False, None, f"type is {got.dtype}, not {wanted.dtype}")
    if wanted.dtype.kind != "f":
        return _compare_exact(name, wanted, got, answer.decisions.get(name), tolerance)

    finite = np.isfinite(wanted)
    if count := np.count_nonzero(finite & ~np.isfinite(got)):
        return OutputComparison(name, False, None, f"{count:,} new NaN or infinite values")
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return OutputComparison(name, False, None, "differs where the original is NaN or infinite")
    wide = np.promote_types(wanted.dtype, np.float32)
    wanted = np.where(finite, wanted, 0).astype(wide, copy=False)
    difference = np.abs(np.where(finite, got, 0) - wanted)
    # An output of zeros has no range, so its error is absolute.
    whole = float(difference.max(initial=0)) / (max(_magnitude(wanted), least_range) or 1.0)
    errors: list[tuple[float, str | None]] = [(whole, None), *_slice_errors(wanted, difference)]
    error, where = max(errors, key=lambda pair: pair[0])
    return OutputComparison(name, error <= tolerance, error, where)


def _slice_errors(wanted: Array, difference: Array) -> Iterator[tuple[float, str]]:
    """The error of each group of slices that has a range of its own, as scores beside boxes do."""
    for axis in range(wanted.ndim if wanted.size else 0):
        for group in range_groups(wanted, axis)[1:]:
            values = wanted.take(group, axis)
            if has_a_range(values):
                error = float(difference.take(group, axis).max()) / _slice_range(values)
                yield error, f"in the smaller values at {show_slices(group, axis)}"


def _dwarfed_slices(
    name: str, answers: Sequence[Answer], results: Sequence[Sample], tolerance: float
) -> Iterator[OutputComparison]:
    """Over all samples, as a lone score has too few values in each to have a range."""
    arrays = [answer.outputs[name] for answer in answers]
    if arrays[0].dtype.kind != "f" or len({each.shape for each in arrays}) > 1:
        return
    wanted, got = np.stack(arrays), np.stack([result[name] for result in results])
    wanted, got = np.where(np.isfinite(wanted), [wanted, got], 0)
    for axis in range(1, wanted.ndim if wanted.size else 0):
        if len(group := dwarfed(wanted, axis)):
            values = wanted.take(group, axis)
            error = float(np.abs(got.take(group, axis) - values).max()) / _slice_range(values)
            where = f"in the smaller values at {show_slices(group, axis - 1)}"
            yield OutputComparison(name, error <= tolerance, error, where if error else None)


def _peaks(values: Array, axis: int) -> Array:
    others = tuple(each for each in range(values.ndim) if each != axis)
    return np.asarray(np.abs(values).max(axis=others))


def dwarfed(values: Array, axis: int) -> Array:
    """Slices of the size of a score or an angle, if all the others are of the size of pixels."""
    peaks = _peaks(values, axis)
    small = peaks < _PIXELS
    largest = peaks[small].max(initial=0)
    if small.all() or not _SCORES <= largest <= peaks[~small].min() / _RANGE_GAP:
        return np.array([], int)
    return np.flatnonzero(small)


def range_groups(values: Array, axis: int) -> list[Array]:
    """The indices along `axis`, parted at each gap in magnitude. The largest come first."""
    peaks = _peaks(values, axis)
    order = np.argsort(-peaks, kind="stable")
    return np.split(order, np.flatnonzero(peaks[order][:-1] / _RANGE_GAP > peaks[order][1:]) + 1)


def has_a_range(values: Array) -> bool:
    return bool(np.count_nonzero(values) >= _VALUES_IN_A_RANGE)


def show_slices(group: Array, axis: int) -> str:
    span = f"{group.min()}..{group.max()}" if len(group) > 1 else f"{group[0]}"
    return f"{span} of axis {axis}"


def _slice_range(values: Array) -> float:
    peak = _magnitude(values)
    if values.min() > 0 and peak < 1:
        # A small probability p is the exponential of a logit of size ln(1/p), and its relative
        # error is that logit's absolute error. This holds the logit to the tolerance.
        peak *= max(1.0, -math.log(peak))
    return max(peak, _FP16_FLOOR)


def _compare_exact(
    name: str, wanted: Array, got: Array, decision: Decision | None, tolerance: float
) -> OutputComparison:
    differs = np.asarray(wanted != got)
    if not differs.any():
        return OutputComparison(name, True, 0.0)
    faults = differs & ~_near_ties(wanted, got, decision, tolerance) if decision else differs
    if count := int(np.count_nonzero(faults)):
        detail = f"{count:,} of {wanted.size:,} values differ"
        return OutputComparison(name, False, count / wanted.size, detail)
    detail = f"{np.count_nonzero(differs):,} of {wanted.size:,} values differ, all at near-ties"
    return OutputComparison(name, True, 0.0, detail)


def _near_ties(wanted: Array, got: Array, decision: Decision, tolerance: float) -> Array:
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
    return np.asarray(valid & (margin.reshape(wanted.shape) <= tolerance * _magnitude(scores)))
