"""A part that only picks values of its input: one strided copy, at the speed of memory."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Part, Settings
from npufit.tensors.spec import Array

# Shorter runs than this cost more to start than to copy.
_LONG_RUN = 64


class CopyExecutor(Executor):
    """The file has the input's `pads`, the first value's `offset`, and `sizes` and `steps`."""

    engine = "numpy"
    fills_buffers = True

    def __init__(self, file: Path, part: Part, settings: Settings) -> None:
        plan = json.loads(file.read_bytes())
        self._pads, self._offset = plan["pads"], plan["offset"]
        self._sizes, self._steps = plan["sizes"], plan["steps"]
        self._output, shape = part.outputs[0], part.inputs[0].static_shape or ()
        length = math.prod(size + sum(pad) for size, pad in zip(shape, self._pads, strict=True))
        reach = self._offset + sum(
            (n - 1) * s for n, s in zip(self._sizes, self._steps, strict=True)
        )
        if min(self._offset, *self._steps) < 0 or reach >= length:
            raise NpufitError(f"{file} reaches outside its input. Build the bundle again.")
        self._threads = min(settings.threads or os.cpu_count() or 1, self._sizes[0])
        self._pool = ThreadPoolExecutor(self._threads)

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        source = np.pad(inputs[0], self._pads) if np.any(self._pads) else inputs[0]
        flat = np.ascontiguousarray(source).ravel()[self._offset :]
        view = as_strided(flat, self._sizes, [step * flat.itemsize for step in self._steps])
        result = into[0] if into else np.empty(self._output.static_shape or (), self._output.dtype)
        target = result.reshape(self._sizes)
        if self._threads == 1:
            _copy(target, view)
        else:
            shares = (np.array_split(array, self._threads) for array in (target, view))
            list(self._pool.map(_copy, *shares))
        return [result]

    def close(self) -> None:
        self._pool.shutdown()


def _copy(target: Array, view: Array) -> None:
    """In PyTorch's order, (..., kernel rows, kernel columns, rows, columns), the runs are short.

    Kernel rows that lie a whole stride apart read the same rows of the image, so those rows are
    gathered once, and then copied as whole blocks.
    """
    if view.ndim < 4 or view.shape[-1] >= _LONG_RUN or view.strides[-4] >= view.strides[-2]:
        np.copyto(target, view)
        return
    *_, kernel, width, rows, columns = view.shape
    period = view.strides[-2] // math.gcd(view.strides[-2], view.strides[-4])
    shift = period * view.strides[-4] // view.strides[-2]
    if 2 * period > kernel or shift >= rows:
        np.copyto(target, view)
        return
    for lead in np.ndindex(view.shape[:-4]):
        for phase in range(period):
            count, first = len(range(phase, kernel, period)), view[lead][phase]
            table = as_strided(
                first, (width, rows + (count - 1) * shift, columns), first.strides
            ).copy()
            steps = (shift * table.strides[1], *table.strides)
            target[lead][phase::period] = as_strided(table, (count, width, rows, columns), steps)
