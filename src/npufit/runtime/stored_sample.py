"""The sample that a bundle keeps, with the original's answer, for `verify`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from npufit.compat import zip
from npufit.runtime.manifest import Manifest, entry_folder, read_manifest
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.compare import Answer, Decision
from npufit.tensors.spec import Array, Sample
from npufit.verdict.samples import is_informative

INPUTS = "sample.npz"
ANSWER = "answer.npz"
# What an int8 build gave for it. Its error sets limits for the exported `verify`.
BUILT = "built.npz"
_LATER, _COUNT = ".later.npz", "steps"
_MOST_VALUES = 1 << 20


@dataclass(frozen=True)
class StoredSample:
    inputs: Sample
    answer: Answer
    # For huge outputs: the indices along the longest axis that the answer keeps.
    kept: Sample

    def subset(self, outputs: Sample) -> Sample:
        return {n: _take(a, self.kept[n]) if n in self.kept else a for n, a in outputs.items()}


def stored_form(inputs: Sample, answer: Answer) -> StoredSample:
    kept = {
        name: _seeded_indices(output)
        for name, output in answer.outputs.items()
        if output.size > _MOST_VALUES and output.dtype.kind == "f"
    }
    whole = StoredSample(inputs, answer, kept)
    return replace(whole, answer=replace(answer, outputs=whole.subset(answer.outputs)))


def write_steps(folder: Path, steps: Sequence[StoredSample]) -> None:
    """One sample, or the steps of one stream."""
    write_each(folder / INPUTS, [step.inputs for step in steps])
    write_each(folder / ANSWER, [*map(_answer_arrays, steps)])


def read_sample(folder: Path) -> StoredSample:
    return read_steps(folder, read_manifest(folder))[0]


def read_steps(folder: Path, manifest: Manifest, within: str = "") -> list[StoredSample]:
    inputs, answers = (read_each(folder, manifest, within + name) for name in (INPUTS, ANSWER))
    return [_from_arrays(*pair) for pair in zip(inputs, answers, strict=True)]


def read_streams(folder: Path, manifest: Manifest) -> dict[str, list[StoredSample]]:
    """By the folder that holds each, as a prefix. The bundle's own is the first."""
    places = ["", *(f"{entry_folder(index)}/" for index in range(1, len(manifest.entries)))]
    held = [place for place in places if not place or place + INPUTS in manifest.files]
    return {place: read_steps(folder, manifest, place) for place in held}


def are_informative(streams: Iterable[Sequence[StoredSample]]) -> bool:
    return all(any(is_informative(step.inputs, step.answer) for step in steps) for steps in streams)


def write_each(path: Path, steps: Sequence[Sample]) -> None:
    """The first step has the plain names, and the later ones a second file."""
    write_npz(path, steps[0])
    later = {f"{n}/{name}": a for n, step in enumerate(steps) if n for name, a in step.items()}
    if steps[1:]:
        write_npz(path.with_suffix(_LATER), {_COUNT: np.array(len(steps)), **later})


def read_each(folder: Path, manifest: Manifest, name: str) -> list[Sample]:
    steps = [read_npz(manifest.checked_file(folder, name))]
    if (second := Path(name).with_suffix(_LATER).as_posix()) in manifest.files:
        later = read_npz(manifest.checked_file(folder, second))
        steps += [{} for _ in range(1, int(later.pop(_COUNT)))]
        for key, array in later.items():
            number, own = key.split("/", 1)
            steps[int(number)][own] = array
    return steps


def _answer_arrays(stored: StoredSample) -> Sample:
    arrays = {f"kept/{name}": indices for name, indices in stored.kept.items()}
    for name, output in stored.answer.outputs.items():
        if decision := stored.answer.decisions.get(name):
            arrays[f"scores/{name}"] = decision.scores
            if decision.axis is not None:
                arrays[f"axis/{name}"] = np.array(decision.axis)
        arrays[f"output/{name}"] = output
    return arrays


def _from_arrays(inputs: Sample, answer: Sample) -> StoredSample:
    kinds: dict[str, Sample] = {"output": {}, "scores": {}, "axis": {}, "kept": {}}
    for key, array in answer.items():
        kind, name = key.split("/", 1)
        kinds[kind][name] = array
    axes = {name: int(axis) for name, axis in kinds["axis"].items()}
    decisions = {name: Decision(scores, axes.get(name)) for name, scores in kinds["scores"].items()}
    return StoredSample(inputs, Answer(kinds["output"], decisions), kinds["kept"])


def _take(output: Array, indices: Array) -> Array:
    return output.take(indices, axis=int(np.argmax(output.shape)), mode="clip")


def _seeded_indices(output: Array) -> Array:
    axis = int(np.argmax(output.shape))
    length = output.shape[axis]
    count = max(1, length * _MOST_VALUES // output.size)
    # The largest value stays, since it sets the range that errors are measured against.
    peak = np.unravel_index(
        np.abs(np.nan_to_num(output, posinf=0, neginf=0)).argmax(), output.shape
    )
    return np.union1d(np.random.default_rng(0).choice(length, count, replace=False), [peak[axis]])
