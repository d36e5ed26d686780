"""Values beside a score that is far under the threshold are no result, and may be any."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from npufit.compat import zip
from npufit.tensors.spec import Array, Sample
from npufit.verdict.floor import TieTolerance
from npufit.verdict.reading import Reader

_HIGHEST_CLASS, _ANY = 65535, 1e30
# Each try decodes the outputs once.
_MOST_TRIES = 2000


def with_idle_classes(
    ties: TieTolerance, outputs: Sample, names: Collection[str], reader: Reader
) -> TieTolerance:
    """`names` are the outputs that make up the detections. Rows of a selection have their ties."""
    seen, selected = dict(ties.seen), {name for own in ties.selections for name in own.axes}
    for name in (name for name in names if name not in selected):
        array = outputs[name]
        if len(idle := _idle(outputs, name, np.flatnonzero(_class_numbers(array)), reader)):
            low, high = (np.array(end) for end in seen.get(name, (array, array)))
            highest = _HIGHEST_CLASS if array.dtype.kind == "f" else np.iinfo(array.dtype).max
            low.flat[idle], high.flat[idle] = 0, min(highest, _HIGHEST_CLASS)
            seen[name] = [low, high]
    return replace(ties, seen=seen)


def with_dead_rows(ties: TieTolerance, outputs: Sample, dead: Sample) -> TieTolerance:
    """A logit of -20,000 and one of -300 say the same, and a good range of int8 cuts both off."""
    seen = dict(ties.seen)
    for name, places in dead.items():
        if outputs[name].dtype == np.float32 and len(places):
            low, high = (np.array(end) for end in seen.get(name, (outputs[name],) * 2))
            low.flat[places], high.flat[places] = -_ANY, _ANY
            seen[name] = [low, high]
    return replace(ties, seen=seen)


def _class_numbers(array: Array) -> Array:
    """The whole array, or those of its slices that hold only whole numbers, and several."""
    if array.dtype.kind == "b" or not array.size:
        return np.zeros(array.shape, bool)
    whole = (array == np.rint(array)) & (array >= 0)
    found = np.full(array.shape, whole.all())
    for axis in range(1, array.ndim):
        others = tuple(other for other in range(array.ndim) if other != axis)
        varies = array.max(others, keepdims=True) > array.min(others, keepdims=True)
        found |= whole.all(others, keepdims=True) & varies
    return found


def _idle(outputs: Sample, name: str, places: Array, reader: Reader) -> Array:
    """Those of the places where another number changes no candidate. They are found by halving."""
    if not len(places):
        return places
    before, idle, pending = _result(reader, outputs), [places[:0]], [places]
    for _ in range(_MOST_TRIES):
        if not pending:
            break
        own, changed = pending.pop(), outputs[name].copy()
        changed.flat[own] = changed.flat[own] == 0
        after = _result(reader, {**outputs, name: changed})
        if all(np.array_equal(*pair) for pair in zip(before, after, strict=True)):
            idle.append(own)
        elif len(own) > 1:
            pending += np.array_split(own, 2)
    return np.concatenate(idle)


def _result(reader: Reader, outputs: Sample) -> Sequence[Array]:
    own = [p.at(np.flatnonzero(p.scores >= reader.faint)) for p in reader.pictures(outputs)]
    return [array for found in own for array in (found.boxes, found.scores, found.classes)]
