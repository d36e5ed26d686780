"""How much of the manifest's format this runtime executes. It refuses the rest."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from npufit.errors import NpufitError
from npufit.runtime.manifest import Manifest
from npufit.runtime.program import Layout
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import TensorSpec


def require_runnable(folder: Path, manifest: Manifest) -> None:
    if feature := next(_unsupported(manifest), None):
        raise NpufitError(
            f"{folder} {feature}, which this npufit cannot run. Upgrade npufit, or build the "
            "bundle again with this one."
        )


def _unsupported(manifest: Manifest) -> Iterator[str]:
    for entry in manifest.entries:
        for part in manifest.parts_of(entry):
            for specs, layouts in part.sides:
                for index, spec in enumerate(specs):
                    layout, raw = layouts.get(spec.name), entry.raw_outputs.get(spec.name)
                    if layout and (difference := _difference(layout, index, spec, raw)):
                        yield f"needs a conversion of {spec.name!r} for {part.file} ({difference})"


def _difference(
    layout: Layout, index: int, spec: TensorSpec, raw: Quantization | None
) -> str | None:
    """The first way in which the file's tensor is not the plain array that an executor passes."""
    shape = layout.shape
    plain = {
        "name": spec.name,
        "index": index,
        "dtype": spec.dtype,
        "order": None,
        "shape": spec.shape,
        "strides": tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))),
        "size_bytes": math.prod(shape) * np.dtype(spec.dtype).itemsize,
        "scale": raw and raw.scale,
        "zero_point": raw and raw.zero_point,
    }
    for key, wanted in plain.items():
        if (found := getattr(layout, key)) != wanted:
            return f"the file has {key} {found!r}"
    return None
