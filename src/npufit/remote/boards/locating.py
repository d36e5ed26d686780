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
from npufit.job.job import Job
from npufit.options import Options
from npufit.remote.boards.board import Board
from npufit.results import VerifyResult
from npufit.runtime.manifest import Manifest
from npufit.tensors.dump import Dump, Recorded, loose
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Sample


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


def _located(result: VerifyResult, folder: Path, manifest: Manifest, place: Path) -> VerifyResult:
    original, name = original_of(folder), manifest.source["file"]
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
