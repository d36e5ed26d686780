"""Samples with their labels, and the metric over them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from npufit.errors import NpufitError
from npufit.reference.labels.matching import Matched
from npufit.reference.labels.metric import Metric, Row
from npufit.results import TaskMetric
from npufit.tensors.camera import Camera
from npufit.tensors.folders import is_picture
from npufit.tensors.pictures import read_picture
from npufit.tensors.resizing import Placement
from npufit.tensors.samples import read_samples
from npufit.tensors.spec import Sample, TensorSpec


@dataclass(frozen=True)
class Labels:
    _matched: Matched
    _metric: Metric
    _specs: Sequence[TensorSpec]
    _camera: Camera | None
    # What was matched and what was skipped. `measure` may add to them.
    notices: list[str]

    def __len__(self) -> int:
        return len(self._matched)

    def samples(self) -> Iterator[Sample]:
        """Those that have a label, read one file at a time."""
        stacks = groupby(self._matched, key=lambda match: id(match.source))
        for examples in (list(group) for _, group in stacks):
            samples: Iterator[tuple[int, Sample]] = iter(())
            last = None
            for example in examples:
                if last is None or example.place <= last:  # a source may be listed twice
                    samples = enumerate(read_samples(example.source, self._specs, self._camera))
                last = example.place
                yield next(sample for place, sample in samples if place == example.place)

    def measure(self, pairs: Iterable[tuple[Sample, Sample]]) -> list[TaskMetric]:
        """`pairs` has the original's outputs and the other model's, for each of `samples()`."""
        result = self._metric.score(self._rows(pairs))
        self.notices[:] = dict.fromkeys(self.notices)
        return [result]

    def _placement(self, file: Path | None) -> Placement | None:
        camera = self._camera
        if not camera or camera.resize.mode == "stretch" or not file or not is_picture(file):
            return None
        return camera.resize.placement(read_picture(file, camera.scale).size, camera.size)

    def _rows(self, pairs: Iterable[tuple[Sample, Sample]]) -> Iterator[Row]:
        for (example, truths), pair in zip(self._matched.items(), pairs, strict=True):
            before, after = map(self._metric.answers, pair)
            if len(truths) == 1 and len(before) == example.batch:
                truths = truths * example.batch
            if not len(truths) == len(before) == len(after):
                count = len(before) if len(before) != len(truths) else len(after)
                raise NpufitError(
                    f"--labels has {len(truths):,} for a sample on which {self._metric.output!r} "
                    f"gives {count:,} answers. Say what that output means with --task."
                )
            place = self._placement(example.file)
            yield from (
                Row(*fields, example.size, place)
                for fields in zip(truths, before, after, strict=True)
            )
