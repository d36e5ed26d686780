"""The second question: how much of an output's meaning is lost? See docs/verification.md."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher

import numpy as np

from npufit.compat import zip
from npufit.kinds import Task
from npufit.tensors.spec import Array
from npufit.tensors.typical_error import LEAD_OF_NOISE, rms
from npufit.verdict.pair import Pair
from npufit.verdict.reading import decoded, logits
from npufit.verdict.scale import LEAST_MASK, loud_from, spread_of, varying
from npufit.verdict.top_class import CHANGED_CLASSES, TIE, has_top_class, near_tie, share_changed

# The most that may be lost, in floats and in int8.
_NOISE = (0.03, 0.1)
_SCORE_NOISE = (0.05, 0.1)
_CHANGED_TOKENS = (0.01, 0.02)
_OVERLAP = (0.02, 0.05)
_MOVED_POINTS = (0.02, 0.05)
_COSINE = (0.002, 0.02)
# Where the output's own type cannot be that fine, twice its rounding is allowed, up to this.
_MOST_NOISE = 0.25
# The answers to seeded samples can be nearly constant, and are then held to a share of their size.
_LEAST_SPREAD = 0.1
# One sample's noise may be this many times the limit. Among many good ones, it would hide.
_ONE_SAMPLE = 5
_MOST_COLUMNS = 16
# The share of the variation between samples that may be lost, where there is any to speak of.
_LOST_VARIATION, _LEAST_VARIATION = 0.5, 1e-5
# Where a few large values widen the spread over this many times, each is held to its own size.
_LONGEST_TAIL = 10.0
_FEWEST_PIXELS, _NEAR_A_POINT, _NEXT_CELL = 32, 0.05, 1.5


@dataclass(frozen=True)
class Loss:
    amount: float
    limit: float
    # What `amount` is, in a few words.
    measure: str
    # What exactly changed, where that can be listed.
    changes: str | None = None
    # Where `amount` is the RMS of some errors: which they are, and what each is counted in.
    terms: tuple[Array, Array | float] | None = None

    @property
    def share_of_limit(self) -> float:
        return self.amount / self.limit if self.limit else math.inf if self.amount else 0.0


def losses(pair: Pair) -> list[Loss]:
    return [*_BY_TASK[pair.meaning.task](pair), *_top_class(pair)] if pair.wanted.size else []


def _noise(pair: Pair, members: Array, unit: Array | float, limit: float, measure: str) -> Loss:
    amount = rms(((pair.got - pair.wanted) / unit)[members])
    return Loss(amount, limit, measure, terms=(members, unit))


def _worst_sample(pair: Pair, members: Array, spread: float, limit: float) -> Iterator[Loss]:
    if len(members) <= _ONE_SAMPLE**2:  # then the limit on all of them implies it
        return
    amounts = [
        rms(got[own] - wanted[own]) / max(spread, float(wanted[own].std(dtype=np.float64)))
        for wanted, got, own in zip(pair.wanted, pair.got, members, strict=True)
        if own.any()
    ]
    yield Loss(max(amounts), _ONE_SAMPLE * limit, "error over spread on the worst sample")


def _values(pair: Pair) -> Iterator[Loss]:
    if pair.wanted.dtype.kind != "f":
        changed = float(np.mean(pair.wanted != pair.got))
        yield Loss(changed, pair.limit(CHANGED_CLASSES), "share of values changed")
    traits = pair.traits
    for group in pair.groups:
        size = rms(pair.wanted[group.members])
        spread = max(group.spread, _LEAST_SPREAD * size * pair.seeded)
        step = group.span / traits.steps / 2 if traits.is_integer else size / traits.largest_integer
        limit = min(max(pair.limit(_NOISE), step / group.spread), _MOST_NOISE)
        name = "noise over signal" if pair.meaning.task == "signal" else "error over spread"
        name = f"{name} {group.where}" if group.where else name
        yield _noise(pair, group.members, spread, limit, name)
        yield from _worst_sample(pair, group.members, spread, limit)
        tail = _LONGEST_TAIL * group.bulk
        if pair.meaning.task == "values" and not pair.seeded and spread > tail:
            sizes = np.maximum(np.abs(pair.wanted), tail)
            yield _noise(pair, group.members, sizes, limit, "error over the size of each value")
    yield from _variation(pair)


def _variation(pair: Pair) -> Iterator[Loss]:
    """What is the same in every sample tells nothing, however it differs from place to place."""
    if not pair.varied:
        return
    error, width = pair.got - pair.wanted, pair.wanted[0].size
    for group in pair.groups:
        if group.variation > _LEAST_VARIATION * group.spread:
            amount = rms(varying(error, group.members)) / group.variation
            yield Loss(amount, _LOST_VARIATION, "error over the variation between samples")
    if not 1 < width <= _MOST_COLUMNS or not pair.groups or pair.meaning.task != "values":
        return
    # A few numbers a sample are each another quantity.
    columns = pair.wanted.reshape(-1, width)
    spreads = np.where(columns.max(axis=0) < -LEAST_MASK, 0, columns.std(axis=0, dtype=np.float64))
    for column in np.flatnonzero(spreads > _LEAST_SPREAD * np.median(spreads)):
        amount = rms(error.reshape(-1, width)[:, column]) / float(spreads[column])
        yield Loss(amount, _MOST_NOISE, f"error over spread in value {column}")


def _scores(pair: Pair, stacked: Array) -> Array:
    """As `logits`, for stacked samples."""
    return np.stack([logits(pair.meaning, array) for array in stacked])


def _choices(pair: Pair) -> tuple[Array, Array]:
    """Each position's class in both models. At a near-tie the second is taken to be the first."""
    if pair.meaning.form == "choices":
        return pair.wanted.astype(np.int64), pair.got.astype(np.int64)
    wanted = _scores(pair, pair.wanted)
    ours, theirs = wanted.argmax(-1), _scores(pair, pair.got).argmax(-1)
    top, taken = (
        np.take_along_axis(wanted, index[..., None], -1)[..., 0] for index in (ours, theirs)
    )
    return ours, np.where(top - taken <= near_tie(pair.meaning, wanted), ours, theirs)


