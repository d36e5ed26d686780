"""A tensor that only picks values of another one, at evenly spaced places."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import Declined, need, need_shape
from npufit.tensors.spec import Array


@dataclass(frozen=True)
class Factor:
    """An index that runs to `size`, and moves by `step` along an `axis` of the source."""

    size: int
    axis: int
    step: int


@dataclass(frozen=True)
class Strided:
    source: ir.Value
    # For each axis of the source: the zeros before and after it, and the first index taken.
    pads: tuple[tuple[int, int], ...]
    starts: tuple[int, ...]
    # Each axis of the result counts through its factors, the last one fastest.
    axes: tuple[tuple[Factor, ...], ...]

    @classmethod
    def of(cls, source: ir.Value, pads: Iterable[tuple[int, int]] | None = None) -> "Strided":
        shape = need_shape(source)
        need(math.prod(shape), "the tensor is empty")
        around = tuple(pads or [(0, 0)] * len(shape))
        sizes = [size + sum(sides) for size, sides in zip(shape, around, strict=True)]
        axes = tuple(_real([Factor(size, axis, 1)]) for axis, size in enumerate(sizes))
        return cls(source, around, (0,) * len(shape), axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(factor.size for factor in factors) for factors in self.axes)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(
            n + sum(pad) for n, pad in zip(need_shape(self.source), self.pads, strict=True)
        )

    @property
    def factors(self) -> tuple[Factor, ...]:
        """In the order of the result's memory, with neighbours joined where they can be."""
        return _joined(factor for factors in self.axes for factor in factors)

    @property
    def has_windows(self) -> bool:
        """Whether it takes some values more than once, or skips some."""
        return math.prod(self.shape) != math.prod(self.padded_shape) or any(self.starts)

    def transposed(self, perm: Sequence[int]) -> "Strided":
        return replace(self, axes=tuple(self.axes[axis] for axis in perm))

    def reshaped(self, shape: Sequence[int]) -> "Strided":
        rest, axes = list(self.factors), []
        for size in shape:
            taken = []
            while size > 1:
                first = rest.pop(0)
                if size % first.size:
                    need(first.size % size == 0, "the Reshape cuts across windows")
                    inner = first.size // size
                    rest.insert(0, replace(first, size=inner))
                    first = replace(first, size=size, step=first.step * inner)
                taken.append(first)
                size //= first.size
            axes.append(tuple(taken))
        return replace(self, axes=tuple(axes))

    def gathered(self, axis: int, indices: Array) -> "Strided":
        need(len(own := _joined(self.axes[axis])) <= 1 and indices.size, "it gathers windows")
        old = own[0] if own else Factor(1, 0, 0)
        places = (indices % old.size)[..., None]
        first, factors = factorize(places.reshape(-1, 1) * old.step, [old.axis])
        starts = tuple(s + first[0] * (index == old.axis) for index, s in enumerate(self.starts))
        new = replace(self, axes=(factors,)).reshaped(indices.shape).axes
        return replace(self, starts=starts, axes=(*self.axes[:axis], *new, *self.axes[axis + 1 :]))


def factorize(places: Array, axes: Sequence[int]) -> tuple[list[int], tuple[Factor, ...]]:
    """Rows of indices along `axes`, as the first row and the factors that count out the rest."""
    factors: list[Factor] = []
    rows = places - places[0]
    while len(rows) > 1:
        need(np.count_nonzero(rows[1]) == 1 and rows[1].max() > 0, "the places are in no order")
        even = (rows == np.arange(len(rows))[:, None] * rows[1]).all(axis=1)
        run = len(rows) if even.all() else int(even.argmin())
        for size in (count for count in range(run, 1, -1) if len(rows) % count == 0):
            blocks = rows.reshape(-1, size, len(axes))
            if (blocks == blocks[:, :1] + blocks[:1]).all():
                break
        else:
            raise Declined("the places are not evenly spaced")
        factors.insert(0, Factor(size, axes[int(rows[1].argmax())], int(rows[1].max())))
        rows = blocks[:, 0]
    return places[0].tolist(), tuple(factors)


def offsets(factors: Iterable[Factor]) -> Array:
    """The places that these factors, all of one axis, count through."""
    places = np.zeros(1, np.int64)
    for factor in factors:
        places = (places[:, None] + np.arange(factor.size) * factor.step).ravel()
    return places


def _real(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    return tuple(factor for factor in factors if factor.size > 1)


def _joined(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    joined: list[Factor] = []
    for factor in _real(factors):
        span = factor.step * factor.size
        if joined and joined[-1].axis == factor.axis and joined[-1].step == span:
            factor = replace(factor, size=joined.pop().size * factor.size)
        joined.append(factor)
    return tuple(joined)
