"""Which detections change between two models."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from npufit.compat import zip
from npufit.precisions import PRECISIONS
from npufit.tensors.spec import Array, Sample
from npufit.tensors.typical_error import rms
from npufit.verdict.losses import Loss
from npufit.verdict.reading import Detections, Reader, overlaps, suppressed

# A sure detection is kept by one of its class with this overlap, whose score is no further below
# its own than this.
_SAME_BOX, _SAME_SCORE, _NEAR_BOX = 0.7, 0.2, 0.5
# In floats and in int8: the share that may change, and the overlap that kept boxes may lose.
# An overlap of 0.04 costs about 3 points of COCO's mAP.
_CHANGED, _MOVED = (0.0, 0.05), (0.02, 0.04)
# What else kept detections may lose. Keypoints move by a share of their box's size.
_SCORE_NOISE, _MOVED_POINTS, _MASK_OVERLAP = (0.05, 0.1), (0.02, 0.05), (0.03, 0.08)
# Scores in coarser steps than twice this cannot be held against a user's threshold.
_ROUNDED_SCORE = 0.04
_MOST_LISTED, _SEEN_POINT, _FEWEST_CELLS = 4, 0.5, 16


def detection_losses(
    reader: Reader, wanted: Sequence[Sample], got: Sequence[Sample], precision: str
) -> list[Loss]:
    """Empty: neither model is sure of any box, so the detections show nothing."""
    changes: list[str] = []
    kept: list[tuple[Detections, Detections]] = []
    scores: list[tuple[Array, Array]] = []
    count = 0
    for sample, both in enumerate(zip(wanted, got, strict=True), 1):
        for ours, theirs in zip(*map(reader.pictures, both), strict=True):
            scores.append((ours.scores, theirs.scores))
            found = list(_counterparts(ours, theirs, reader))
            lost = [words for words, pair in found if pair is None]
            new = [words for words, pair in _counterparts(theirs, ours, reader) if pair is None]
            kept += [pair for _, pair in found if pair is not None]
            dropped, raised = (_jumps(*pair, reader) for pair in ((ours, theirs), (theirs, ours)))
            count += len(found) + len(new) + len(dropped) + len(raised)
            lost, new = lost + dropped, new + raised
            changes += [f"sample {sample} loses {box}" for box in lost]
            changes += [f"sample {sample} gains {box}" for box in new]
    if not count:
        return []
    more = [f"and {len(changes) - _MOST_LISTED} more"] * (len(changes) > _MOST_LISTED)
    listed = "; ".join(changes[:_MOST_LISTED] + more) or None
    coarse = PRECISIONS[precision].is_coarse
    return [
        Loss(len(changes) / count, _CHANGED[coarse], "share of detections changed", listed),
        *_of_kept(kept, reader.size, coarse=coarse),
        _rounding(*map(np.concatenate, zip(*scores, strict=True))),
    ]


@dataclass(frozen=True)
class BoxLimits:
    """What `verify` in C holds an int8 detector to. A row is a box, a score and a class."""

    # The detections that must be found, and all those that may be.
    sure: Array
    known: Array
    # A sure score, the same box and score, and the limits on changed detections and lost overlap.
    bounds: Array


def box_limits(
    reader: Reader, wanted: Sample, built: Sample, factor: float, *, selects: bool
) -> BoxLimits:
    """What the build itself lost or gained was judged then, with its near-ties.

    A model that `selects` its rows may give a neighbour of a box at a near-tie.
    """

    def rows(found: Detections) -> Array:
        table = np.column_stack([found.boxes, found.scores, found.classes])
        return np.asarray(table[found.scores >= reader.threshold], np.float32)

    (ours,), (theirs,) = reader.pictures(wanted), reader.pictures(built)
    kept = [pair is not None for _, pair in _counterparts(ours, theirs, reader)]
    sure = rows(suppressed(ours, reader.sure, reader.overlap))[np.array(kept, bool)]
    moved = 1 - _SAME_BOX if selects else _MOVED[True] * factor
    bounds = np.array([reader.sure, _SAME_BOX, _SAME_SCORE, _CHANGED[True] * factor, moved])
    return BoxLimits(sure, np.concatenate([rows(ours), rows(theirs)]), bounds)


def _of_kept(
    pairs: Sequence[tuple[Detections, Detections]], size: Sequence[int], *, coarse: bool
) -> Iterator[Loss]:
    """Each of a pair holds one detection."""
    shared = [overlaps(ours.boxes[0], theirs.boxes)[0] for ours, theirs in pairs]
    yield Loss(1 - float(np.mean(shared or [1])), _MOVED[coarse], "overlap lost by the boxes")
    noise = rms(np.array([ours.scores - theirs.scores for ours, theirs in pairs]))
    yield Loss(noise, _SCORE_NOISE[coarse], "noise in the detections' scores")
    if moves := [move for pair in pairs for move in _moves(*pair)]:
        yield Loss(
            float(np.mean(moves)), _MOVED_POINTS[coarse], "move of the keypoints over the box"
        )
    if masks := [
        _lost_mask(*pair, size) for pair in pairs if size and pair[0].prototypes is not None
    ]:
        yield Loss(float(np.mean(masks)), _MASK_OVERLAP[coarse], "overlap lost by the masks")


def _moves(ours: Detections, theirs: Detections) -> list[float]:
    if ours.keypoints is None or theirs.keypoints is None:
        return []
    seen = (ours.keypoints[0, :, 2:] >= _SEEN_POINT).all(-1)
    moves = np.hypot(*(ours.keypoints - theirs.keypoints)[0, seen, :2].T)
    return [*moves / max(np.sqrt(np.abs(ours.boxes[0, 2:] - ours.boxes[0, :2]).prod()), 1)]


def _lost_mask(ours: Detections, theirs: Detections, size: Sequence[int]) -> float:
    """Within our box, and in the cells of the prototypes."""

    def mask(found: Detections) -> Array:
        assert found.prototypes is not None and found.coefficients is not None
        cells = np.tile(np.divide(found.prototypes.shape[1::-1], size[::-1]), 2)
        left, top, right, bottom = np.rint(np.clip(ours.boxes[0] * cells, 0, 1e6)).astype(int)
        return np.asarray(found.prototypes[top:bottom, left:right] @ found.coefficients[0] > 0)

    first, second = mask(ours), mask(theirs)
    return int((first != second).sum()) / max(int((first | second).sum()), _FEWEST_CELLS)


def _rounding(ours: Array, theirs: Array) -> Loss:
    """Scores that share a scale with boxes in pixels keep only a few values.

    Far apart values alone do not show that, as a few detections have them too.
    """
    values = np.unique(theirs)
    amount = 0.0
    if values.size > 1 and np.unique(ours).size > 2 * values.size:
        amount = float(np.diff(values).min()) / 2
        if amount > _ROUNDED_SCORE:
            amount = min(amount, float(np.abs(ours[:, None] - values).min(axis=1).max()))
    words = f"they have only {values.size} different values"
    return Loss(amount, _ROUNDED_SCORE, "rounding of the scores", words)


def _jumps(ours: Detections, theirs: Detections, reader: Reader) -> list[str]:
    """Our results near the threshold that are no near miss, as theirs scores far lower there."""
    shown, found = suppressed(ours, reader.threshold, reader.overlap), []
    weak = shown.at(np.flatnonzero(shown.scores < reader.sure))
    for box, score, label in zip(weak.boxes, weak.scores, weak.classes):
        there = theirs.scores[overlaps(box, theirs.boxes) >= _NEAR_BOX].max(initial=reader.faint)
        if there < score - _SAME_SCORE:
            found.append(_in_words(box, score, label))
    return found


def _in_words(box: Array, score: float, label: int) -> str:
    return f"class {label} at ({', '.join(f'{corner:.3g}' for corner in box)}), score {score:.2f}"


def _counterparts(
    ours: Detections, theirs: Detections, reader: Reader
) -> Iterator[tuple[str, tuple[Detections, Detections] | None]]:
    """Each of our sure detections in words, and beside theirs. None: they lack it."""
    sure = suppressed(ours, reader.sure, reader.overlap)
    for row, (box, score, label) in enumerate(zip(sure.boxes, sure.scores, sure.classes)):
        shared = overlaps(box, theirs.boxes)
        alike = (theirs.classes == label) & (shared >= _SAME_BOX)
        same = alike & (theirs.scores >= max(score - _SAME_SCORE, reader.threshold))
        other = f" against {theirs.scores[alike].max():.2f}" if alike.any() else ""
        words = _in_words(box, score, label) + other
        if not same.any():
            yield words, None
        else:  # the box that a program would report, unless ours is as good as tied with it
            # A box that leads ours in our own model too is one that a third box suppresses.
            rivals = (ours.classes == label) & (overlaps(box, ours.boxes) >= _SAME_BOX)
            lead = ours.scores[rivals].max(initial=score) - score
            best = same & (theirs.scores >= theirs.scores[same].max() - lead - _SAME_SCORE / 10)
            nearest = np.where(best, shared, -1).argmax()
            yield words, (sure.at(np.array([row])), theirs.at(np.array([nearest])))
