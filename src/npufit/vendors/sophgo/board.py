"""A `.bmodel` or `.cvimodel` on a Sophgo board or card. Untested on hardware."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_void_p
from os import fsencode
from pathlib import Path

import numpy as np

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.runtime.board import BoardExecutor
from npufit.runtime.manifest import Manifest, Part
from npufit.runtime.program import Layout
from npufit.tensors.spec import Array
from npufit.vendors.sophgo import libraries
from npufit.vendors.sophgo.chips import chip_named

_DEVICES = Path("/dev")


def on_board(chip: str) -> bool:
    names = ["cvi-tpu0"] if chip_named(chip).small else ["bm-tpu0", "bm-sophon0", "bmdev-ctl"]
    return any((_DEVICES / name).exists() for name in names)


class _Executor(BoardExecutor):
    def __init__(self, file: Path, manifest: Manifest, part: Part) -> None:
        self._file, self._chip, self._lock = file, manifest.settings.chip, threading.Lock()
        self._inputs, self._outputs = (
            [layout for spec in specs if (layout := layouts.get(spec.name))]
            for specs, layouts in part.sides
        )
        with ExitStack() as self._owned:
            self._open()
            self._owned = self._owned.pop_all()

    def _open(self) -> None:
        raise NotImplementedError

    def _require(self, works: object, function: str) -> None:
        if not works:
            raise NpufitError(
                f"the board's runtime fails on {self._file.name} in {function}; see its own "
                f"message. Check that the chip is a {self._chip}, and that its libraries are new."
            )

    def _require_same(self, listed: Sequence[Layout], found: Sequence[tuple[object, int]]) -> None:
        """`found` has the type and the number of values of each of the file's tensors."""
        ordered = sorted(listed, key=lambda layout: layout.index)
        if [(layout.dtype, math.prod(layout.shape)) for layout in ordered] != found:
            raise NpufitError(
                f"{self._file.name} does not take and give this bundle's tensors. Copy or build "
                "the bundle again."
            )

    def close(self) -> None:
        with self._lock:
            self._owned.close()


class BmrtExecutor(_Executor):
    def _open(self) -> None:
        self._library = library = libraries.load("libbmrt.so")
        library.bmrt_create.restype = c_void_p
        library.bmrt_load_bmodel.restype = library.bmrt_launch_data.restype = c_bool
        library.bmrt_get_network_info.restype = POINTER(libraries.BmNet)
        device, names = c_void_p(), POINTER(c_char_p)()
        self._require(library.bm_dev_request(byref(device), 0) == 0, "bm_dev_request")
        self._owned.callback(library.bm_dev_free, device)
        self._runtime = c_void_p(library.bmrt_create(device))
        self._require(self._runtime, "bmrt_create")
        self._owned.callback(library.bmrt_destroy, self._runtime)
        loaded = library.bmrt_load_bmodel(self._runtime, fsencode(self._file))
        self._require(loaded, "bmrt_load_bmodel")
        library.bmrt_get_network_names(self._runtime, byref(names))
        self._net = net = library.bmrt_get_network_info(self._runtime, names[0]).contents
        ctypes.CDLL(None).free(names)
        types, stage = dict(enumerate(libraries.BM_TYPES)), net.stages[0]
        for listed, count, codes, shapes in (
            (self._inputs, net.input_count, net.input_types, stage.input_shapes),
            (self._outputs, net.output_count, net.output_types, stage.output_shapes),
        ):
            found = [(types.get(codes[n]), math.prod(shapes[n].as_tuple())) for n in range(count)]
            self._require_same(listed, [*found])

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        taken = [
            np.ascontiguousarray(a, tensor.dtype)
            for a, tensor in zip(inputs, self._inputs, strict=True)
        ]
        made = [np.empty(tensor.shape, tensor.dtype) for tensor in self._outputs]
        with self._lock:
            launched = self._library.bmrt_launch_data(
                self._runtime,
                self._net.name,
                _addresses(taken, self._inputs),
                self._net.stages[0].input_shapes,
                len(taken),
                _addresses(made, self._outputs),
                (libraries.BmShape * len(made))(),
                len(made),
                c_bool(True),  # the outputs' memory is ours
            )
        self._require(launched, "bmrt_launch_data")
        return made


def _addresses(arrays: Sequence[Array], layouts: Sequence[Layout]) -> object:
    """In the file's order."""
    addresses = (c_void_p * len(arrays))()
    for array, layout in zip(arrays, layouts, strict=True):
        addresses[layout.index] = array.ctypes.data
    return addresses


class CviExecutor(_Executor):
    def _open(self) -> None:
        self._library = library = libraries.load("libcviruntime.so")
        library.CVI_NN_TensorPtr.restype = c_void_p
        self._model, counts = c_void_p(), (c_int(), c_int())
        self._taken, self._given = (POINTER(libraries.CviTensor)() for _ in counts)
        failed = library.CVI_NN_RegisterModel(fsencode(self._file), byref(self._model))
        self._require(not failed, "CVI_NN_RegisterModel")
        self._owned.callback(library.CVI_NN_CleanupModel, self._model)
        sides = byref(self._taken), byref(counts[0]), byref(self._given), byref(counts[1])
        self._require(not library.CVI_NN_GetInputOutputTensors(self._model, *sides), "its tensors")
        types = dict(enumerate(libraries.CVI_TYPES))
        for listed, own, count in zip(
            (self._inputs, self._outputs), (self._taken, self._given), counts
        ):
            self._require_same(
                listed, [(types.get(tensor.type), tensor.count) for tensor in own[: count.value]]
            )

    def _view(self, tensors: object, layout: Layout) -> Array:
        address = self._library.CVI_NN_TensorPtr(byref(tensors[layout.index]))  # type: ignore[index]
        content = (ctypes.c_char * layout.size_bytes).from_address(address)
        return np.frombuffer(memoryview(content), layout.dtype).reshape(layout.shape)

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        with self._lock:
            for array, layout in zip(inputs, self._inputs, strict=True):
                self._view(self._taken, layout)[...] = array.reshape(layout.shape)
            sides = self._taken, len(self._inputs), self._given, len(self._outputs)
            self._require(not self._library.CVI_NN_Forward(self._model, *sides), "CVI_NN_Forward")
            return [self._view(self._given, tensor).copy() for tensor in self._outputs]
