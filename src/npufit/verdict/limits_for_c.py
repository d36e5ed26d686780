"""The judge's verdict on a stored sample as fixed limits, for `verify` in C.

Each is worked out by the judge's own functions. The C program only adds errors up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npufit.compat import zip
from npufit.precisions import PRECISIONS
from npufit.tensors.spec import Array
from npufit.tensors.typical_error import typical_unit
from npufit.verdict.boxes import BoxLimits, box_limits
from npufit.verdict.floor import TieTolerance
from npufit.verdict.judge import (
    MOST_OVER_THE_BUILD,
    Criteria,
    draws_of,
    errors_of,
    near_the_build,
    pair_of,
    widest_floor,
)
from npufit.verdict.losses import losses
from npufit.verdict.meaning import Meaning
from npufit.verdict.pair import Pair
from npufit.verdict.sameness import (
    BEYOND_A_TIE,
    MOST_OVER_FLOOR,
    largest_of,
    most_squares,
    too_many_in_a_slice,
)
from npufit.verdict.ties import certain_rows
from npufit.verdict.top_class import CHANGED_CLASSES, has_top_class, standings, ties_by_chance

_INT8_STEPS, _FEWEST_STEPS = 255, 2


@dataclass(frozen=True)
class Classes:
    axis: int
    # See top_class.standings.
    standings: Array
    # How many rows may take another class: near-ties aside, and with them.
    most_changed: float
    most_with_ties: float


@dataclass(frozen=True)
class Limits:
    """Of one output in one call. An error is a value's distance from the range `low` to `high`."""

    low: Array
    high: Array
    # What each error is counted in. A wrong integer counts as 1.
    units: Array
    # In those units: the largest error, and the sum of all squares.
    largest: float
    whole: float
    # The sum of squares at each place of each axis.
    slices: Sequence[Array]
    absolute: float = math.inf
    # See Errors.faints.
    faints: Array | None = None
    # A number for each value, equal for values of about one size; the sum of squares in each.
    levels: Array | None = None
    level_sums: Array | None = None
    # The second question. With each of these as factors, the errors' squares add up to 1 at most.
    weights: Sequence[Array] = ()
    classes: Classes | None = None
    # Where a selection chose the rows: their axis, and the least and most of them. They may come
    # in any order, and one with infinite units may be missing.
    row_axis: int | None = None
    row_counts: tuple[int, ...] = ()


def limits_of(criteria: Criteria, name: str) -> list[Limits]:
    """For each of the criteria's answers."""
    found: dict[int, Limits] = {}
    for steps in criteria.by_shape(name):
        wanted = np.stack([criteria.answers[step].outputs[name] for step in steps])
        built = criteria.built_at(name, steps)
        if wanted.dtype.kind == "f" and wanted.size:
            own = _of_floats(criteria, name, steps, wanted, built)
        elif criteria.meanings.get(name, Meaning()).scale:
            own = _of_steps(criteria, name, wanted, built)
        else:
            own = (_of_integers(criteria, name, array) for array in wanted)
        for step, limits in zip(steps, own):
            found[step] = _with_ties(limits, name, criteria.ties(step))
    return [found[step] for step in range(len(criteria.answers))]


def box_limits_of(criteria: Criteria, step: int) -> BoxLimits | None:
    """In int8, the limits on a detector's numbers are too wide to tell what it finds."""
    if not (criteria.traits.is_coarse and criteria.reader and criteria.loss_factor):
        return None
    wanted, selects = criteria.outputs[step], bool(criteria.floor.ties(step).selections)
    built = criteria.built[step] if criteria.built else wanted
    return box_limits(criteria.reader, wanted, built, criteria.loss_factor, selects=selects)


def _of_floats(
    criteria: Criteria, name: str, steps: Sequence[int], wanted: Array, built: Array | None
) -> Iterator[Limits]:
    coarse = PRECISIONS[criteria.floor.precision].is_coarse
    got = built if built is not None else _on_a_grid(wanted) if coarse else wanted
    pair = pair_of(criteria, name, wanted, got)
    errors, draws = errors_of(criteria, pair), list(draws_of(criteria, name, steps))
    units, power = widest_floor(errors, draws)
    times = MOST_OVER_FLOOR * (1.0 if coarse else errors.scatter(steps))
    largest, faints = times * largest_of(power, len(draws)), errors.faints()
    near = math.inf if built is None else near_the_build(errors.of(pair.got) / units)
    peak = float(np.abs(pair.wanted).max()) or 1.0
    by_largest = criteria.bounded and not criteria.traits.is_coarse
    absolute = criteria.tolerance * peak if by_largest else math.inf
    # Among the many steps of a stream, a small slice is now and then far off by chance.
    least = largest**2 * (len(steps) > 1)
    weights, classes = list(_weights(criteria, name, pair)), _classes(criteria, pair)
    for step, array in enumerate(wanted):
        axes, levels = range(array.ndim), errors.levels[step]
        slices = [_sums(power[step], times, [a for a in axes if a != axis]) for axis in axes]
        whole = min(float(_sums(power[step], times, axes)), near**2 * array.size)
        counts = np.maximum(np.bincount(levels.ravel()), 1)
        by_level = most_squares(np.bincount(levels.ravel(), power[step].ravel()), counts, times)
        yield Limits(
            array,
            array,
            units[step],
            largest,
            max(whole, least),
            [np.maximum(limit, least) for limit in slices],
            absolute,
            faints[step] if faints.any() else None,
            levels,
            np.maximum(by_level, least),
            [weight[step] for weight in weights],
            classes and replace(classes, standings=classes.standings[step]),
        )


