"""Integer tensors, and the way from them back to the original's floats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Optional

import numpy as np

from npufit.compat import zip
from npufit.tensors.spec import Array, Sample, Size, TensorSpec, conform

_CARRIED = {"int32": ("int64",), "float32": ("float16", "float64")}


@dataclass(frozen=True)
class Quantization:
    """real = (raw - zero_point) * scale. Both are numbers or nested lists, and broadcast."""

    scale: Any
    zero_point: Any
    dtype: str
    shape: Optional[Sequence[Size]]

    @classmethod
    def of(cls, scale: Array, zero_point: Array, spec: TensorSpec) -> Quantization:
        return cls(shrink(scale).tolist(), shrink(zero_point).tolist(), spec.dtype, spec.shape)

    def to_real(self, raw: Array) -> Array:
        steps = (raw - np.array(self.zero_point, np.int64)).astype(np.float32)
        return np.asarray(steps * np.array(self.scale, np.float32))

    def to_raw(self, real: Array) -> Array:
        steps = np.rint(real / np.array(self.scale, np.float32)) + np.array(self.zero_point)
        bounds = np.iinfo(self.dtype)
        return np.asarray(np.clip(steps, bounds.min, bounds.max), self.dtype)


@dataclass(frozen=True)
class View:
    """An output's values in order, as a strided view of the tensor `raw`, counted in values."""

    raw: str
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]

    def places(self) -> Array:
        axes = np.ix_(*(np.arange(n) * by for n, by in zip(self.shape, self.strides, strict=True)))
        return np.asarray(sum(axes, np.array(self.offset)))


def shrink(array: Array) -> Array:
    """The smallest array that broadcasts to this one."""
    for axis in range(array.ndim if array.size else 0):
        if (array == (first := array.take([0], axis))).all():
            array = first
    return array.reshape(()) if array.size == 1 else array


def as_declared(array: Array, spec: TensorSpec) -> Array:
    """A part may give an output as an image, or in 32 bits where the original has 64 or 16."""
    shape = spec.static_shape
    if spec.dtype in _CARRIED.get(array.dtype.name, ()):
        array = array.astype(spec.dtype)
    return array if shape in (None, array.shape) or array.ndim != 4 else conform(array, spec)


def restore(
    tensors: Sample,
    raw_outputs: Mapping[str, Quantization],
    tail: Mapping[str, View],
    outputs: Sequence[TensorSpec],
) -> Sample:
    """The original's outputs, from those of a model that was cut short and ends in integers."""
    reals = {**tensors, **{n: scale.to_real(tensors[n]) for n, scale in raw_outputs.items()}}
    restored = {}
    for spec in outputs:
        if view := tail.get(spec.name):
            values = reals[view.raw].take(view.places()).reshape(spec.static_shape or ())
            restored[spec.name] = np.asarray(values, spec.dtype)
        else:
            restored[spec.name] = as_declared(tensors[spec.name], spec)
    return restored
