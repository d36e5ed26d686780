"""A `.bin` file on a Horizon board, through libdnn. Untested on hardware.

The boards' Python packages differ from chip to chip, and j5 has none. All of them have libdnn.
"""

from __future__ import annotations

import ctypes
import math
import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, byref, c_char_p, c_int32, c_void_p
from os import fsencode
from pathlib import Path
from typing import Any

import numpy as np

from npufit.errors import NpufitError
from npufit.runtime.board import BoardExecutor, version_notices
from npufit.runtime.manifest import Manifest, Part
from npufit.tensors.spec import Array, TensorSpec, show_shape
from npufit.vendors.horizon import libdnn
from npufit.vendors.horizon.names import edge_names

CORES = {"bernoulli2": 2, "bayes": 2, "bayes-e": 1}
_DEVICE = Path("/dev/bpu")
_UNTIL_DONE = 0


def on_board() -> bool:
    # Not the library: the vendor's image for PCs has a libdnn that simulates.
    return _DEVICE.exists()


class DnnExecutor(BoardExecutor):
    def __init__(self, file: Path, manifest: Manifest, part: Part) -> None:
        self._library, self._file, self._lock = libdnn.load(), file, threading.Lock()
        self._library.hbDNNGetVersion.restype = c_char_p
        found = re.search(r"\d+\.\d+\.\d+", self._library.hbDNNGetVersion().decode("latin-1"))
        self._version, self._toolkit = found[0] if found else None, manifest.toolkit
        self._chip, self._frames = manifest.target, manifest.settings.frame_places(part)
        self.notices += version_notices(self._version, self._toolkit, "libdnn.so")
        names = edge_names(spec.name for spec in (*part.inputs, *part.outputs))
        with ExitStack() as self._owned:
            self._model, first = self._open(), libdnn.unwritten()
            self._call("hbDNNGetOutputTensorProperties", byref(first), self._model, 0)
            self._has_strides = libdnn.has_strides(first)
            self._inputs, self._taken = self._tensors("Input", names[: len(part.inputs)])
            self._outputs, self._given = self._tensors("Output", names[len(part.inputs) :])
            for place, (spec, tensor) in enumerate(zip(part.inputs, self._taken)):
                self._require_fit(spec, tensor.properties, frame=place in self._frames)
                # So libdnn pads the rows itself, by rules that differ with the type and the chip.
                tensor.properties.aligned_shape = tensor.properties.valid_shape
            for spec, tensor in zip(part.outputs, self._given):
                self._require_fit(spec, tensor.properties, frame=False)
            self._owned = self._owned.pop_all()

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._library, function)(*arguments)
        if status:
            raise NpufitError(
                f"the board's runtime fails on {self._file.name}: {function} gave {status}. Check "
                f"that the chip is {self._chip}, and that libdnn.so (now {self._version}) is "
                f"{self._toolkit} or newer. Or build with the toolchain for this board's runtime, "
                "and name its Python in NPUFIT_HORIZON_PYTHON."
            )

    def _open(self) -> c_void_p:
        packed, model, names, count = c_void_p(), c_void_p(), POINTER(c_char_p)(), c_int32()
        files = (c_char_p * 1)(fsencode(self._file))
        self._call("hbDNNInitializeFromFiles", byref(packed), files, 1)
        self._owned.callback(self._library.hbDNNRelease, packed)
        self._call("hbDNNGetModelNameList", byref(names), byref(count), packed)
        self._call("hbDNNGetModelHandle", byref(model), packed, names[0])
        return model

    def _tensors(self, side: str, wanted: Sequence[str]) -> tuple[Any, list[libdnn.Tensor]]:
        """With their memory: as one array in the file's order, and as a list in the part's."""
        count, name, names = c_int32(), c_char_p(), []
        self._call(f"hbDNNGet{side}Count", byref(count), self._model)
        if count.value != len(wanted):
            raise self._foreign(f"its {side.lower()}s number {count.value}, not {len(wanted)}")
        array, tensors = libdnn.tensor_array(count.value, strides=self._has_strides)
        for index, tensor in enumerate(tensors):
            self._call(f"hbDNNGet{side}Name", byref(name), self._model, index)
            names.append((name.value or b"").decode(errors="replace"))
            properties, memory = tensor.properties, tensor.memory[0]
            self._call(f"hbDNNGet{side}TensorProperties", byref(properties), self._model, index)
            if properties.aligned_bytes <= 0:  # an early libdnn's structure ends before this
                raise NpufitError(
                    f"the board's runtime ({self._version}) is too old to describe its tensors. "
                    f"Update libdnn.so to {self._toolkit} or newer."
                )
            self._call("hbSysAllocCachedMem", byref(memory), properties.aligned_bytes)
            self._owned.callback(self._library.hbSysFreeMem, byref(memory))
        # The compiler reorders the inputs, and renames an output whose Dequantize it removes.
        order = map(names.index, wanted) if {*names} == {*wanted} else range(len(names))
        return array, [tensors[index] for index in order]

    def _require_fit(self, spec: TensorSpec, properties: libdnn.Properties, *, frame: bool) -> None:
        shape, dtype = properties.valid_shape.as_tuple(), _dtype(properties)
        # NV12 is declared with three whole planes, and has half as many bytes.
        count = math.prod(shape) // (2 if properties.type == libdnn.NV12 else 1)
        pictured = properties.type in (libdnn.NV12, libdnn.RGB, libdnn.BGR)
        if (dtype, count, pictured) != (spec.dtype, math.prod(spec.static_shape or ()), frame):
            raise self._foreign(
                f"its {spec.name!r} is {dtype} {show_shape(shape)}, not {spec.dtype} "
                f"{show_shape(spec.shape)}"
            )

    def _foreign(self, difference: str) -> NpufitError:
        return NpufitError(
            f"{self._file.name} is not the model of this bundle: {difference}. Copy or build the "
            "bundle again."
        )

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        with self._lock:
            for array, tensor in zip(inputs, self._taken):
                array = np.ascontiguousarray(_as_declared(array, tensor.properties))
                ctypes.memmove(tensor.memory[0].address, array.ctypes.data, array.nbytes)
                self._call("hbSysFlushMem", byref(tensor.memory[0]), libdnn.CLEAN)
            task, control = c_void_p(), libdnn.Control()
            outputs = ctypes.cast(self._outputs, POINTER(libdnn.Tensor))
            self._call(
                "hbDNNInfer", byref(task), byref(outputs), self._inputs, self._model, byref(control)
            )
            try:
                self._call("hbDNNWaitTaskDone", task, _UNTIL_DONE)
            finally:
                self._library.hbDNNReleaseTask(task)
            return [self._read(tensor) for tensor in self._given]

    def _read(self, tensor: libdnn.Tensor) -> Array:
        properties, memory = tensor.properties, tensor.memory[0]
        self._call("hbSysFlushMem", byref(memory), libdnn.INVALIDATE)
        content = (ctypes.c_char * properties.aligned_bytes).from_address(memory.address)
        padded: Array = np.ndarray(properties.aligned_shape.as_tuple(), _dtype(properties), content)
        return padded[tuple(map(slice, properties.valid_shape.as_tuple()))].copy()

    def close(self) -> None:
        with self._lock:
            self._owned.close()


def _dtype(properties: libdnn.Properties) -> str | None:
    return libdnn.DTYPES[properties.type] if 0 <= properties.type < len(libdnn.DTYPES) else None


def _as_declared(array: Array, properties: libdnn.Properties) -> Array:
    """Some files take a frame in planes, and older x3 bundles take NHWC tensors as NCHW."""
    shape = properties.valid_shape.as_tuple()
    if array.ndim == 4 and array.shape != shape and array.transpose(0, 3, 1, 2).shape == shape:
        return array.transpose(0, 3, 1, 2)
    return array
