"""`--labels`: the task's own metric, of the original and of another model."""

from collections.abc import Callable, Iterator
from pathlib import Path

from npufit import progress
from npufit.errors import NpufitError
from npufit.files import StrPath
from npufit.importing.source import Source
from npufit.reference.original import Original
from npufit.reference.reference import Reference
from npufit.reference.samples import as_seen, completed, sample_specs
from npufit.results import TaskMetric
from npufit.tensors.samples import Inputs
from npufit.tensors.spec import Sample


class GroundTruth:
    def __init__(self, path: Path, inputs: Inputs, source: Source, reference: Reference) -> None:
        from npufit.reference.labels.read import read_labels

        specs, self._source = sample_specs(source), source
        alphabet = source.tail.names
        self._labels = read_labels(
            path, inputs, specs, source.camera, reference.meanings, alphabet, reference.reader
        )

    @property
    def notices(self) -> list[str]:
        return list(self._labels.notices)

    def measure(self, run: Callable[[Sample], Sample]) -> tuple[TaskMetric, ...]:
        original = Original(self._source)

        def pairs() -> Iterator[tuple[Sample, Sample]]:
            for number, given in enumerate(completed(self._source, self._labels.samples()), 1):
                progress.step(f"running labelled sample {number:,}")
                sample = as_seen(given, self._source.camera)
                yield original.answer(sample).outputs, run(sample)

        return tuple(self._labels.measure(pairs()))


def labelled_inputs(inputs: Inputs | None, labels: StrPath | None) -> Inputs | None:
    """Class folders are the samples too."""
    if inputs is not None or labels is None:
        return inputs
    if not Path(labels).is_dir():
        raise NpufitError("--labels needs --inputs. Give the samples that the labels are for.")
    return labels
