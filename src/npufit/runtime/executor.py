"""What runs one part, and the conversions around it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from npufit.results import Engine
from npufit.runtime.manifest import Part
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Array, Sample, TensorSpec


class Executor(Protocol):
    engine: Engine
    notices: tuple[str, ...]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The part's outputs for its inputs, both in the manifest's order."""

    def close(self) -> None: ...


def conform(array: Array, spec: TensorSpec) -> Array:
    """Engines widen types and add axes of size 1. This gives the declared form back."""
    if spec.static_shape is not None and array.size == np.prod(spec.static_shape):
        array = array.reshape(spec.static_shape)
    if array.dtype.kind == "f" and np.dtype(spec.dtype).kind != "f":
        array = np.rint(array)
    return np.asarray(array, dtype=spec.dtype)


def part_inputs(part: Part, tensors: Sample) -> list[Array]:
    return [conform(tensors[spec.name], spec) for spec in part.inputs]


def as_raw(
    part: Part, outputs: Sequence[Array], raw_outputs: Mapping[str, Quantization]
) -> list[Array]:
    """Some engines scale an integer output before they hand it over. This undoes that exactly."""
    return [
        raw_outputs[spec.name].to_raw(array.reshape(spec.static_shape or ()))
        if spec.name in raw_outputs and array.dtype.kind == "f"
        else array
        for spec, array in zip(part.outputs, outputs, strict=True)
    ]


def with_part_outputs(
    part: Part, tensors: Sample, outputs: Sequence[Array], constants: Sample
) -> Sample:
    tensors = tensors | {name: array.copy() for name, array in constants.items()}
    for spec, array in zip(part.outputs, outputs, strict=True):
        tensors[spec.name] = conform(array, spec)
    return tensors | {name: tensors[source].copy() for name, source in part.copies.items()}
