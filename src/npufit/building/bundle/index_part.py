"""The part that computes a model's indices ahead of it, so that each call can check them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npufit.backends.onnx_part import onnx_part
from npufit.building.bundle.pieces import Piece
from npufit.building.search.integers import spans_of
from npufit.graph.io import save_model
from npufit.runtime.manifest import Manifest
from npufit.runtime.program import Step


def with_index_parts(manifest: Manifest, pieces: Sequence[Piece], folder: Path) -> Manifest:
    """Only an entry whose domain does not keep each index within its table gets one."""
    parts, entries, camera = [*manifest.parts], [], manifest.settings.compiled_camera
    for number, (piece, entry) in enumerate(zip(pieces, manifest.entries, strict=True)):
        frames = [camera.input] if camera else []
        if check := piece.job.source.indices.check(spans_of(piece.domain), frames):
            file = save_model(check.model, folder / f"indices{number}.onnx")[-1]
            entry = replace(entry, steps=(Step(len(parts)), *entry.steps), indices=check.bounds)
            parts.append(replace(onnx_part(check.model), file=file.name))
        entries.append(entry)
    return replace(manifest, parts=tuple(parts), entries=tuple(entries))
