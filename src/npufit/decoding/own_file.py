"""`--decode FILE.onnx`: the user's own tail."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from npufit.errors import NpufitError, choices
from npufit.graph.io import load_model
from npufit.graph.queries import name_of, spec_of
from npufit.graph.shapes import objection
from npufit.graph.simplifying.simplify import simplify
from npufit.runtime.decoder import role_of
from npufit.tensors.spec import TensorSpec, show_shape

# The sizes of each output. A letter is the same size wherever it stands.
_OF_A_DETECTOR: dict[str, Sequence[int | str]] = {
    "boxes": (1, "N", 4),
    "scores": (1, "N", "classes"),
    "classes": (1, "N"),
    "keypoints": (1, "N", "points", "2 or 3"),
    "coefficients": (1, "N", "M"),
    "prototypes": (1, "M", "height", "width"),
}
_CONTRACT = (
    "A detector's tail gives `boxes` [1, N, 4] and `scores` [1, N, classes]. Another gives only "
    "`scores`: [1, classes], [1, steps, tokens] for a text, or [1, classes, height, width] for a "
    "mask."
)


def load_tail(path: Path, outputs: Sequence[TensorSpec]) -> ir.Model:
    """With the shapes of the model's outputs, and with the outputs that npufit knows."""
    tail = load_model(path).model
    ir.external_data.load_to_model(tail)
    graph, specs = tail.graph, {spec.name: spec for spec in outputs}
    for value in graph.inputs:
        _pin(value, specs, path)
    known = [value for value in graph.outputs if role_of(name_of(value)) in _OF_A_DETECTOR]
    graph.outputs.clear()
    graph.outputs.extend(known)
    simplify(tail)
    for node in filter(objection, graph):
        raise NpufitError(
            f"--decode: node {node.name!r} of {path} does not fit the model's outputs: "
            f"{objection(node)}. Export the tail for their shapes."
        )
    by_role = {role_of(name_of(value)): value for value in graph.outputs}
    if "scores" not in by_role or (len(by_role) > 1 and "boxes" not in by_role):
        raise NpufitError(f"--decode: {path} lacks the output `scores` or `boxes`. {_CONTRACT}")
    if ("coefficients" in by_role) != ("prototypes" in by_role):
        raise NpufitError(f"--decode: for masks, {path} must give `coefficients` and `prototypes`.")
    sizes: dict[str, int] = {}
    for role, value in by_role.items():
        shape = spec_of(value).shape
        if shape is not None and not _is_as_agreed(shape, role, "boxes" in by_role, sizes):
            raise NpufitError(f"--decode: `{role}` of {path} is {show_shape(shape)}. {_CONTRACT}")
    return tail


def _pin(value: ir.Value, specs: dict[str, TensorSpec], path: Path) -> None:
    own = spec_of(value)
    if (spec := specs.get(own.name)) is None:
        raise NpufitError(
            f"--decode: {path} takes {own.name!r}, and the model has no such output. "
            f"{choices(own.name, specs)}"
        )
    if own.dtype != spec.dtype or (spec.static_shape and not own.takes(spec.static_shape)):
        raise NpufitError(
            f"--decode: {path} takes {own.name!r} as {own.dtype} {show_shape(own.shape)}, and the "
            f"model gives {spec.dtype} {show_shape(spec.shape)}. Export the tail for that."
        )
    if spec.static_shape:
        value.shape = ir.Shape(spec.static_shape)


def _is_as_agreed(
    shape: Sequence[int | str | None], role: str, detects: bool, sizes: dict[str, int]
) -> bool:
    if not detects:
        return 2 <= len(shape) <= 4 and shape[0] == 1
    agreed = _OF_A_DETECTOR[role]
    if role == "keypoints":  # they may also lie side by side, as x and y
        flat = len(shape) == 3 and isinstance(shape[2], int) and shape[2] % 2 == 0
        if not flat and shape[3:] not in ((2,), (3,)):
            return False
        agreed = agreed[: len(shape)]
    return len(shape) == len(agreed) and all(
        size == (sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted)
        for size, wanted in zip(shape, agreed, strict=True)
        if isinstance(size, int)
    )
