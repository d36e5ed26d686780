"""The values of an output that carry its information, and their size."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from npufit.tensors.slices import own_ranges, show_slices
from npufit.tensors.spec import Array
from npufit.tensors.typical_error import rms

# Values are loud if they are this many times larger than all the others...
_GAP = 8.0
# ...and those are so many. Fewer can be small by chance.
_FEWEST, _LEAST_SHARE = 8, 0.02
# Values below the negative of this are masks.
LEAST_MASK = 1e3
# In a normal distribution, in deviations.
_QUARTILES_APART = 1.35
_VALUES_TO_LOOK_AT = 1 << 18
# Values this close have the same rounding noise, on a logarithmic scale around the median.
_LEVELS_PER_E, _FINEST_LEVEL, _PRIOR = 2.0, 1 / 8, 4


@dataclass(frozen=True)
class Group:
    """Values that share a range."""

    # Which of the stacked values they are.
    members: Array
    spread: float
    # The spread without its long tails.
    bulk: float
    # How far a value differs from one sample to the next. 0: that is not known.
    variation: float
    # From the lowest value to the highest, with zero between them, as int8 has to cover it.
    span: float
    where: str | None
    is_loud: bool

    @property
    def finest(self) -> float:
        """The smallest of its scales, which no offset and no tail inflates."""
        return min(self.spread, self.bulk, self.variation or math.inf)


def some(values: Array) -> Array:
    flat = values.ravel()
    if flat.size <= _VALUES_TO_LOOK_AT:
        return flat
    return flat[np.random.default_rng(0).integers(flat.size, size=_VALUES_TO_LOOK_AT)]


def are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1)


def loud_from(values: Array) -> float:
    """The magnitude from which values are masks or clicks. Infinite, if there are none."""
    sizes = np.abs(some(values))
    sizes = np.sort(sizes[sizes > 0])
    start = max(_FEWEST, math.ceil(_LEAST_SHARE * len(sizes)))
    if len(sizes) <= start or are_probabilities(values):
        return math.inf
    sizes = np.append(sizes, np.abs(values).max())
    gaps = np.flatnonzero(sizes[start:] / _GAP > sizes[start - 1 : -1])
    return float(sizes[start - 1 + gaps[0]]) * _GAP if len(gaps) else math.inf


def spread_of(values: Array) -> float:
    """Values that do not vary are held to their size, and zeros to 1."""
    size = rms(values)
    if values.size < _FEWEST:
        return size or 1.0
    deviation = float(values.std(dtype=np.float64))
    return deviation if deviation > 1e-6 * size else size or 1.0


def groups_of(stacked: Array) -> list[Group]:
    """Parts the values by range. The first axis counts samples, and every value is finite."""
    return [group for part in _slices(stacked) for group in _by_loudness(stacked, *part)]


def _slices(stacked: Array) -> Iterator[tuple[Array, str | None]]:
    """Slices with a range of their own, such as scores beside boxes: the smallest first."""
    rest = np.ones(stacked.shape, bool)
    for axis, indices in sorted(
        own_ranges(stacked), key=lambda at: np.abs(stacked.take(at[1], at[0])).max()
    ):
        chosen = np.isin(np.arange(stacked.shape[axis]), indices)
        members = rest & chosen.reshape(-1, *[1] * (stacked.ndim - 1 - axis))
        if members.any():
            rest &= ~members
            yield members, f"at {show_slices(indices, axis - 1)}"
    if rest.any():
        yield rest, None


def _by_loudness(stacked: Array, members: Array, where: str | None) -> Iterator[Group]:
    loud = np.abs(stacked) >= loud_from(stacked[members])
    for part, is_loud in ((members & ~loud, False), (members & loud, True)):
        if (values := stacked[part]).size:
            span = max(float(values.max()), 0) - min(float(values.min()), 0)
            if is_loud or (where and values.max() < -LEAST_MASK):
                size = rms(values)
                yield Group(part, size, size, 0, span, "in the largest values", is_loud=True)
                continue
            spread = spread_of(values)
            variation = rms(varying(stacked, part))
            yield Group(
                part, spread, _bulk(values) or spread, variation, span, where, is_loud=False
            )


def varying(stacked: Array, members: Array) -> Array:
    """The members, each less the mean of its place over the samples."""
    count = np.maximum(members.sum(axis=0), 1)
    return np.asarray((stacked - np.where(members, stacked, 0).sum(axis=0) / count)[members])


def _bulk(values: Array) -> float:
    """The deviation that the middle half implies. A background of equal values counts once."""
    distinct = np.unique(some(values))
    if len(distinct) < 4 * _FEWEST or are_probabilities(values):
        return 0.0
    low, high = np.percentile(distinct, [25, 75])
    return float(high - low) / _QUARTILES_APART


def levels_of(values: Array, spread: float) -> Array:
    """Numbers from 0, equal for values of about the same size and sign."""
    offsets = (values.astype(np.float64) - np.median(some(values))) / (_FINEST_LEVEL * spread)
    levels = np.rint(np.arcsinh(offsets) * _LEVELS_PER_E).astype(np.int16)
    return np.asarray(levels - levels.min())


def noise_by_level(levels: Array, power: Array) -> Array:
    """The noise to expect at each value, from its square at the values of that level."""
    sums, counts = np.bincount(levels, power), np.bincount(levels)
    # A level with few values leans on its neighbours, or on the middle level if that is noisier.
    near = [np.convolve(array, np.ones(5))[2:-2] for array in (sums, counts)]
    around = near[0] / np.maximum(near[1], 1)
    order = np.argsort(around, kind="stable")
    middle = around[order][np.searchsorted(np.cumsum(counts[order]), counts.sum() / 2)]
    means = (sums + _PRIOR * np.maximum(around, middle)) / (counts + _PRIOR)
    return np.asarray(np.sqrt(means)[levels])
