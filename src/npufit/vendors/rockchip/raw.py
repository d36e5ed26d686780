"""The scales of an int8 build's outputs, which the toolkit leaves as int8 of itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from npufit.graph.declined import Declined
from npufit.runtime.manifest import Part
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Array

# Of one step. The simulator's floats are its integers times the scale, within rounding.
_OFF_THE_GRID = 0.01


def is_on_grid(reals: Array, scales: Quantization) -> bool:
    error = np.abs(scales.to_real(scales.to_raw(reals)) - reals).max(initial=0)
    return bool(error <= _OFF_THE_GRID * scales.scale)


def scales_in(part: Part) -> dict[str, Any]:
    """Those of its output layouts, in the form of the toolkit's table."""
    return {
        name: {"dtype": layout.dtype, "scale": [layout.scale], "zero_point": [layout.zero_point]}
        for name, layout in part.output_layouts.items()
        if layout and layout.scale
    }


def raw_part(
    part: Part, table: Mapping[str, Any], simulated: Sequence[Sequence[Array]]
) -> tuple[Part, dict[str, Quantization]]:
    found = {}
    for place, spec in enumerate(part.outputs):
        if np.dtype(spec.dtype).kind != "f":
            continue
        entry = table.get(f"{spec.name}_int8") or table.get(spec.name, {})
        if entry.get("dtype") != "int8" or len(entry["scale"]) != 1:
            raise Declined(f"the toolkit keeps {spec.name!r} in floats")
        scale = float(np.float32(entry["scale"][0]))
        found[spec.name] = Quantization(scale, entry["zero_point"][0], "int8", spec.shape)
        for reals in (arrays[place] for arrays in simulated):
            if not is_on_grid(reals, found[spec.name]):
                raise Declined(f"the simulator's values of {spec.name!r} are not int8 at its scale")
    outputs = (replace(spec, dtype="int8") if spec.name in found else spec for spec in part.outputs)
    return replace(part, outputs=tuple(outputs)), found
