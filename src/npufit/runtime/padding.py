"""A shorter input for an entry, where the build has shown that zeros after it change nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from npufit.tensors.spec import Arrays, Sample, as_array


@dataclass(frozen=True)
class Crop:
    """Along `axis`, an output has `times * length + plus` values."""

    axis: int
    times: int
    plus: int


@dataclass(frozen=True)
class Padding:
    # The inputs' axes that have the length.
    inputs: dict[str, tuple[int, ...]]
    outputs: dict[str, tuple[Crop, ...]]
    # The entries' lengths, rising.
    lengths: tuple[int, ...]
    # The least length that was shown to work.
    shortest: int
    # Masks that hide the padding only while each row shows a value: "any", or its "first".
    masks: dict[str, str] = field(default_factory=dict)

    def length_of(self, arrays: Arrays) -> int | None:
        """None: these need no padding, or no padding makes them fit."""
        shapes = {name: np.shape(arrays.get(name, 0)) for name in self.inputs}
        sizes = {shapes[n][a : a + 1] for n, axes in self.inputs.items() for a in axes}
        if len(sizes) != 1 or not (only := sizes.pop()) or only[0] in self.lengths:
            return None
        for name, needed in self.masks.items():
            shown = np.moveaxis(as_array(arrays[name]), self.inputs[name][-1], 0)
            if not shown[: 1 if needed == "first" else None].any(axis=0).all():
                return None
        return only[0] if self.shortest <= only[0] < self.lengths[-1] else None

    def padded(self, arrays: Arrays, length: int) -> Sample:
        missing = min(size for size in self.lengths if size >= length) - length
        made = {name: as_array(array) for name, array in arrays.items()}
        for name, axes in self.inputs.items():
            made[name] = np.pad(made[name], _ends(made[name].ndim, axes, missing))
        return made

    def cropped(self, outputs: Sample, length: int) -> Sample:
        made = dict(outputs)
        for name, crops in self.outputs.items():
            for crop in crops:
                kept = np.arange(crop.times * length + crop.plus)
                made[name] = made[name].take(kept, crop.axis)
        return made


def _ends(rank: int, axes: Sequence[int], count: int) -> list[tuple[int, int]]:
    return [(0, count * (axis in axes)) for axis in range(rank)]
