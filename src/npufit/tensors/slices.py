"""Slices of a tensor that have a range of their own, as scores beside boxes in pixels do."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from npufit.tensors.spec import Array

# Slices have a range of their own when they are this many times smaller than all the others...
_RANGE_GAP = 8.0
# ...and hold this many nonzero values. Fewer can be small by chance, as a logit near zero is.
VALUES_IN_A_RANGE = 8
# However few, they count if they reach this size, and all the others that of pixels.
_SCORES, _PIXELS = 0.01, 8.0
# A smaller share of small slices is some idle features, as most embeddings have.
_STRAY_SLICES = 0.02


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
        groups = [kept for kept in groups if has_a_range(stacked.take(kept, axis))]
        yield from ((axis, kept) for kept in groups if len(groups) > 1)
        small = dwarfed(stacked, axis)
        if len(small) and not (len(groups) > 1 and np.isin(small, np.concatenate(groups)).all()):
            yield axis, small


def _peaks(values: Array, axis: int) -> Array:
    others = tuple(other for other in range(values.ndim) if other != axis)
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
    return bool(np.count_nonzero(values) >= VALUES_IN_A_RANGE)


def show_slices(group: Array, axis: int) -> str:
    span = f"{group.min()}..{group.max()}" if len(group) > 1 else f"{group[0]}"
    return f"{span} of axis {axis}"