def _weights(criteria: Criteria, name: str, pair: Pair) -> Iterator[Array]:
    """One for each loss that is noise over a spread, and for a tolerance in int8."""
    terms: list[tuple[Array, Array | float]] = []
    if criteria.bounded and criteria.traits.is_coarse:
        every = np.ones(pair.wanted.shape, bool)
        terms += [(every, typical_unit(pair.wanted) * criteria.tolerance)]
    for meanings in criteria.readings if criteria.loss_factor else ():
        meaning = meanings.get(name, Meaning())
        for loss in losses(replace(pair, meaning=meaning)) if meaning.task != "detections" else ():
            if loss.terms:
                terms += [(loss.terms[0], loss.terms[1] * loss.limit * (criteria.loss_factor or 1))]
    for members, most in terms:
        yield members / np.maximum(most * math.sqrt(members.sum()), np.finfo(np.float32).tiny)


def _classes(criteria: Criteria, pair: Pair) -> Classes | None:
    meaning = pair.meaning
    if (
        not criteria.loss_factor
        or meaning.axis is None
        or not has_top_class(meaning, pair.precision)
    ):
        return None
    rows = pair.wanted.size // pair.wanted.shape[meaning.axis + 1]
    most = math.floor(pair.limit(CHANGED_CLASSES) * criteria.loss_factor * rows)
    return Classes(meaning.axis, standings(pair), most, max(most, ties_by_chance(pair)))


def _sums(power: Array, times: float, axes: Sequence[int]) -> Array:
    size = math.prod(power.shape[axis] for axis in axes)
    return most_squares(power.sum(tuple(axes), dtype=np.float64), size, times)


def _on_a_grid(values: Array) -> Array:
    """In place of an older build's outputs, which were not stored."""
    finite = np.where(np.isfinite(values), values, 0)
    step = 2 * (max(finite.max(), 0) - min(finite.min(), 0)) / _INT8_STEPS or 1
    return np.asarray(np.rint(finite / step) * step, values.dtype)


def _of_steps(
    criteria: Criteria, name: str, wanted: Array, built: Array | None
) -> Iterator[Limits]:
    """A quantized output may be a few steps off, by how far the build was."""
    wide, ends = wanted.astype(np.int64), np.iinfo(wanted.dtype)
    off = 0 if built is None else np.abs(built - wide).max(initial=0)
    steps = int(max(MOST_OVER_THE_BUILD * off, _FEWEST_STEPS))
    for array, own in zip(wanted, wide):
        low, high = (
            np.clip(own + s, ends.min, ends.max).astype(wanted.dtype) for s in (-steps, steps)
        )
        yield replace(_of_integers(criteria, name, array), low=low, high=high)


def _of_integers(criteria: Criteria, name: str, wanted: Array) -> Limits:
    share = criteria.most_error(name) * bool(criteria.bounded and criteria.allowance.of_spread)
    slices = [
        np.full(size, math.inf if share else too_many_in_a_slice(wanted.size / size) - 0.5)
        for size in filter(None, wanted.shape)
    ]
    whole = math.floor(share * wanted.size) + 0.5
    return Limits(wanted, wanted, np.ones(wanted.shape), math.inf, whole, slices)


def _with_ties(limits: Limits, name: str, ties: TieTolerance) -> Limits:
    wanted, seen = limits.low, ties.seen.get(name)
    axes = [selection.axes[name] for selection in ties.selections if name in selection.axes]
    if not seen:
        return limits
    if axes:
        return _as_rows(limits, axes[0] % wanted.ndim, seen)
    low, high = np.fmin(seen[0], wanted), np.fmax(seen[1], wanted)
    tied = np.count_nonzero(low < high) * (wanted.dtype.kind != "f")
    whole = limits.whole + math.floor(BEYOND_A_TIE * tied)
    return replace(
        limits, low=low.astype(wanted.dtype), high=high.astype(wanted.dtype), whole=whole
    )


def _as_rows(limits: Limits, axis: int, tries: Sequence[Array]) -> Limits:
    def rows(array: Array) -> Array:
        shape = array.shape
        return array.reshape(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    wanted, units = limits.low, rows(limits.units).copy()
    exact = wanted.dtype.kind != "f"
    for lane, ours in enumerate(rows(wanted) if wanted.size else ()):
        units[lane, ~certain_rows(ours, [rows(a)[lane] for a in tries], exact=exact)] = np.inf
    counts = [array.shape[axis] for array in (wanted, *tries)]
    return replace(
        limits,
        units=units.reshape(wanted.shape),
        largest=0.5 if exact else limits.largest,
        row_axis=axis,
        row_counts=(min(counts), max(counts)),
    )
