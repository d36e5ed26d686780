"""The sample that a bundle keeps, with the original's answer, for `verify`."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from npufit.runtime.manifest import read_manifest
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.compare import Answer, Decision
from npufit.tensors.spec import Array, Sample

INPUTS = "sample.npz"
ANSWER = "answer.npz"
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


def write_sample(folder: Path, stored: StoredSample) -> None:
    arrays = {f"kept/{name}": indices for name, indices in stored.kept.items()}
    for name, output in stored.answer.outputs.items():
        if decision := stored.answer.decisions.get(name):
            arrays[f"scores/{name}"] = decision.scores
            if decision.axis is not None:
                arrays[f"axis/{name}"] = np.array(decision.axis)
        arrays[f"output/{name}"] = output
    write_npz(folder / INPUTS, stored.inputs)
    write_npz(folder / ANSWER, arrays)


def read_sample(folder: Path) -> StoredSample:
    manifest = read_manifest(folder)
    inputs, answer = (read_npz(manifest.checked_file(folder, name)) for name in (INPUTS, ANSWER))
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
