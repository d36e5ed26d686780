"""The user's samples, each with the file that it is known by."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from npufit.tensors.camera import Camera
from npufit.tensors.dataset import is_dataset, read_dataset
from npufit.tensors.folders import is_picture
from npufit.tensors.samples import Inputs, read_samples, sample_files
from npufit.tensors.spec import Sample, TensorSpec

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True, eq=False)
class Example:
    # What `read_samples` takes, and the place among the samples that it then gives.
    source: Inputs
    place: int
    # None: it is one of a stack.
    file: Path | None
    batch: int
    # Height and width, if the input is a picture.
    size: tuple[int, ...] | None


def list_examples(
    inputs: Inputs, specs: Sequence[TensorSpec], camera: Camera | None
) -> list[Example]:
    examples = []
    for source, files in _sources(inputs, specs):
        if camera and len(files) == 1 and is_picture(files[0]):
            examples.append(Example(source, 0, files[0], 1, camera.size))  # decoded when needed
            continue
        forms = [_form_of(sample, camera) for sample in read_samples(source, specs, camera)]
        examples += [
            Example(source, place, files[place] if len(files) == len(forms) else None, *form)
            for place, form in enumerate(forms)
        ]
    return examples


def is_stacked(examples: Sequence[Example]) -> bool:
    return len(examples) == 1 or any(e.file is None or e.batch > 1 for e in examples)


def _sources(inputs: Inputs, specs: Sequence[TensorSpec]) -> Iterator[tuple[Inputs, list[Path]]]:
    """What can be read by itself, with a file for each of its samples."""
    if isinstance(inputs, list | tuple):
        for item in inputs:
            yield from _sources(item, specs)
        return
    if not isinstance(inputs, str | os.PathLike):
        yield inputs, []
        return
    rows = [[file] for file in sample_files(inputs)]
    if is_dataset(Path(inputs)):
        rows = list(read_dataset(Path(inputs)))
    if any(len(row) > 1 for row in rows):
        yield inputs, [row[0] for row in rows]
    elif not rows or (len(specs) > 1 and {r[0].stem for r in rows} == {s.name for s in specs}):
        yield inputs, []  # a file for each input
    else:
        yield from ((row[0], row) for row in rows)


def _form_of(sample: Sample, camera: Camera | None) -> tuple[int, tuple[int, ...] | None]:
    shapes = [array.shape for array in sample.values()]
    batch = next((shape[0] for shape in shapes if len(shape) > 1), 1)
    if camera:
        return batch, camera.size
    picture = next((shape[-3:] for shape in shapes if len(shape) in (3, 4)), None)
    if picture is None:
        return batch, None
    last = picture[0] not in _CHANNELS and picture[2] in _CHANNELS
    return batch, picture[:2] if last else picture[1:]
