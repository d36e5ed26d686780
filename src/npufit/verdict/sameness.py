"""The first question: is the error no more than rounding explains? See docs/verification.md."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npufit.compat import zip
from npufit.precisions import PRECISIONS
from npufit.tensors.spec import Array
from npufit.verdict.scale import Group, are_probabilities, levels_of, noise_by_level, some

# An engine rounds at other places than the imitation does, and may be this much further off.
MOST_OVER_FLOOR = 4.0
# fp16's step near zero.
_FP16_STEP = 2.0**-24
# Among rival classes, probabilities nearer to 0 or 1 than this are all alike.
_FAINT_RIVAL = 1e-4
_STEPS_TO_SHOW, _WIDEST_GRID = 4, 3.0
# The largest of many errors is about this many times the typical one.
_LARGEST_OF_MANY = 4.0
# Of integers that differ: how many may lie beyond a near-tie, for each that lies at one.
BEYOND_A_TIE, _SHARE_OF_A_SLICE, _FEWEST_IN_A_SLICE = 0.1, 0.25, 8


@dataclass(frozen=True)
class Excess:
    """The error as a multiple of the floor, where that is largest."""

    times: float
    where: str


@dataclass(frozen=True)
class Allowance:
    """What the user has declared to be no fault, as a share of the spread and of each value."""

    of_spread: float = 0.0
    of_value: float = 0.0


class Errors:
    """One float output's errors. The first axis of each array counts samples."""

    def __init__(
        self,
        wanted: Array,
        got: Array,
        groups: Sequence[Group],
        precision: str,
        allowance: Allowance,
        *,
        rivals: bool = False,
        grid: Array | None = None,
    ) -> None:
        """`rivals` are a Softmax's results, which are as exact when they are small.

        In int8 the output's step is read from `grid`, or else from `got`.
        """
        grid = got if grid is None else grid
        self._wanted = wanted
        self._groups = [(g, are_probabilities(wanted[g.members])) for g in groups]
        traits = PRECISIONS[precision]
        of_value, of_spread = traits.least_floor
        least = np.abs(wanted) * max(of_value, allowance.of_value)
        span = sum(g.span for g in groups if not g.is_loud)
        steps = [_step(grid[g.members], span, traits.steps) for g in groups]
        faint = _FAINT_RIVAL if rivals else traits.faint_probability
        self._faint = max(faint, _STEPS_TO_SHOW * min(steps, default=0))
        for group, step in zip(groups, steps, strict=True):
            size = wanted[group.members] + self._faint if rivals else group.finest
            level = of_spread * size + allowance.of_spread * group.spread + step / 2
            least[group.members] += level + _FP16_STEP * traits.has_fp16_range
        self._least = np.maximum(least, np.finfo(least.dtype).tiny)
        self.levels, count = np.zeros(least.shape, np.intp), 0
        for group in groups:
            own = levels_of(wanted[group.members], min(group.spread, group.bulk))
            self.levels[group.members], count = own + count, count + int(own.max()) + 1
        self._error = self.of(got)
        self._draws: list[Array] = []

    def add_draw(self, noise: Array) -> None:
        self._draws.append(self._stretched(noise))

    def _stretched(self, error: Array) -> Array:
        """Rounding moves a probability's logit, so that is where its errors are alike."""
        error = error.copy()
        for group, probabilities in self._groups:
            if probabilities:
                start = self._wanted[group.members]
                end = start + error[group.members]
                inside = np.clip(end, 0, 1)
                slope = 1 / (start + self._faint) + 1 / (1 - start + self._faint)
                moved = (self._logit(inside) - self._logit(start)) / slope
                small = np.abs(end - start) < 1e-2 * self._faint  # the logarithms would cancel
                error[group.members] = np.where(small, end - start, moved + end - inside)
        return error

    def _logit(self, values: Array) -> Array:
        return np.asarray(np.log(values + self._faint) - np.log(1 - values + self._faint))

    def excess(self, samples: Sequence[int]) -> Excess:
        """`samples` are the numbers by which to call them."""
        return self._excess(self._error, self._draws, samples)

    def scatter(self, samples: Sequence[int]) -> float:
        """How far one draw can be above the floor of the others.

        It is large where a model is near a tipping point, and rounding strikes now here, now there.
        """
        draws = self._draws
        others = [draws[:place] + draws[place + 1 :] for place in range(len(draws))]
        times = (self._excess(*pair, samples).times for pair in zip(draws, others, strict=True))
        return max(1.0, *times) if len(draws) > 2 else 1.0

    def floor(self) -> tuple[Array, Array]:
        """For each value: its usual noise, and the draws' power in that unit."""
        expected, power = self._noise(self._draws)
        return self._least * expected, power

    def of(self, got: Array) -> Array:
        """The errors of any model, as they are held against this floor."""
        return self._stretched(got - self._wanted)

    def faints(self) -> Array:
        """For each probability, how near to 0 or 1 all are alike. For other values, 0."""
        faints = np.zeros(self._wanted.shape, np.float32)
        for group, probabilities in self._groups:
            faints[group.members] = self._faint * probabilities
        return faints

    def _noise(self, draws: Sequence[Array]) -> tuple[Array, Array]:
        # In units of the least floor, so that no square overflows.
        least = self._least
        power = np.zeros_like(least)
        for draw in draws:
            power += np.square(np.clip(draw / least, -1e12, 1e12)) / len(draws)
        expected, levels = np.ones_like(least), self.levels
        for group, _ in self._groups if draws else ():
            own = levels[group.members]
            expected[group.members] = np.hypot(noise_by_level(own, power[group.members]), 1)
        return expected, (power + 1) / np.square(expected)

    def _excess(self, error: Array, draws: Sequence[Array], samples: Sequence[int]) -> Excess:
        expected, power = self._noise(draws)
        with np.errstate(over="ignore"):
            error = np.square(np.clip(error / self._least / expected, -1e12, 1e12))
        regions = self._regions(error, power, self.levels, samples, len(draws))
        return max(regions, key=lambda excess: excess.times)

    def _regions(
        self, error: Array, power: Array, levels: Array, samples: Sequence[int], draws: int
    ) -> Iterator[Excess]:
        """Both are squares, in units of the noise that is usual at such a value."""
        yield Excess(float(_times(error.mean(), power.mean(), error.size)), "as a whole")
        for axis in range(error.ndim):
            others = tuple(other for other in range(error.ndim) if other != axis)
            size = error.size // error.shape[axis]
            times = _times(error.mean(others), power.mean(others), size)
            index = int(times.argmax())
            where = f"at {index} of axis {axis - 1}" if axis else f"on sample {samples[index] + 1}"
            if error.shape[axis] > 1:
                yield Excess(float(times[index]), where)
        counts = np.maximum(np.bincount(levels.ravel()), 1)
        sums = (np.bincount(levels.ravel(), array.ravel()) / counts for array in (error, power))
        times = _times(next(sums), next(sums), counts)
        typical = np.median(self._wanted[levels == times.argmax()])
        yield Excess(float(times.max()), f"in the values near {typical:.3g}")
        sample, *place = np.unravel_index(error.argmax(), error.shape)
        where = f"at [{', '.join(map(str, place))}] of sample {samples[int(sample)] + 1}"
        yield Excess(math.sqrt(error.max()) / largest_of(power, draws), where)