def _top_class(pair: Pair) -> Iterator[Loss]:
    if has_top_class(pair.meaning, pair.precision):
        limit = pair.limit(CHANGED_CLASSES)
        yield Loss(share_changed(pair), limit, "share of top classes changed")


def _classes(pair: Pair) -> Iterator[Loss]:
    if pair.meaning.form.startswith("lone"):
        ours, theirs = _choices(pair)
        yes = int(np.count_nonzero(ours | theirs))
        changed = int(np.count_nonzero(ours != theirs)) / max(yes, len(ours))
        yield Loss(changed, pair.limit(CHANGED_CLASSES), "share of yes and no changed")
        yield from _values(pair)
    elif pair.meaning.form != "choices":
        yield from _score_noise(pair)


def _score_noise(pair: Pair) -> Iterator[Loss]:
    """Scores count by how far the top one leads, which the many low ones do not change."""
    axis = (pair.meaning.axis or 0) + 1
    live = np.abs(pair.wanted) < loud_from(pair.wanted)
    wanted, error = pair.wanted[live], pair.got - pair.wanted
    lead = float(pair.wanted.max(axis).mean() - wanted.mean())
    spread = max(spread_of(wanted), _LEAST_SPREAD * rms(wanted) * pair.seeded)
    limit = pair.limit(_SCORE_NOISE)
    unit = max(spread, lead / LEAD_OF_NOISE)
    yield _noise(pair, live, unit, limit, "noise in the scores")
    if pair.meaning.form == "logits":  # a probability jumps at a near-tie
        yield from _worst_sample(pair, live, unit, limit)
    shift = np.take_along_axis(error, pair.wanted.argmax(axis, keepdims=True), axis).mean()
    yield Loss(abs(float(shift)) / max(spread, lead), limit, "shift of the top score")


