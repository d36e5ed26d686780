"""The name, type and shape of a model's input or output."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Dict, Mapping, Optional, Union

import numpy as np
import numpy.typing as npt

from npufit.compat import zip
from npufit.errors import NpufitError, require_known

Array = npt.NDArray[Any]
Sample = Dict[str, Array]
# As a user gives them.
Arrays = Mapping[str, npt.ArrayLike]
# A size is a number, the name of a symbolic size, or None.
Size = Union[int, str, None]


class MissingInput(NpufitError):
    """A build has other fixes for this than a run has."""


def as_array(values: Any) -> Array:
    """PyTorch's tensors too, which NumPy cannot take while they track gradients."""
    return np.asarray(values.detach() if hasattr(values, "detach") else values)


def show_shape(shape: Sequence[Size] | None) -> str:
    if shape is None:
        return "of unknown rank"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: Optional[tuple[Size, ...]]

    @cached_property
    def static_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.shape or () if isinstance(size, int))
        return sizes if sizes == self.shape else None

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            size == wanted or not isinstance(wanted, int)
            for size, wanted in zip(shape, self.shape, strict=True)
        )

    def accept(self, values: npt.ArrayLike) -> Array:
        """A user's array in this type, or an error that says how it does not fit."""
        array = as_array(values)
        if array.shape != self.shape and not self.takes(array.shape):
            raise NpufitError(
                f"input {self.name!r} takes shape {show_shape(self.shape)}, "
                f"not {show_shape(array.shape)}. {self._shape_fix(array.shape)}"
            )
        if array.dtype == self.dtype:
            return array
        if array.dtype.kind in "biuf":
            with np.errstate(invalid="ignore", over="ignore"):
                converted = array.astype(self.dtype)
            held = converted.dtype.kind == "f" and (np.isinf(converted) == np.isinf(array)).all()
            if held or np.array_equal(converted, array):
                return converted
        raise NpufitError(
            f"input {self.name!r} takes {self.dtype}, which cannot hold these {array.dtype} "
            f"values. Save them as {self.dtype}."
        )

    def is_nhwc_for(self, shape: Sequence[int]) -> bool:
        """Whether this input would take `shape` with its channels moved forward."""
        moved = (*shape[-1:], *shape[-3:-1])
        return len(shape) >= 3 and (self.takes((*shape[:-3], *moved)) or self.takes((1, *moved)))

    def _shape_fix(self, shape: tuple[int, ...]) -> str:
        if self.takes((1, *shape)):
            return "It lacks the batch axis: use x[None]."
        if self.is_nhwc_for(shape):
            return "That looks like NHWC for an NCHW input: use numpy.moveaxis(x, -1, -3)."
        return "Give samples of the model's shape."


class OptionalSpec(TensorSpec):
    """An input that a sample may leave out, or hold once for all that are stacked in it."""


def optional(specs: Sequence[TensorSpec], names: Collection[str]) -> list[TensorSpec]:
    return [OptionalSpec(s.name, s.dtype, s.shape) if s.name in names else s for s in specs]


def accept_sample(arrays: Arrays, inputs: Sequence[TensorSpec]) -> Sample:
    require_names(arrays, inputs)
    return {spec.name: spec.accept(arrays[spec.name]) for spec in inputs}


def require_names(arrays: Mapping[str, object], inputs: Sequence[TensorSpec]) -> None:
    names = [spec.name for spec in inputs]
    for name in arrays:
        require_known(name, names, "the model has no input")
    for name in names:
        if name not in arrays:
            raise MissingInput(f"input {name!r} is missing. Give each of: {', '.join(names)}")


def conform(array: Array, spec: TensorSpec) -> Array:
    """Engines widen types and add axes of size 1. This gives the declared form back."""
    if array.shape == spec.shape and array.dtype == spec.dtype:
        return array
    if spec.static_shape is not None and array.size == np.prod(spec.static_shape):
        array = array.reshape(spec.static_shape)
    if array.dtype.kind == "f" and np.dtype(spec.dtype).kind != "f":
        array = np.rint(array)
    return np.asarray(array, dtype=spec.dtype)