def largest_of(power: Array, draws: int) -> float:
    """The largest error to expect, in units of the usual noise."""
    return max(math.sqrt(power.max() * max(draws, 1)), _LARGEST_OF_MANY)


def _step(values: Array, span: float, steps: int) -> float:
    """The step of values that lie on a grid over about `span`. Others have next to none."""
    gaps = np.diff(np.unique(some(values)))
    return min(float(gaps.min(initial=math.inf)), _WIDEST_GRID * span / steps) if steps else 0.0


def _times(error: Array, power: Array, count: Array | int) -> Array:
    """The error of a few values is now and then large by chance."""
    return np.asarray(np.sqrt(error / np.maximum(power, 1)) / (1 + 1 / np.sqrt(count)))


def most_squares(power: Array, count: Array | int, times: float) -> Array:
    """The sum of squares at which so many errors, with this sum of power, are `times` the floor."""
    return np.asarray(count * np.square(times / _times(np.ones(()), power / count, count)))


def too_many_in_a_slice(size: float) -> float:
    return max(_FEWEST_IN_A_SLICE, _SHARE_OF_A_SLICE * size)


def wrong_integers(wanted: Array, got: Array, settled: Array) -> str | None:
    """What is wrong, if anything. `settled` is `got` without the changes at near-ties."""
    wrong = wanted != settled
    count, changed = np.count_nonzero(wrong), np.count_nonzero(wanted != got)
    if count > BEYOND_A_TIE * (changed - count):
        return f"{count:,} of {wanted.size:,} values differ where there is no near-tie"
    for axis in range(1, wrong.ndim if count else 0):
        counts = wrong.sum(tuple(other for other in range(wrong.ndim) if other != axis))
        size = wrong.size // wrong.shape[axis]
        if counts.max() >= too_many_in_a_slice(size):
            where = f"at {counts.argmax()} of axis {axis - 1}"
            return f"{counts.max():,} of the {size:,} values {where} differ"
    return None
