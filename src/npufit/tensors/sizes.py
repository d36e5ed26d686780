"""Several sets of shapes for one model's tensors."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.tensors.spec import Arrays, TensorSpec, show_shape

Specs = typing.Sequence[TensorSpec]


def merged(sets: Sequence[Specs]) -> tuple[TensorSpec, ...]:
    """The tensors, with each size open in which the sets differ."""

    def of(specs: Specs) -> TensorSpec:
        shapes = [spec.shape for spec in specs if spec.shape is not None]
        if len(shapes) < len(specs) or len({*map(len, shapes)}) > 1:
            return replace(specs[0], shape=None)
        sizes = (n[0] if len({*n}) == 1 else None for n in zip(*shapes, strict=True))
        return replace(specs[0], shape=tuple(sizes))

    return tuple(map(of, zip(*sets, strict=True)))


def labels(sets: Sequence[Specs]) -> list[str]:
    """For each set, the shapes that tell it from the others."""
    varied = {row[0].name for row in zip(*sets, strict=True) if len({s.shape for s in row}) > 1}
    return [
        " and ".join(f"{s.name} {show_shape(s.shape)}" for s in specs if s.name in varied)
        for specs in sets
    ]


def choose_entry(sets: Sequence[Specs], arrays: Arrays) -> int:
    """The first set that takes the arrays. Any other fault of theirs is for that set to name."""
    if len(sets) == 1:
        return 0
    shapes = {name: tuple(np.shape(array)) for name, array in arrays.items()}

    for index, specs in enumerate(sets):
        if all(spec.takes(shapes[spec.name]) for spec in specs if spec.name in shapes):
            return index
    given = [replace(spec, shape=shapes.get(spec.name, spec.shape)) for spec in sets[0]]
    *own, theirs = labels([*sets, given])
    raise NpufitError(
        f"there is no entry for {theirs}. The sizes that exist: {'; '.join(own)}. Bring the input "
        "to one of those, or build with one more --shape."
    )
