"""Taking out of a result what near-ties explain, so that what is left can be judged."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import numpy as np

from npufit.compat import zip
from npufit.tensors.spec import Array, Sample
from npufit.verdict.floor import Selected, TieTolerance

# Rows this close, beside each column's spread, are one row in two tries.
_SAME_ROW = 0.02
# A row is rare if at most so many tries have it. A model may bring this many times a try's share.
_RARE, _STRAYS = 2, 3
_PAIRS_AT_ONCE = 1 << 22


def settled(wanted: Sample, got: Sample, ties: TieTolerance, unordered: Collection[str]) -> Sample:
    """`got`, with the original's choice wherever it made another that is as good.

    The order of rows counts, save in outputs that are `unordered`.
    """
    result = dict(got)
    selected: set[str] = set()
    for selection in ties.selections:
        names = [name for name in selection.axes if name in got]
        selected.update(names)
        if names and _fit_together(names, selection, wanted, got):
            any_order = any(name in unordered for name in names)
            result.update(_as_sets(names, selection, wanted, got, ties, any_order))
    for name, bounds in ties.seen.items():
        if name in got and name not in selected and got[name].shape == wanted[name].shape:
            result[name] = _within(wanted[name], got[name], *bounds)
    return result


def _within(wanted: Array, got: Array, low: Array, high: Array) -> Array:
    if wanted.dtype.kind != "f":
        return np.where((low <= got) & (got <= high), wanted, got).astype(got.dtype)
    with np.errstate(invalid="ignore"):
        moved = wanted + (got - np.clip(got, low, high))
    return np.where((low < high) & np.isfinite(moved), moved, got).astype(got.dtype)


def _fit_together(names: Sequence[str], selection: Selected, wanted: Sample, got: Sample) -> bool:
    """Whether only the count of rows may differ, and is the same in each output."""
    for name in names:
        ours, theirs, axis = wanted[name].shape, got[name].shape, selection.axes[name]
        if len(ours) != len(theirs) or np.delete(np.subtract(ours, theirs), axis).any():
            return False
        if not (np.isfinite(wanted[name]).all() and np.isfinite(got[name]).all()):
            return False
    return len({got[name].shape[selection.axes[name]] for name in names}) == 1


def _as_sets(
    names: Sequence[str],
    selection: Selected,
    wanted: Sample,
    got: Sample,
    ties: TieTolerance,
    any_order: bool,
) -> Sample:
    def table(arrays: Sequence[Array]) -> Array:
        forms = [_rows(array, selection, name) for name, array in zip(names, arrays, strict=True)]
        return np.concatenate(forms, axis=-1, dtype=np.float64)

    ours, theirs = (table([sample[name] for name in names]) for sample in (wanted, got))
    tries = [table(pair) for pair in zip(*(ties.seen[name] for name in names), strict=True)]
    widths = [_rows(wanted[name], selection, name).shape[-1] for name in names]
    exact = np.repeat([wanted[name].dtype.kind != "f" for name in names], widths)
    for lane in range(selection.lanes):
        rows = _settled_rows(
            ours[lane], theirs[lane], [other[lane] for other in tries], exact, any_order
        )
        if rows is None:
            return {}
        ours[lane] = rows
    result = {}
    for name, part in zip(names, np.split(ours, np.cumsum(widths)[:-1], axis=-1), strict=True):
        place = _place_of_rows(selection, name)
        turned = np.moveaxis(wanted[name], selection.axes[name], place)
        array = np.moveaxis(part.reshape(turned.shape), place, selection.axes[name])
        result[name] = array.astype(got[name].dtype)
    return result


def _place_of_rows(selection: Selected, name: str) -> int:
    return selection.axes[name] if selection.lanes > 1 else 0


def _rows(array: Array, selection: Selected, name: str) -> Array:
    """As lanes, rows and columns."""
    place = _place_of_rows(selection, name)
    array = np.moveaxis(array, selection.axes[name], place)
    return array.reshape(
        selection.lanes, array.shape[place], int(np.prod(array.shape[place + 1 :]))
    )


def _settled_rows(
    ours: Array, theirs: Array, tries: Sequence[Array], exact: Array, any_order: bool
) -> Array | None:
    """Our rows, each off by what no try explains. None: the count of rows is past explaining."""
    tries = [ours, *tries]
    counts = [len(array) for array in tries]
    if not min(counts) <= len(theirs) <= max(counts):
        return None
    if not len(ours) or not len(theirs):
        return ours
    weights = _weights(tries, exact)
    if any_order or min(counts) < max(counts):
        return _matched(ours, theirs, tries, weights)
    result = theirs.copy()
    for block in _blocks_in_doubt(tries, weights):
        result[block] = _matched(
            ours[block], theirs[block], [array[block] for array in tries], weights
        )
    return result


def certain_rows(ours: Array, tries: Sequence[Array], *, exact: bool) -> Array:
    """Which of our rows each try has too."""
    tries = [array.astype(np.float64) for array in (ours, *tries)]
    return _certain(tries[0], tries, _weights(tries, np.array(exact)))


def _weights(tries: Sequence[Array], exact: Array) -> Array:
    everything = np.concatenate(tries)
    spreads = np.maximum(everything.std(axis=0), 1e-2 * np.abs(everything).max(axis=0))
    return np.where(exact, 1.0, 1 / np.where(spreads > 0, spreads, 1.0))


def _certain(ours: Array, tries: Sequence[Array], weights: Array) -> Array:
    return np.asarray(np.all([_nearest(ours, a, weights)[1] <= _SAME_ROW for a in tries], axis=0))


def _blocks_in_doubt(tries: Sequence[Array], weights: Array) -> Iterator[slice]:
    moves = (np.abs(np.stack(tries) - tries[0]) * weights).max(axis=(0, 2)) > _SAME_ROW
    for moved, places in groupby(range(len(moves)), key=moves.__getitem__):
        if moved:
            block = list(places)
            yield slice(block[0], block[-1] + 1)


def _matched(ours: Array, theirs: Array, tries: Sequence[Array], weights: Array) -> Array:
    """Each of their rows must be in some try, and a row that is in every try must be theirs."""
    errors = np.zeros_like(ours)

    def note(place: int, error: Array) -> None:
        errors[place] = np.where(np.abs(error) > np.abs(errors[place]), error, errors[place])

    places, _ = _nearest(theirs, ours, weights)
    for place, error in zip(places, _unexplained(theirs, tries, weights), strict=True):
        note(place, error)
    missing = theirs[_nearest(ours, theirs, weights)[0]] - ours
    for place in np.flatnonzero(_certain(ours, tries, weights)):
        note(int(place), missing[place])
    return np.asarray(ours + errors)


def _unexplained(theirs: Array, tries: Sequence[Array], weights: Array) -> Array:
    """Among many equals, each try brings rows that no other has, and so may the other model."""
    pool = np.unique(np.concatenate(tries), axis=0)
    indices, distances = _nearest(theirs, pool, weights)
    errors = theirs - pool[indices]
    seen = sum(_nearest(pool, array, weights)[1] <= _SAME_ROW / 10 for array in tries)
    rare = pool[np.asarray(seen) <= _RARE]
    if len(rare):
        strays = np.argsort(-distances)[: math.ceil(len(rare) / len(tries) * _STRAYS)]
        doubtful = pool[np.asarray(seen) < len(tries)]
        low, high = doubtful.min(axis=0), doubtful.max(axis=0)
        # A few rows do not show how far all the equals reach.
        reach = (high - low) * (len(rare) >= len(tries) / 4)
        beyond = theirs[strays] - np.clip(theirs[strays], low - reach, high + reach)
        errors[strays] = np.where(np.abs(beyond) < np.abs(errors[strays]), beyond, errors[strays])
    return np.asarray(errors)


def _nearest(rows: Array, others: Array, weights: Array) -> tuple[Array, Array]:
    """For each row, the index of the nearest other one and its distance."""
    if not len(others):
        return np.zeros(len(rows), int), np.full(len(rows), np.inf)
    rows, others = rows * weights, others * weights
    squares, step = np.square(others).sum(axis=1), max(_PAIRS_AT_ONCE // len(others), 1)
    indices = np.concatenate(
        [
            (squares - 2 * rows[start : start + step] @ others.T).argmin(axis=1)
            for start in range(0, len(rows), step)
        ]
    )
    return indices, np.abs(rows - others[indices]).max(axis=1)
