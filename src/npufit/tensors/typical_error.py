"""An output's `error` in int8: its typical difference. It measures, and `verdict` decides.

Rounding to 256 steps moves every value, and the largest error grows with their count. So this
takes the typical error, against the spread of the values that it could be mistaken for.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from npufit.compat import zip
from npufit.tensors.compare import Answer, PlainError, error_of
from npufit.tensors.slices import has_a_range, own_ranges, show_slices
from npufit.tensors.spec import Array, Sample

# Among scores that are noise, the top one leads the mean by about this many deviations.
LEAD_OF_NOISE = 3.0
# Values that hardly vary are held to this share of their size.
_LEAST_SPREAD = 0.1


def typical_errors(
    answers: Sequence[Answer], results: Sequence[Sample], near_tie: float
) -> list[PlainError]:
    """Scores within `near_tie` of their lead may swap places."""
    return [_typical(name, answers, results, near_tie) for name in answers[0].outputs]


def _typical(
    name: str, answers: Sequence[Answer], results: Sequence[Sample], near_tie: float
) -> PlainError:
    both = list(zip(answers, results, strict=True))
    by_sample = [error_of(name, answer, result[name], near_tie) for answer, result in both]
    if broken := [error for error in by_sample if error.error is None]:
        return broken[0]
    if answers[0].outputs[name].dtype.kind != "f":
        share = float(np.mean([error.size for error in by_sample]))
        detail = "the share of values that differ, near-ties aside" if share else None
        return PlainError(name, share, detail)
    by_shape = defaultdict(list)
    for answer, result in both:
        wanted, got = answer.outputs[name], result[name]
        by_shape[wanted.shape].append(np.where(np.isfinite(wanted), [wanted, got], 0))
    errors: list[tuple[float, str | None]] = []
    for pairs in by_shape.values():
        wanted, got = np.stack(pairs, axis=1).astype(np.float32)
        groups = list(own_ranges(wanted))
        for axis, group in groups:
            ours, theirs = wanted.take(group, axis), got.take(group, axis)
            where = f"in the values at {show_slices(group, axis - 1)}"
            errors.append((rms(theirs - ours) / _spread(ours), where))
        if wanted.size:
            errors.append((rms(got - wanted) / typical_unit(wanted), None))
        if _may_be_class_scores(wanted):
            rows = (array.reshape(-1, wanted.shape[2]) for array in (wanted, got))
            errors += _class_errors(next(rows), next(rows), near_tie)
    return PlainError(name, *max(errors, key=lambda pair: pair[0], default=(0.0, None)))


def typical_unit(stacked: Array) -> float:
    """Scores count by how far the top one leads, which the many low ones do not change."""
    if not _may_be_class_scores(stacked):
        return _spread(stacked)
    return max(_spread(stacked), float(stacked.max(axis=2).mean() - stacked.mean()) / LEAD_OF_NOISE)


def rms(values: Array) -> float:
    return math.sqrt(np.mean(np.square(values, dtype=np.float64))) if values.size else 0.0


def _spread(values: Array) -> float:
    """An output of zeros has none, so its error is absolute."""
    size = rms(values)
    return (max(float(values.std()), _LEAST_SPREAD * size) if has_a_range(values) else size) or 1.0


def _may_be_class_scores(stacked: Array) -> bool:
    shape = stacked.shape[1:]
    one_row = len(shape) >= 2 and shape[0] > 0 and math.prod(shape[1:]) == shape[1] > 1
    return one_row and not any(own_ranges(stacked))


def _class_errors(wanted: Array, got: Array, near_tie: float) -> list[tuple[float, str | None]]:
    rows, ours, theirs = np.arange(len(wanted)), wanted.argmax(axis=1), got.argmax(axis=1)
    top = wanted[rows, ours]
    leads = top - wanted.mean(axis=1)
    shift = abs(float(np.mean(got[rows, ours] - top)))
    changed = top - wanted[rows, theirs] > near_tie * leads
    return [
        (shift / max(_spread(wanted), float(leads.mean())), "in the top score"),
        (float(changed.mean()), "the share of samples whose top class changes, near-ties aside"),
    ]
