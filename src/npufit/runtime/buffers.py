"""Memory for outputs that is used again once the caller has dropped it."""

from __future__ import annotations

import math
import sys
import threading

import numpy as np

from npufit.tensors.spec import Array

_MOST_KEPT = 4


class Buffers:
    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self._shape, self._dtype = shape, dtype
        self._kept: list[Array] = []
        self._lock = threading.Lock()
        self._unheld = _holders([np.empty(0)], 0)

    def take(self) -> Array:
        """A view, as every array made from it then holds on to its base."""
        with self._lock:
            for place in range(len(self._kept)):
                if _holders(self._kept, place) == self._unheld:
                    return self._kept[place].reshape(self._shape)
            self._kept = [
                *self._kept[1 - _MOST_KEPT :],
                np.empty(math.prod(self._shape), self._dtype),
            ]
            return self._kept[-1].reshape(self._shape)


def _holders(arrays: list[Array], place: int) -> int:
    return sys.getrefcount(arrays[place])
