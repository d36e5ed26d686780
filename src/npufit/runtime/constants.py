"""Inputs that `--constant` removed. A sample may still hold them, with the same values."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from npufit.errors import NpufitError
from npufit.tensors.spec import Array, OptionalSpec, as_array

_Values = TypeVar("_Values", bound=npt.ArrayLike)


@dataclass(frozen=True)
class Constant:
    input: str
    dtype: str
    shape: tuple[int, ...]
    # To show. A long array is cut short.
    value: str
    sha256: str

    @classmethod
    def of(cls, name: str, array: Array) -> Constant:
        return cls(name, array.dtype.name, array.shape, _shown(array), _digest(array))

    def array(self) -> Array | None:
        """None: the text does not hold all of it."""
        with suppress(ValueError, TypeError):
            array = np.array(ast.literal_eval(self.value), self.dtype).reshape(self.shape)
            return array if _digest(array) == self.sha256 else None
        return None

    @property
    def spec(self) -> OptionalSpec:
        return OptionalSpec(self.input, self.dtype, self.shape)


def without_constants(
    arrays: Mapping[str, _Values], constants: Sequence[Constant]
) -> dict[str, _Values]:
    rest = dict(arrays)
    for constant in constants:
        if constant.input not in rest:
            continue
        held = as_array(rest.pop(constant.input))
        if held.size == 1 == np.prod(constant.shape):
            held = held.reshape(constant.shape)
        if _digest(constant.spec.accept(held)) != constant.sha256:
            raise NpufitError(
                f"input {constant.input!r} is {_shown(held)} here, and --constant pins it to "
                f"{constant.value}. Leave that input out, or build with this value."
            )
    return rest


def _shown(array: Array) -> str:
    if array.size == 1:
        return str(array.ravel()[0])
    return np.array2string(array.ravel(), separator=", ", threshold=8, max_line_width=1000)


def _digest(array: Array) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()
