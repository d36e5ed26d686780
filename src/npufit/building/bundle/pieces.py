"""The compiled pieces of an application, laid out as one bundle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from npufit.backends.onnx_part import onnx_part
from npufit.backends.protocol import Compilation, Request
from npufit.building.compiler.parts import compile_parts
from npufit.building.search.plan import Trial
from npufit.graph.lineage import origins
from npufit.job.job import Job
from npufit.results import Int8, Placed
from npufit.runtime.domain import Domain, intersection
from npufit.runtime.manifest import entry_folder
from npufit.timings import Estimate


@dataclass(frozen=True)
class Piece:
    job: Job
    best: Trial
    built: Compilation
    # Holds the parts. None: there are none.
    folder: Path | None
    int8: Int8 | None = None
    estimate: Estimate | None = None

    @property
    def domain(self) -> Domain:
        """A camera's frame has no such check: it is bytes, and all of them are valid."""
        camera = self.best.target.settings.compiled_camera
        bounded = self.best.domain.items()
        return {name: bounds for name, bounds in bounded if not camera or name != camera.input}


def domain_of(pieces: Sequence[Piece]) -> Domain:
    return intersection(*(piece.domain for piece in pieces))


def piece_of(job: Job, best: Trial, stage: Path) -> Piece:
    """Without a compiler, the fitted ONNX is the part."""
    model = best.fitted.model
    if best.judgement:
        return Piece(job, best, best.judgement.compilation, best.judgement.folder)
    if best.files and best.target.devices:
        (folder := stage / "parts").mkdir()
        request = Request(model, best.target.settings, job.reference.samples[:1], folder)
        built = replace(compile_parts(best.target, request, compiler=False), outputs=())
        return Piece(job, best, built, folder)
    if best.files:
        return Piece(job, best, Compilation([], onnx_part(model)), best.files[-1].parent)
    return Piece(job, best, Compilation([]), None)


def gathered(pieces: Sequence[Piece], folder: Path) -> Sequence[Piece]:
    """Each moves into a folder of its own there."""
    folder.mkdir()
    return [_moved(piece, folder, entry_folder(number)) for number, piece in enumerate(pieces)]


def _moved(piece: Piece, bundle: Path, name: str) -> Piece:
    if not piece.folder or not piece.built.part:
        return piece
    piece.folder.rename(bundle / name)
    last, best = piece.built.part, piece.best
    whole = Placed(
        last.file, last.engine, best.target.default_device, origins(*best.fitted.model.graph)
    )
    placed = [replace(part, file=f"{name}/{part.file}") for part in piece.built.placed or [whole]]
    *earlier, last = (
        replace(p, file=f"{name}/{p.file}", constants=p.constants and f"{name}/{p.constants}")
        for p in piece.built.parts
    )
    built = replace(piece.built, part=last, earlier=earlier, placed=placed)
    return replace(piece, built=built, folder=bundle)
