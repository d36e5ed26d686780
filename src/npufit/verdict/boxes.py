"""Which detections change between two models."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from npufit.compat import zip
from npufit.precisions import PRECISIONS
from npufit.tensors.spec import Array, Sample
from npufit.verdict.losses import Loss
from npufit.verdict.meaning import Meaning
from npufit.verdict.reading import Detections, candidates, overlaps, suppressed

# A detection counts from this score. It is kept by one of its class with this overlap...
_SURE, _SAME_BOX = 0.4, 0.7
# ...whose score is no further below its own than this.
_SAME_SCORE = 0.2
# In floats and in int8: the share that may change, and the overlap that kept boxes may lose.
# An overlap of 0.04 costs about 3 points of COCO's mAP.
_CHANGED, _MOVED = (0.0, 0.05), (0.02, 0.04)
# Scores in coarser steps than twice this cannot be held against a user's threshold.
_ROUNDED_SCORE = 0.04
_MOST_LISTED = 4


def detection_losses(
    meanings: Mapping[str, Meaning], wanted: Sequence[Sample], got: Sequence[Sample], precision: str
) -> list[Loss]:
    """Empty: neither model is sure of any box, so the detections show nothing."""
    changes: list[str] = []
    kept: list[float] = []
    scores: list[tuple[Array, Array]] = []
    count = 0
    for sample, both in enumerate(zip(wanted, got, strict=True), 1):
        for ours, theirs in zip(*(candidates(meanings, outputs) for outputs in both), strict=True):
            scores.append((ours.scores, theirs.scores))
            found = list(_counterparts(ours, theirs))
            lost = [words for words, overlap in found if overlap is None]
            new = [words for words, overlap in _counterparts(theirs, ours) if overlap is None]
            kept += [overlap for _, overlap in found if overlap is not None]
            count += len(found) + len(new)
            changes += [f"sample {sample} loses {box}" for box in lost]
            changes += [f"sample {sample} gains {box}" for box in new]
    if not count:
        return []
    more = [f"and {len(changes) - _MOST_LISTED} more"] * (len(changes) > _MOST_LISTED)
    listed = "; ".join(changes[:_MOST_LISTED] + more) or None
    coarse = PRECISIONS[precision].is_coarse
    return [
        Loss(len(changes) / count, _CHANGED[coarse], "share of detections changed", listed),
        Loss(1 - float(np.mean(kept or [1])), _MOVED[coarse], "overlap lost by the boxes"),
        _rounding(*map(np.concatenate, zip(*scores, strict=True))),
    ]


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


def _counterparts(ours: Detections, theirs: Detections) -> Iterator[tuple[str, float | None]]:
    """Each of our sure detections in words, and its overlap with theirs. None: they lack it."""
    sure = suppressed(ours.at(np.flatnonzero(ours.scores >= _SURE)))
    for box, score, label in zip(sure.boxes, sure.scores, sure.classes, strict=True):
        shared = overlaps(box, theirs.boxes)
        alike = (theirs.classes == label) & (shared >= _SAME_BOX)
        same = alike & (theirs.scores >= score - _SAME_SCORE)
        corners = ", ".join(f"{corner:.3g}" for corner in box)
        other = f" against {theirs.scores[alike].max():.2f}" if alike.any() else ""
        words = f"class {label} at ({corners}), score {score:.2f}{other}"
        if not same.any():
            yield words, None
        else:  # the box that a program would report, unless ours is as good as tied with it
            # A box that leads ours in our own model too is one that a third box suppresses.
            rivals = (ours.classes == label) & (overlaps(box, ours.boxes) >= _SAME_BOX)
            lead = ours.scores[rivals].max(initial=score) - score
            best = same & (theirs.scores >= theirs.scores[same].max() - lead - _SAME_SCORE / 10)
            yield words, float(shared[best].max())
