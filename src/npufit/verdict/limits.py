"""The first question as fixed limits, for a judge that cannot work out a floor: `verify` in C."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from npufit.tensors.spec import Array, Sample
from npufit.verdict.floor import Leeway
from npufit.verdict.judge import Standard, errors_of, pair_of
from npufit.verdict.meaning import Meaning
from npufit.verdict.sameness import MOST_OVER_FLOOR, largest_of
from npufit.verdict.ties import certain_rows

# int8's floor is wide, and its verdict leans on the outputs' meaning. In place of that, a board
# may be this many times further from the original than the build was.
_MOST_OVER_THE_BUILD = 3.0
_BEYOND_A_TIE, _FEWEST_IN_A_SLICE, _INT8_STEPS, _FEWEST_STEPS = 0.1, 8, 255, 2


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
    # Where a selection chose the rows: their axis, and the least and most of them. They may come
    # in any order, and one with infinite units may be missing.
    row_axis: int | None = None
    row_counts: tuple[int, ...] = ()


def limits_of(standard: Standard, name: str, built: Sequence[Sample]) -> list[Limits]:
    """For each of the standard's answers. `built` is what an int8 build gave, if that is known."""
    shapes = [answer.outputs[name].shape for answer in standard.answers]
    found: dict[int, Limits] = {}
    for shape in dict.fromkeys(shapes):
        steps = [step for step, each in enumerate(shapes) if each == shape]
        wanted = np.stack([standard.answers[step].outputs[name] for step in steps])
        got = [built[step][name] for step in steps if built and built[step][name].shape == shape]
        if wanted.dtype.kind == "f" and wanted.size:
            own = _of_floats(standard, name, steps, wanted, got if len(got) == len(steps) else [])
        elif standard.meanings.get(name, Meaning()).scale:
            own = _of_steps(standard, wanted, got if len(got) == len(steps) else [])
        else:
            own = (_of_integers(standard, each) for each in wanted)
        for step, each in zip(steps, own):
            found[step] = _with_ties(each, name, standard.floor.leeway(step))
    return [found[step] for step in range(len(shapes))]


def _of_floats(
    standard: Standard, name: str, steps: Sequence[int], wanted: Array, built: Sequence[Array]
) -> Iterator[Limits]:
    int8 = standard.floor.precision == "int8"
    got = np.stack(built) if built else _on_a_grid(wanted) if int8 else wanted
    errors = errors_of(
        standard, pair_of(standard, standard.meanings.get(name, Meaning()), wanted, got)
    )
    floors = [errors.floor()]
    for draw in count():
        noises = [standard.floor.noise(draw, step) or {} for step in steps]
        if any(name not in each or each[name].shape != wanted.shape[1:] for each in noises):
            break
        errors.add_draw(np.stack([each[name] for each in noises]))
        floors.append(errors.floor())
    # The verdict takes the number of draws that explains an error best.
    units, power, own = max(floors, key=lambda each: float(np.log(each[0]).mean()))
    times = MOST_OVER_FLOOR * (1.0 if int8 else errors.scatter(steps))
    largest, faints = times * largest_of(power, draw), errors.faints()
    peak = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0)) or 1.0
    absolute = standard.tolerance * peak if standard.bounded and not int8 else math.inf
    # Among the many steps of a stream, a small slice is now and then far off by chance.
    least = largest**2 * (len(steps) > 1)
    for step, array in enumerate(wanted):
        axes = range(array.ndim)
        slices = [_sums(power[step], times, [a for a in axes if a != axis]) for axis in axes]
        whole = float(_sums(power[step], times, axes))
        if built:
            near = _MOST_OVER_THE_BUILD**2 * float(np.square(own).mean())
            whole = min(whole, float(_sums(np.full(array.shape, near), 1.0, axes)))
        slices = [np.maximum(each, least) for each in slices]
        made = Limits(array, array, units[step], largest, max(whole, least), slices, absolute)
        yield replace(made, faints=faints[step] if faints.any() else None)


def _sums(power: Array, times: float, axes: Sequence[int]) -> Array:
    size = math.prod(power.shape[axis] for axis in axes)
    mean = np.maximum(power.mean(tuple(axes), dtype=np.float64), 1)
    return np.asarray(mean * size * (times * (1 + 1 / math.sqrt(size))) ** 2)


def _on_a_grid(values: Array) -> Array:
    """In place of an older build's outputs, which were not stored."""
    finite = np.where(np.isfinite(values), values, 0)
    step = 2 * (max(finite.max(), 0) - min(finite.min(), 0)) / _INT8_STEPS or 1
    return np.asarray(np.rint(finite / step) * step, values.dtype)


def _of_steps(standard: Standard, wanted: Array, built: Sequence[Array]) -> Iterator[Limits]:
    """A quantized output may be a few steps off, by how far the build was."""
    wide, ends = wanted.astype(np.int64), np.iinfo(wanted.dtype)
    off = np.abs(np.stack(built) - wide).max(initial=0) if built else 0
    steps = int(max(_MOST_OVER_THE_BUILD * off, _FEWEST_STEPS))
    for array, own in zip(wanted, wide):
        low, high = (
            np.clip(own + e, ends.min, ends.max).astype(wanted.dtype) for e in (-steps, steps)
        )
        yield replace(_of_integers(standard, array), low=low, high=high)


def _of_integers(standard: Standard, wanted: Array) -> Limits:
    share = standard.tolerance * bool(standard.bounded and standard.allowance.of_spread)
    slices = [
        np.full(size, math.inf if share else max(_FEWEST_IN_A_SLICE, wanted.size / size / 4) - 0.5)
        for size in filter(None, wanted.shape)
    ]
    whole = math.floor(share * wanted.size) + 0.5
    return Limits(wanted, wanted, np.ones(wanted.shape), math.inf, whole, slices)


def _with_ties(limits: Limits, name: str, leeway: Leeway) -> Limits:
    wanted, seen = limits.low, leeway.seen.get(name)
    axes = [each.axes[name] for each in leeway.selections if name in each.axes]
    if not seen:
        return limits
    if axes:
        return _as_rows(limits, axes[0] % wanted.ndim, seen)
    low, high = np.fmin(seen[0], wanted), np.fmax(seen[1], wanted)
    ties = np.count_nonzero(low < high) * (wanted.dtype.kind != "f")
    whole = limits.whole + math.floor(_BEYOND_A_TIE * ties)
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
        units[lane, ~certain_rows(ours, [rows(each)[lane] for each in tries], exact=exact)] = np.inf
    counts = [each.shape[axis] for each in (wanted, *tries)]
    return replace(
        limits,
        units=units.reshape(wanted.shape),
        largest=0.5 if exact else limits.largest,
        row_axis=axis,
        row_counts=(min(counts), max(counts)),
    )
