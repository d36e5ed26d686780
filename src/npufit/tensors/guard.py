"""An output's typical error, which `--tolerance` bounds in int8, and older bundles are held to.

Rounding to 256 steps moves every value, and the largest error grows with their count. So this
judges the typical error, against the spread of the values that it could be mistaken for.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from npufit.compat import zip
from npufit.results import Comparison, Engine, OutputComparison, Subject
from npufit.tensors.compare import Answer, compare, dwarfed, has_a_range, range_groups, show_slices
from npufit.tensors.spec import Array, Sample

# Among scores that are noise, the top one leads the mean by about this many deviations.
_LEAD_OF_NOISE = 3.0
# Values that hardly vary are held to this share of their size.
_LEAST_SPREAD = 0.1
# A smaller share of small slices is some idle features, as most embeddings have.
_STRAY_SLICES = 0.02


def guard(
    answers: Sequence[Answer],
    results: Sequence[Sample],
    tolerance: float,
    engine: Engine,
    subject: Subject = "built",
) -> Comparison:
    strict = compare(answers, results, tolerance, engine, subject)
    # Without an error, the shape or the type is wrong or there is a new NaN.
    broken = [each for each in strict.outputs if each.error is None]
    outputs = [
        each if each in broken else _judge(each.name, answers, results, tolerance)
        for each in strict.outputs
    ]
    return replace(strict, agrees=all(each.agrees for each in outputs), outputs=tuple(outputs))


def worst(comparison: Comparison) -> float:
    return max(math.inf if each.error is None else each.error for each in comparison.outputs)


def _judge(
    name: str, answers: Sequence[Answer], results: Sequence[Sample], tolerance: float
) -> OutputComparison:
    if answers[0].outputs[name].dtype.kind != "f":
        return _judge_decisions(name, answers, results, tolerance)
    by_shape = defaultdict(list)
    for answer, result in zip(answers, results, strict=True):
        wanted, got = answer.outputs[name], result[name]
        by_shape[wanted.shape].append(np.where(np.isfinite(wanted), [wanted, got], 0))
    errors: list[tuple[float, str | None]] = []
    same_class = []
    for pairs in by_shape.values():
        wanted, got = np.stack(pairs, axis=1).astype(np.float32)
        groups = list(own_ranges(wanted))
        for axis, group in groups:
            error = _relative_error(wanted.take(group, axis), got.take(group, axis))
            errors.append((error, f"in the values at {show_slices(group, axis - 1)}"))
        if not groups and _may_be_class_scores(wanted.shape[1:]):
            wanted, got = (each.reshape(-1, wanted.shape[2]) for each in (wanted, got))
            errors += _class_errors(wanted, got, tolerance)
            same_class += (wanted.argmax(axis=1) == got.argmax(axis=1)).tolist()
        elif wanted.size:
            errors.append((_relative_error(wanted, got), None))
    error, where = max(errors, key=lambda pair: pair[0], default=(0.0, None))
    top1 = float(np.mean(same_class)) if same_class else None
    return OutputComparison(name, error <= tolerance, error, where, top1)


def _judge_decisions(
    name: str, answers: Sequence[Answer], results: Sequence[Sample], tolerance: float
) -> OutputComparison:
    """Classes and masks: the share of values that differ, near-ties aside."""
    shares = [
        worst(
            compare(
                [replace(answer, outputs={name: answer.outputs[name]})],
                [result],
                tolerance,
                "onnxruntime",
            )
        )
        for answer, result in zip(answers, results, strict=True)
    ]
    error = float(np.mean(shares))
    detail = "the share of values that differ, near-ties aside" if error else None
    return OutputComparison(name, error <= tolerance, error, detail)


def own_ranges(stacked: Array) -> Iterator[tuple[int, Array]]:
    """Axes and indices of slices that have a range of their own. The first axis counts samples."""
    for axis in range(1, stacked.ndim if stacked.size else 0):
        groups: list[Array] = []
        probabilities: list[Array] = []
        for group in range_groups(stacked, axis):
            values = stacked.take(group, axis)
            # Probabilities share the range from 0 to 1, however rare a class is.
            if values.min() >= 0 and values.max() <= 1:
                probabilities.append(group)
            elif not groups or len(group) >= _STRAY_SLICES * stacked.shape[axis]:
                groups.append(group)
        groups += [np.concatenate(probabilities)] if probabilities else []
        groups = [each for each in groups if has_a_range(stacked.take(each, axis))]
        yield from ((axis, each) for each in groups if len(groups) > 1)
        small = dwarfed(stacked, axis)
        if len(small) and not (len(groups) > 1 and np.isin(small, np.concatenate(groups)).all()):
            yield axis, small


def _rms(values: Array) -> float:
    return math.sqrt(np.mean(np.square(values, dtype=np.float64)))


def _spread(values: Array) -> float:
    """An output of zeros has none, so its error is absolute."""
    size = _rms(values)
    return (max(float(values.std()), _LEAST_SPREAD * size) if has_a_range(values) else size) or 1.0


def _relative_error(wanted: Array, got: Array) -> float:
    return _rms(got - wanted) / _spread(wanted)


def _may_be_class_scores(shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and shape[0] > 0 and math.prod(shape[1:]) == shape[1] > 1


def _class_errors(wanted: Array, got: Array, tolerance: float) -> list[tuple[float, str | None]]:
    """Scores count by how far the top one leads, which the many low ones do not change."""
    rows, ours, theirs = np.arange(len(wanted)), wanted.argmax(axis=1), got.argmax(axis=1)
    top, spread = wanted[rows, ours], _spread(wanted)
    leads = top - wanted.mean(axis=1)
    lead = float(leads.mean())
    changed = top - wanted[rows, theirs] > tolerance * leads
    return [
        (_rms(got - wanted) / max(spread, lead / _LEAD_OF_NOISE), None),
        (abs(float(np.mean(got[rows, ours] - top))) / max(spread, lead), "in the top score"),
        (float(changed.mean()), "the share of samples whose top class changes, near-ties aside"),
    ]
