"""The output of each layer of a bundle, and the folder that `run --dump` keeps them in."""

from collections.abc import Iterable
from pathlib import Path

from npufit import progress
from npufit.errors import NpufitError
from npufit.files import replace_folder, staging
from npufit.runtime.executor import part_inputs
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.manifest import read_manifest
from npufit.tensors.dump import INDEX, Dump, Recorded, read_index, write_dump
from npufit.tensors.spec import Sample


def record_bundle(folder: Path, model: LoadedModel, sample: Sample) -> Dump:
    """The inputs first and the outputs last, both as the caller sees them."""
    from npufit.backends.protocol import get_backend

    progress.step("dumping the layers")
    manifest, (entry, tensors) = read_manifest(folder), model._accept(sample)
    sample = {each.input: tensors[each.input] for each in manifest.noise} | sample
    parts, outputs = entry.parts_with_tensors(tensors), entry.run(tensors)
    layers = [
        record
        for each, known in parts
        for record in get_backend(each.part.engine).dump(
            folder, manifest, each.part, part_inputs(each.part, known)
        )
        if not {*record.tensors} & {*sample, *outputs}
    ]
    inputs = dict(sample)
    if (camera := manifest.settings.compiled_camera) and camera.frame.takes(
        tensors[camera.input].shape
    ):
        inputs[camera.input] = camera.from_frame(tensors[camera.input])
    edges = [[Recorded.named(*each) for each in side.items()] for side in (inputs, outputs)]
    precision = manifest.settings.precision if manifest.compiled else "fp32"
    return Dump([*edges[0], *layers, *edges[1]], precision)


def require_dump_folder(folder: Path, others: Iterable[Path]) -> None:
    """An earlier dump is replaced, and nothing else."""
    place = folder.resolve()
    for other in (Path.cwd(), *others):
        inside_a_bundle = (
            other.is_dir() and other != Path.cwd() and place.is_relative_to(other.resolve())
        )
        if other.resolve().is_relative_to(place) or inside_a_bundle:
            raise NpufitError(f"--dump {folder} overlaps {other}. Give it a folder of its own.")
    if not folder.exists():
        return
    own = {folder / INDEX, *read_index(folder)[0]} if (folder / INDEX).is_file() else set()
    if not folder.is_dir() or set(folder.iterdir()) - own:
        raise NpufitError(f"{folder} is not a dump, so it is not replaced. Choose another --dump.")


def save_dump(folder: Path, dump: Dump, engine: str) -> None:
    with staging(folder.resolve()) as stage:
        (stage / "dump").mkdir()
        write_dump(stage / "dump", dump.records, engine, str(dump.precision))
        replace_folder(stage / "dump", folder.resolve())
