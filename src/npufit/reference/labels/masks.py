"""Masks: pictures of class numbers, and the mean intersection over union."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from npufit.errors import NpufitError
from npufit.reference.labels.metric import Metric, Row, library
from npufit.results import TaskMetric
from npufit.tensors.pictures import open_picture
from npufit.tensors.spec import Array, Sample, show_shape
from npufit.verdict.meaning import Meaning
from npufit.verdict.reading import chosen

# Those that keep each value exactly.
MASKS = (".bmp", ".pgm", ".png", ".tif", ".tiff")
_WHITE = 255


class MeanOverlap(Metric):
    def __init__(
        self,
        output: str,
        meanings: Mapping[str, Meaning],
        notices: list[str],
        files: Iterable[Path],
    ) -> None:
        super().__init__(output, meanings, notices)
        self._metrics = library("sklearn.metrics")
        # A file that holds it, for each value.
        self._values = {int(value): file for file in files for value in np.unique(_read(file))}
        self._black_and_white = self._values.keys() <= {0, _WHITE}
        if _WHITE in self._values:
            del self._values[_WHITE]
            notices.append(
                "the masks are black and white, so white was taken as class 1"
                if self._black_and_white
                else f"pixels of the value {_WHITE} in the masks were left out"
            )

    def answers(self, outputs: Sample) -> list[Array]:
        array = outputs[self.output]
        count, highest = self.class_count(array), max(self._values, default=0)
        if count is not None and highest >= count:
            raise NpufitError(
                f"{self._values[highest]} has the value {highest}, and the classes of "
                f"{self.output!r} go from 0 to {count - 1}. Give masks whose values are the "
                f"model's classes, with {_WHITE} for pixels to leave out."
            )
        classes = chosen(self.meaning, array)
        if classes.ndim == 4 and classes.shape[-1] == 1:
            classes = classes[..., 0]
        if classes.ndim < 2 or not classes.size:
            raise NpufitError(
                f"{self.output!r} has the shape {show_shape(array.shape)}, which is not a map of "
                "classes. Say what that output means with --task."
            )
        return list(classes.reshape(-1, *classes.shape[-2:]))

    def score(self, rows: Iterable[Row]) -> TaskMetric:
        # Pixels by their true and their chosen class, so that no mask stays in memory.
        tallies: tuple[Counter[tuple[int, int]], ...] = Counter(), Counter()
        count = 0
        for row in rows:
            count += 1
            mask = _read(row.truth) // (_WHITE if self._black_and_white else 1)
            if row.place and row.size:  # a letterbox's border is left out
                part, target = row.place.source.of(_resized(mask, row.place.size)), row.place.target
                mask = np.full(row.size, _WHITE, np.int32)
                target.of(mask)[...] = _resized(part, (target.height, target.width))
            for tally, answer in zip(tallies, (row.before, row.after), strict=True):
                truth = _resized(mask, answer.shape)
                kept = truth != _WHITE
                pairs = truth[kept].astype(np.int64) << 32 | answer[kept] & 0xFFFFFFFF
                values, pixels = np.unique(pairs, return_counts=True)
                keys = (divmod(int(value), 1 << 32) for value in values)
                tally.update(dict(zip(keys, pixels.tolist(), strict=True)))
        first, second = map(self._mean_overlap, tallies)
        return TaskMetric(self.output, "mIoU", first, second, count)

    def _mean_overlap(self, tally: Counter[tuple[int, int]]) -> float:
        if not tally:
            raise NpufitError(f"the masks leave out each pixel as {_WHITE}. Give masks of classes.")
        truths, answers = zip(*tally, strict=True)
        options = {"labels": sorted({*truths}), "sample_weight": [*tally.values()]}
        return float(self._metrics.jaccard_score(truths, answers, average="macro", **options))


def _resized(mask: Array, size: tuple[int, ...]) -> Array:
    picture = Image.fromarray(np.ascontiguousarray(mask))
    return np.asarray(picture.resize((size[1], size[0]), Image.Resampling.NEAREST))


def _read(file: Path) -> Array:
    with open_picture(file) as opened:
        picture = ImageOps.exif_transpose(opened)
        # A palette's indices are the classes.
        picture = picture.convert("L") if picture.mode == "1" else picture
        values = np.atleast_3d(np.asarray(picture))
    if values.shape[2] >= 3 and (values[..., 1:3] != values[..., :1]).any():
        raise NpufitError(
            f"{file} is in colour, and nothing says which class a colour is. Save each mask as a "
            "grey or palette PNG whose values are the classes."
        )
    return values[..., 0].astype(np.int32)
