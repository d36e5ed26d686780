"""Several sets of shapes for one model's tensors."""

from __future__ import annotations

import typing
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.tensors.spec import TensorSpec, show_shape

Specs = typing.Sequence[TensorSpec]


def merged(sets: Sequence[Specs]) -> tuple[TensorSpec, ...]:
    """The tensors, with each size open in which the sets differ."""

    def of(specs: Specs) -> TensorSpec:
        shapes = [each.shape for each in specs if each.shape is not None]
        if len(shapes) < len(specs) or len({*map(len, shapes)}) > 1:
            return replace(specs[0], shape=None)
        sizes = (n[0] if len({*n}) == 1 else None for n in zip(*shapes, strict=True))
        return replace(specs[0], shape=tuple(sizes))

    return tuple(map(of, zip(*sets, strict=True)))


def labels(sets: Sequence[Specs]) -> list[str]:
    """For each set, the shapes that tell it from the others."""
    varied = {own[0].name for own in zip(*sets, strict=True) if len({e.shape for e in own}) > 1}
    return [
        " and ".join(f"{e.name} {show_shape(e.shape)}" for e in specs if e.name in varied)
        for specs in sets
    ]


def choose_entry(sets: Sequence[Specs], arrays: Mapping[str, npt.ArrayLike]) -> int:
    """The first set that takes the arrays. Any other fault of theirs is for that set to name."""
    if len(sets) == 1:
        return 0
    shapes = {name: tuple(np.shape(each)) for name, each in arrays.items()}

    def takes(specs: Specs) -> bool:
        return all(each.takes(shapes[each.name]) for each in specs if each.name in shapes)

    for index, specs in enumerate(sets):
        if takes(specs):
            return index
    given = [replace(each, shape=shapes.get(each.name, each.shape)) for each in sets[0]]
    *own, theirs = labels([*sets, given])
    raise NpufitError(
        f"there is no entry for {theirs}. The sizes that exist: {'; '.join(own)}. Bring the input "
        "to one of those, or build with one more --shape."
    )
