"""After a difference on a board: its layers, and the first of them that is wrong."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from npufit import progress
from npufit.backends.dumps import read_dump
from npufit.backends.protocol import get_backend
from npufit.building.bundle.dumping import require_dump_folder, save_dump
from npufit.building.bundle.originals import original_of
from npufit.diagnose.counterparts import Counterpart
from npufit.diagnose.layerwise import compare_layers
from npufit.errors import NpufitError
from npufit.graph.io import load_model
from npufit.graph.queries import is_foreign, name_of, specs_of
from npufit.job.job import Job
from npufit.options import Options
from npufit.remote.boards.board import Board
from npufit.results import VerifyResult
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest
from npufit.tensors.dump import Dump, Recorded, loose
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Sample
from npufit.transforms.quantization.channel_groups import LEVELLED


def with_first_fault(
    result: VerifyResult,
    board: Board,
    folder: Path,
    manifest: Manifest,
    sample: Sample,
    core_mask: str | None,
) -> VerifyResult:
    """The verdict stands whatever happens here, so a failure is only a notice."""
    if manifest.cache:
        return _noted(result, "the layers of a bundle with --max-length cannot be dumped")
    place = folder.resolve().with_name(f"{folder.resolve().name}.dump")
    try:
        require_dump_folder(place, [folder])
        progress.step(f"fetching the layers from {board.address}")
        answer = board.ask("dump", sample=sample, core_mask=core_mask)
        records = [Recorded(**fields) for fields in answer["records"]]
        save_dump(
            place, Dump([*_as_reals(records, folder, manifest)], answer["precision"]), "board"
        )
        result = replace(result, dump=place)
        return _located(result, folder, manifest, place)
    except NpufitError as error:
        return _noted(result, f"the first wrong layer is not known: {error}")


def _noted(result: VerifyResult, *notices: str) -> VerifyResult:
    return replace(result, notices=(*result.notices, *notices))


def _as_reals(records: Sequence[Recorded], folder: Path, manifest: Manifest) -> Iterator[Recorded]:
    """With the build's own scales, a layer that is only too large or too small shows too."""
    scales: dict[str, Quantization] = {}
    if any(r.array.dtype.kind == "i" for r in records):
        for part in manifest.parts:
            with suppress(NpufitError):  # without the toolkit, `diff` fits a scale
                own = get_backend(part.engine).scales(folder, manifest, part)
                scales |= {loose(name): scale for name, scale in own.items()}
    for record in records:
        known = scales.get(loose(next(iter(record.tensors), record.label)))
        fits = known and known.dtype == record.array.dtype.name
        yield replace(record, array=known.to_real(record.array)) if known and fits else record


def _levelled_model(folder: Path, manifest: Manifest) -> Path | None:
    """What the compiler got, where int8 has scaled its tensors away from the original's."""
    file = folder / manifest.parts[0].beside(f"{SIMULATOR_FOLDER}/model.onnx")
    if manifest.parts[1:] or manifest.settings.camera or not file.is_file():
        return None
    graph = load_model(file).model.graph
    levelled = any(name_of(node.outputs[0]).startswith(LEVELLED) for node in graph)
    same_edges = specs_of(graph.inputs) == tuple(manifest.inputs)
    return file if levelled and same_edges and not any(map(is_foreign, graph)) else None


def _located(result: VerifyResult, folder: Path, manifest: Manifest, place: Path) -> VerifyResult:
    original = _levelled_model(folder, manifest) or original_of(folder)
    name = manifest.source["file"]
    constants = {constant.input: constant.array() for constant in manifest.constants}
    if original is None or any(constant is None for constant in constants.values()):
        return _noted(
            result,
            f"the board's layers are in {place}. To name the first wrong one, run `npufit diff "
            f"{name} {place}`, or keep that model beside the bundle",
        )
    dump, outputs = read_dump(place), [spec.name for spec in manifest.outputs]
    dumped = {record.label: record.array for record in dump.records}
    options = Options().updated(
        compiler=False,
        inputs={spec.name: dumped[spec.name] for spec in manifest.inputs if spec.name in dumped},
        constants={name: constant for name, constant in constants.items() if constant is not None},
        outputs=outputs,
    )
    job = Job(original, "cpu", options)
    job.run_original()
    layers = compare_layers(
        job.source, job.reference, Counterpart("dump", "none", dump), place.name, None
    )
    said = [f"the board's layers are in {place}; `npufit diff {original} {place}` lists them"]
    if not layers.first:
        said.append("in the first step, no layer that the board dumped is wrong by itself")
    return _noted(replace(result, first=layers.first), *said)
