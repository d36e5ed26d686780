"""The user's model, with its shapes pinned and its outputs chosen."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.errors import NpufitError
from npufit.files import StrPath, whole_file
from npufit.model.cut import end_at
from npufit.model.graph import specs_of
from npufit.model.io import load_model
from npufit.model.shapes import Shapes, pin_batch, pin_shapes, require_static
from npufit.model.simplify import simplify
from npufit.profiles.schema import Profile
from npufit.results import CheckResult, DiffResult
from npufit.tensors.camera import Camera, PictureOptions

NO_PICTURES = PictureOptions()


@dataclass(frozen=True)
class Source:
    # The model's own file first, then its external data.
    files: tuple[Path, ...]
    # Every node as the file has it.
    as_given: ir.Model
    simplified: ir.Model
    # Inputs whose symbolic batch became 1 without the user's asking.
    unpinned_batch: tuple[str, ...]
    pictures: PictureOptions
    camera: Camera | None

    @property
    def notices(self) -> list[str]:
        notices = [
            f"the symbolic batch of {name!r} is 1 here; --shape sets another"
            for name in self.unpinned_batch
        ]
        if self.pictures.for_unit_pixels:
            notices.append("--mean and --std are under 1, so they count for pixels from 0 to 1")
        return notices

    def write_page(
        self, path: Path, result: CheckResult | DiffResult, errors: Sequence[tuple[str, float]] = ()
    ) -> None:
        from npufit.report.page import write_page  # a plain check does without its imports

        graphs = self.as_given.graph, self.simplified.graph
        with whole_file(path) as file:
            write_page(file, result, *graphs, self.files[0].name, errors)


def open_source(
    model: StrPath,
    profile: Profile,
    shapes: Shapes | None,
    outputs: Sequence[str] | None,
    pictures: PictureOptions = NO_PICTURES,
) -> Source:
    if not isinstance(model, str | os.PathLike):
        raise NpufitError(f"the model is a {type(model).__name__}. Save it, and give its path.")
    progress.step(f"reading {Path(model).name}")
    file = load_model(Path(model))
    graph = file.model.graph
    if outputs:
        end_at(file.model, [outputs] if isinstance(outputs, str) else outputs)
    pin_shapes(graph, shapes or {})
    batch = []
    if profile.static_shapes:
        batch = pin_batch(graph)
        require_static(graph, profile.name)
    simplified = file.model.clone()
    simplify(simplified)
    for declared, inferred in zip(graph.outputs, simplified.graph.outputs, strict=True):
        declared.type, declared.shape = inferred.type, inferred.shape
    for value in (*graph.inputs, *graph.outputs):
        _require_numbers(value)
    camera = pictures.camera_for(specs_of(graph.inputs))
    return Source(file.files, file.model, simplified, tuple(batch), pictures, camera)


def _require_numbers(value: ir.Value) -> None:
    dtype = value.dtype if isinstance(value.type, ir.TensorType) else None
    if dtype is None or dtype.numpy().isbuiltin != 1 or dtype.numpy().kind not in "biuf":
        raise NpufitError(
            f"{value.name!r} has type {value.type or 'unknown'}, and inputs and outputs must be "
            "tensors of a number type that NumPy has. End the model elsewhere with --outputs, or "
            "export it with such tensors."
        )
