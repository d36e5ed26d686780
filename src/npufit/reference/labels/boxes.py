"""Detections: COCO's mean average precision."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from npufit.errors import NpufitError
from npufit.reference.labels.box_files import Box
from npufit.reference.labels.metric import Metric, Row, library
from npufit.results import TaskMetric
from npufit.tensors.resizing import Placement
from npufit.tensors.spec import Sample
from npufit.verdict.meaning import Meaning
from npufit.verdict.reading import Detections, Reader

# Boxes that reach no further than this are in shares of the picture, and not in pixels.
_MOST_SHARE = 2.0
_MOST_DETECTIONS = 100
Entries = list[dict[str, Any]]


class MeanAveragePrecision(Metric):
    """`categories` are the ids of a COCO file. Without any, the labels hold the model's classes."""

    def __init__(
        self,
        output: str,
        meanings: Mapping[str, Meaning],
        notices: list[str],
        truths: Iterable[Sequence[Box]],
        categories: Sequence[int],
        reader: Reader | None,
    ) -> None:
        super().__init__(output, meanings, notices)
        self._coco, self._evaluation = library("pycocotools.coco"), library("pycocotools.cocoeval")
        self._reader, self._categories = reader or Reader.of(meanings), categories
        self._in_pixels = reader is not None
        if all(box.crowd for boxes in truths for box in boxes):
            raise NpufitError(
                "--labels has no box for any of the samples, so there is nothing to find. Give "
                "samples that show objects."
            )

    def answers(self, outputs: Sample) -> list[Detections]:
        return self._reader.results(outputs)

    def score(self, rows: Iterable[Row]) -> TaskMetric:
        truths, before, after, sizes, places = zip(*rows, strict=True)
        reach = np.concatenate([boxes.boxes.max(axis=1) for boxes in (*before, *after)])
        shares = not self._in_pixels and (not len(reach) or np.median(reach) <= _MOST_SHARE)
        if not shares and None in sizes:
            raise NpufitError(
                f"the boxes of {self.output!r} are in pixels, and the model has no picture as an "
                "input to take their size from. Leave out --labels."
            )
        found = [_found(boxes, sizes, places, shares=shares) for boxes in (before, after)]
        wanted = {way: _wanted(truths, numbers) for way, numbers in self._numberings().items()}
        scores = {way: self._precision(e, found[0], len(truths)) for way, e in wanted.items()}
        way = max(scores, key=scores.__getitem__)
        if len(scores) > 1:
            self.notices.append(f"the model's classes were taken to be {way}, which fits it best")
        second = self._precision(wanted[way], found[1], len(truths))
        return TaskMetric(self.output, "mAP", scores[way], second, len(truths))

    def _numberings(self) -> dict[str, dict[int, int]]:
        """COCO's ids have gaps. YOLO closes them, DETR keeps them, and TensorFlow subtracts 1."""
        ids = self._categories
        ways = {
            "the categories in order, from 0": {number: place for place, number in enumerate(ids)},
            "the categories' ids": {number: number for number in ids},
            "the categories' ids less 1": {number: number - 1 for number in ids if ids[0] > 0},
        }
        distinct: dict[str, dict[int, int]] = {}
        for way, numbers in ways.items():
            if not distinct or (numbers and numbers not in distinct.values()):
                distinct[way] = numbers
        return distinct

    def _precision(self, wanted: Entries, found: Entries, pictures: int) -> float:
        categories = [{"id": number} for number in {entry["category_id"] for entry in wanted}]
        sets = []
        with redirect_stdout(io.StringIO()):  # pycocotools prints each step
            for entries in (wanted, found):
                sets.append(coco := self._coco.COCO())
                coco.dataset = {
                    "images": [{"id": number} for number in range(pictures)],
                    "categories": categories,
                    # It takes an id of 0 for "no match".
                    "annotations": [{"id": n, **entry} for n, entry in enumerate(entries, start=1)],
                }
                coco.createIndex()
            evaluation = self._evaluation.COCOeval(*sets, "bbox")
            evaluation.params.areaRng = evaluation.params.areaRng[:1]
            evaluation.params.maxDets = [_MOST_DETECTIONS]
            evaluation.evaluate()
            evaluation.accumulate()
        precisions = evaluation.eval["precision"]
        return round(float(precisions[precisions >= 0].mean()), 12)


def _wanted(truths: Sequence[Sequence[Box]], numbers: Mapping[int, int]) -> Entries:
    return [
        _entry(picture, numbers.get(box.category, box.category), box[1:5], iscrowd=int(box.crowd))
        for picture, boxes in enumerate(truths)
        for box in boxes
    ]


def _found(
    answers: Sequence[Detections],
    sizes: Sequence[tuple[int, ...] | None],
    places: Sequence[Placement | None],
    *,
    shares: bool,
) -> Entries:
    entries = []
    for picture, (answer, size, place) in enumerate(zip(answers, sizes, places, strict=True)):
        sides = np.tile((size or (1, 1))[::-1], 2)
        corners = answer.boxes * (sides if shares else 1)
        if place:
            corners, sides = place.to_picture(corners), np.tile(place.size[::-1], 2)
        corners = np.clip(corners / sides, 0, 1)
        boxes = np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)
        entries += [
            _entry(picture, int(category), box.tolist(), iscrowd=0, score=float(score))
            for box, score, category in zip(boxes, answer.scores, answer.classes, strict=True)
        ]
    return entries


def _entry(picture: int, category: int, box: Sequence[float], **more: float) -> dict[str, Any]:
    area = max(box[2] * box[3], 0)
    return {"image_id": picture, "category_id": category, "bbox": [*box], "area": area, **more}
