"""Reading an output as its application would: classes, text, boxes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from npufit.compat import zip
from npufit.tensors.spec import Array, Sample
from npufit.verdict.meaning import Meaning

_LEAST_PROBABILITY = 1e-6
# The defaults of the common detectors' own programs.
LEAST_SCORE, _SAME_OBJECT, _MOST_DETECTIONS = 0.25, 0.5, 300
_BEYOND_DOUBT = 0.15


@dataclass(frozen=True)
class Detections:
    # x1, y1, x2, y2, in the model's own units.
    boxes: Array
    scores: Array
    classes: Array
    # For each box and point: x, y, and perhaps how sure it is.
    keypoints: Array | None = None
    # A box's mask is where the sum of `prototypes` [height, width, M] by its M factors is over 0.
    coefficients: Array | None = None
    prototypes: Array | None = None

    def at(self, indices: Array) -> Detections:
        more = (None if a is None else a[indices] for a in (self.keypoints, self.coefficients))
        own = self.boxes[indices], self.scores[indices], self.classes[indices]
        return Detections(*own, next(more), next(more), self.prototypes)


@dataclass(frozen=True)
class Reader:
    """How an application takes its detections from a model's outputs."""

    # For each picture of the batch, its boxes: at least those that score over `faint`.
    pictures: Callable[[Sample], list[Detections]]
    threshold: float = LEAST_SCORE
    overlap: float = _SAME_OBJECT
    # The height and width of the model's picture, where masks need them.
    size: Sequence[int] = ()
    # From the original's outputs and another model's: the places of rows that hold nothing at all.
    dead: Callable[[Sample, Sample], Sample] | None = None

    @classmethod
    def of(cls, meanings: Mapping[str, Meaning]) -> Reader:
        """It finds nothing in outputs that only a tail can read."""
        has_boxes = any(meaning.form.startswith("box") for meaning in meanings.values())
        return cls(partial(candidates, meanings) if has_boxes else lambda _: [])

    @property
    def faint(self) -> float:
        """A score under this is no result, and no rounding makes it one."""
        return self.threshold / 4

    @property
    def sure(self) -> float:
        """A detection with this score is no near miss of the threshold."""
        return self.threshold + min(_BEYOND_DOUBT, (1 - self.threshold) / 3)

    def is_sure_of_any(self, samples: Sequence[Sample]) -> bool:
        found = (picture for outputs in samples for picture in self.pictures(outputs))
        return any(picture.scores.max(initial=0) >= self.sure for picture in found)

    def results(self, outputs: Sample) -> list[Detections]:
        """For each picture of the batch: the best box of each object, the surest first."""
        return [suppressed(found, self.threshold, self.overlap) for found in self.pictures(outputs)]


def logits(meaning: Meaning, array: Array) -> Array:
    """Scores of rival classes along the last axis. A lone score is the pair of no and yes."""
    values = np.nan_to_num(array.astype(np.float32, copy=False))
    if meaning.form == "lone probabilities":
        values = _log(values) - _log(1 - values)
    if meaning.form in ("lone logits", "lone probabilities"):
        odds = np.log(meaning.threshold / (1 - meaning.threshold))
        return np.stack([np.full_like(values, odds), values], axis=-1)
    values = _log(values) if meaning.form == "probabilities" else values
    return np.moveaxis(values, meaning.axis or 0, -1)


def _log(probabilities: Array) -> Array:
    return np.asarray(np.log(np.maximum(probabilities, _LEAST_PROBABILITY)))


def chosen(meaning: Meaning, array: Array) -> Array:
    """The class at each position. Of several lone scores along the axis, the highest is taken."""
    if meaning.form == "choices":
        return array.astype(np.int64)
    if meaning.axis is not None and array.shape[meaning.axis] > 1:
        return np.asarray(array.argmax(meaning.axis))
    yes = logits(meaning, array).argmax(-1)
    return np.asarray(yes if meaning.axis is None else yes.squeeze(meaning.axis))


def tokens(meaning: Meaning, array: Array) -> list[list[int]]:
    return decoded(meaning, chosen(meaning, array))


def decoded(meaning: Meaning, classes: Array) -> list[list[int]]:
    """One list for each row of the batch."""
    steps = np.atleast_2d(classes.squeeze())
    rows: list[list[int]] = steps.reshape(-1, steps.shape[-1]).tolist() if steps.size else []
    if not meaning.ctc:
        return rows
    return [[token for token, _ in groupby(row) if token] for row in rows]


def candidates(meanings: Mapping[str, Meaning], outputs: Sample) -> list[Detections]:
    """For each picture of the batch: every box, with its best class."""
    parts = {name: m for name, m in meanings.items() if m.task == "detections"}
    name, first = next((name, part) for name, part in parts.items() if part.form.startswith("box"))
    rows = _rows(first, outputs[name])
    boxes, scores, classes = rows[..., :4], rows[..., 4:], None
    if first.form == "box, object and scores":
        scores = scores[..., :1] * scores[..., 1:]
    elif first.form == "box, score and class":
        scores, classes = scores[..., :1], scores[..., 1]
    for name, meaning in parts.items():
        if meaning.form == "choices":
            classes = outputs[name].reshape(rows.shape[:2])
        elif meaning is not first:
            scores = _probabilities(meaning, _rows(meaning, outputs[name]))
    if not first.corners:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = np.concatenate([centres - halves, centres + halves], axis=-1)
    classes = scores.argmax(-1) if classes is None else np.rint(classes).astype(np.int64)
    return [Detections(*fields) for fields in zip(boxes, scores.max(-1), classes, strict=True)]


def _rows(meaning: Meaning, array: Array) -> Array:
    """As pictures, boxes and fields."""
    array = np.nan_to_num(array.astype(np.float32, copy=False))
    array = array[..., None] if meaning.axis is None else np.moveaxis(array, meaning.axis, -1)
    pictures = array.shape[0] if array.ndim > 2 else 1
    return array.reshape(
        pictures, array.size // max(pictures * array.shape[-1], 1), array.shape[-1]
    )


def _probabilities(meaning: Meaning, scores: Array) -> Array:
    """Rival classes of a detector end with "no object"."""
    if meaning.form == "lone logits":
        return np.asarray((1 + np.tanh(scores / 2)) / 2)
    if meaning.form == "logits":
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        scores = scores / scores.sum(-1, keepdims=True)
    return scores if meaning.form == "lone probabilities" else scores[..., :-1]


def suppressed(
    found: Detections, threshold: float = LEAST_SCORE, overlap: float = _SAME_OBJECT
) -> Detections:
    order = np.argsort(-found.scores, kind="stable")
    order = order[found.scores[order] >= threshold]
    kept: list[int] = []
    while len(order) and len(kept) < _MOST_DETECTIONS:
        best, order = order[0], order[1:]
        kept.append(best)
        same = overlaps(found.boxes[best], found.boxes[order]) > overlap
        order = order[~(same & (found.classes[order] == found.classes[best]))]
    return found.at(np.array(kept, int))


def overlaps(box: Array, boxes: Array) -> Array:
    """Intersection over union."""
    sides = np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])
    shared = np.maximum(sides, 0).prod(-1)
    union = np.abs(box[2:] - box[:2]).prod() + np.abs(boxes[:, 2:] - boxes[:, :2]).prod(-1) - shared
    return np.where((boxes == box).all(-1), 1.0, shared / np.maximum(union, 1e-12))