def _sequence(pair: Pair) -> Iterator[Loss]:
    edits, length, changes = 0, 0, []
    for sample, both in enumerate(zip(*_choices(pair), strict=True)):
        for ours, theirs in zip(*(decoded(pair.meaning, array) for array in both), strict=True):
            steps = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
            count = sum(max(b - a, d - c) for kind, a, b, c, d in steps if kind != "equal")
            edits, length = edits + count, length + len(ours)
            changes += [str(sample + 1)] * bool(count)
    where = f"on samples {', '.join(dict.fromkeys(changes))}" if changes else None
    yield Loss(
        edits / max(length, 1), pair.limit(_CHANGED_TOKENS), "share of tokens changed", where
    )


def _mask(pair: Pair) -> Iterator[Loss]:
    ours, theirs = _choices(pair)
    labels, both = np.unique(np.stack([ours, theirs]), return_inverse=True)
    ours, theirs = both.reshape(2, -1)
    shared = np.bincount(ours[ours == theirs], minlength=len(labels))
    union = sum(np.bincount(array, minlength=len(labels)) for array in (ours, theirs)) - shared
    lost = (union - shared) / np.maximum(union, _FEWEST_PIXELS)
    limit = pair.limit(_OVERLAP)
    yield Loss(float(lost.mean()), limit, "overlap lost (1 - mean IoU)")
    yield Loss(float(lost.max()), 2 * limit, f"overlap lost in class {labels[lost.argmax()]}")


def _keypoints(pair: Pair) -> Iterator[Loss]:
    limit = pair.limit(_MOVED_POINTS)
    if pair.meaning.form != "maps":
        moved = np.zeros(pair.wanted.shape, bool)
        wanted, got = pair.wanted.astype(np.float32), pair.got.astype(np.float32)
        for members in [group.members for group in pair.groups] or [~moved]:
            near = _NEAR_A_POINT * (np.ptp(wanted[members]) or np.abs(wanted[members]).max())
            moved |= members & (np.abs(got - wanted) > near)
        yield Loss(float(moved.mean()), limit, "share of keypoints moved")
        return
    size = pair.wanted.shape[-2:]
    wanted, got = (array.reshape(-1, math.prod(size)) for array in (pair.wanted, pair.got))
    ours, theirs, rows = wanted.argmax(1), got.argmax(1), np.arange(len(wanted))
    distance = np.hypot(*np.subtract(np.unravel_index(ours, size), np.unravel_index(theirs, size)))
    lead = float(np.mean(wanted[rows, ours] - wanted.mean(1)))
    tied = wanted[rows, ours] - wanted[rows, theirs] <= TIE * lead
    far = distance > max(_NEXT_CELL, _NEAR_A_POINT * max(size))
    yield Loss(float(np.mean(far & ~tied)), limit, "share of keypoints moved")
    shift = rms(got[rows, ours] - wanted[rows, ours]) / (lead or 1.0)
    yield Loss(shift, 2 * pair.limit(_SCORE_NOISE), "noise in the peaks")


def _embedding(pair: Pair) -> Iterator[Loss]:
    axis = -1 if pair.meaning.axis is None else pair.meaning.axis + 1
    wanted, got = (array.astype(np.float64) for array in (pair.wanted, pair.got))
    ours, theirs = (np.linalg.norm(array, axis=axis) for array in (wanted, got))
    cosines = np.where(ours + theirs > 0, (wanted * got).sum(axis) / (ours * theirs + 1e-300), 1)
    yield Loss(max(1 - float(cosines.mean()), 0), pair.limit(_COSINE), "cosine distance")
    least = float(cosines.reshape(len(wanted), -1).mean(axis=1).min())
    yield Loss(
        1 - least, _ONE_SAMPLE**2 * pair.limit(_COSINE), "cosine distance on the worst sample"
    )
    yield Loss(rms(theirs - ours) / (rms(ours) or 1), pair.limit(_NOISE), "change of length")


_BY_TASK: dict[Task, Callable[[Pair], Iterator[Loss]]] = {
    "classes": _classes,
    "sequence": _sequence,
    # Where no box is sure enough to be compared as a detection.
    "detections": _values,
    "keypoints": _keypoints,
    "mask": _mask,
    "embedding": _embedding,
    "signal": _values,
    "values": _values,
}
