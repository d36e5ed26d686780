"""The output of each layer of a bundle, and the folder that `run --dump` keeps them in."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from npufit import progress
from npufit.backends.simulating import is_whole
from npufit.compat import is_within
from npufit.errors import NpufitError
from npufit.files import replace_folder, staging
from npufit.runtime.executor import part_inputs
from npufit.runtime.loaded import LoadedModel, vendor_of
from npufit.runtime.manifest import Manifest, Part, read_manifest
from npufit.tensors.dump import INDEX, Dump, Recorded, read_index, write_dump
from npufit.tensors.spec import Array, Sample


def record_bundle(folder: Path, model: LoadedModel, sample: Sample) -> Dump:
    """The inputs first and the outputs last, both as the caller sees them."""
    progress.step("dumping the layers")
    manifest, (entry, tensors) = read_manifest(folder), model._accept(sample)
    sample = {**{noise.input: tensors[noise.input] for noise in manifest.noise}, **sample}
    parts, outputs = entry.parts_with_tensors(tensors), entry.run(tensors)
    seen, layers = {*sample, *outputs}, []
    for part, known in parts:
        records = _inner_layers(folder, manifest, part.part, part_inputs(part.part, known))
        # What passes between parts can always be read, so at least the part at fault is found.
        named = {name for record in records for name in record.tensors}
        passed = [s.name for s in part.part.outputs if s.name in known and s.name not in named]
        for name in passed if len(parts) > 1 and not manifest.chain else ():
            raw = manifest.raw_outputs.get(name)
            records.append(Recorded.named(name, raw.to_real(known[name]) if raw else known[name]))
        layers += [record for record in records if not seen.intersection(record.tensors)]
    inputs = dict(sample)
    if (camera := manifest.settings.compiled_camera) and camera.frame.takes(
        tensors[camera.input].shape
    ):
        inputs[camera.input] = camera.from_frame(tensors[camera.input])
    edges = [[Recorded.named(*item) for item in side.items()] for side in (inputs, outputs)]
    precision = manifest.settings.precision if manifest.compiled else "fp32"
    return Dump([*edges[0], *layers, *edges[1]], precision)


def _inner_layers(
    folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
) -> list[Recorded]:
    vendor = vendor_of(part)
    if vendor and vendor.on_board(manifest.settings):
        return vendor.dump_on_board(folder, manifest, part, inputs)
    if not is_whole():  # reading inside a CPU part takes ONNX's own package
        return []
    from npufit.backends.protocol import get_backend

    return get_backend(part.engine).dump(folder, manifest, part, inputs)


def require_dump_folder(folder: Path, others: Iterable[Path]) -> None:
    """An earlier dump is replaced, and nothing else."""
    for other in (Path.cwd(), *others):
        inside_a_bundle = other.is_dir() and other != Path.cwd() and is_within(folder, other)
        if is_within(other, folder) or inside_a_bundle:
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
