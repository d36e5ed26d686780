"""An `.om` file on an Ascend device, through pyACL. Untested on hardware."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from npufit.errors import NpufitError
from npufit.runtime.board import BoardExecutor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.tensors.spec import Array, TensorSpec

_DRIVER = Path("/dev/davinci_manager")
# ASCEND_RT_VISIBLE_DEVICES decides which device this is.
_DEVICE = 0
_ALREADY_STARTED, _HUGE_PAGES_FIRST = 100002, 0
_TO_DEVICE, _TO_HOST, _WITHIN_DEVICE = 1, 2, 3
_RUNS_ON_THE_DEVICE = 0
# By aclDataType.
_DTYPES = (
    *("float32", "float16", "int8", "int32", "uint8", None, "int16", "uint16", "uint32"),
    *("int64", "uint64", "float64", "bool"),
)


def soc_version(settings: Settings) -> str:
    return str(settings.vendor_options.get("soc_version", settings.chip))


def on_board(settings: Settings) -> bool:
    """A server with one Ascend chip often builds for another, which it cannot run."""
    if not _DRIVER.exists():
        return False
    try:
        own = _acl().get_soc_name()
    except NpufitError:  # opening the part says what is missing
        return True
    return not own or _family(own) == _family(soc_version(settings))


def _family(name: str) -> str:
    """Ascend310B1 and Ascend310B4 are both a 310B.

    Ascend910B without a digit is of the first generation, as Ascend910A and Ascend910ProB are.
    Ascend910_9391 is of the third (torch_npu, csrc/core/npu/NpuVariables.cpp).
    """
    found = re.search(r"910(?:B(?=\d)|_\d\d)?|\d+[BP]?", name)
    return found[0] if found else name


def _acl() -> Any:
    try:
        return import_module("acl")
    except ImportError as error:
        raise NpufitError(
            f"this machine has an Ascend device, and Python cannot import pyACL ({error}). "
            "Install CANN, and source its set_env.sh. With --on, set NPUFIT_BOARD_SETUP on your "
            "PC to that command."
        ) from error


@dataclass(frozen=True)
class _Buffer:
    """In the device's memory. `atc` may have been told to change a tensor's type."""

    address: int
    size: int
    dtype: str
    shape: tuple[int, ...]


class AclExecutor(BoardExecutor):
    """It never finalizes ACL: a process can start that once, and other models may be using it."""

    def __init__(self, file: Path, manifest: Manifest, part: Part) -> None:
        acl = self._acl = _acl()
        self._file, self._lock = file, threading.Lock()
        self._built_for, self._chip = soc_version(manifest.settings), acl.get_soc_name()
        if self._chip and self._chip != self._built_for:
            self.notices += (f"this chip is {self._chip}, and {self._fix()}",)
        status = acl.init()
        self._check("init", 0 if status == _ALREADY_STARTED else status)
        with ExitStack() as self._owned:
            self._call("rt.set_device", _DEVICE)
            self._context = self._call("rt.create_context", _DEVICE)
            self._owned.callback(acl.rt.destroy_context, self._context)
            inside = self._call("rt.get_run_mode") == _RUNS_ON_THE_DEVICE
            self._inward, self._outward = [_WITHIN_DEVICE] * 2 if inside else [_TO_DEVICE, _TO_HOST]
            self._model = self._call("mdl.load_from_file", str(file))
            self._owned.callback(acl.mdl.unload, self._model)
            self._description = acl.mdl.create_desc()
            self._owned.callback(acl.mdl.destroy_desc, self._description)
            self._call("mdl.get_desc", self._description, self._model)
            self._inputs, self._taken = self._dataset("input", part.inputs)
            self._outputs, self._given = self._dataset("output", part.outputs)
            self._owned = self._owned.pop_all()
        self._open = True

    def _fix(self) -> str:
        return (
            f"the model is for {self._built_for}: build it with --vendor-option "
            f"soc_version={self._chip}"
        )

    def _call(self, function: str, *arguments: object) -> Any:
        """pyACL returns a status, or a value and a status."""
        module, name = function.split(".")
        result = getattr(getattr(self._acl, module), name)(*arguments)
        value, status = result if isinstance(result, tuple) else (None, result)
        self._check(function, status)
        return value

    def _check(self, function: str, status: int) -> None:
        if status:
            fix = "Check that this CANN is as new as the atc that built the model"
            if self._chip and self._chip != self._built_for:
                fix = f"This chip is {self._chip}, and {self._fix()}"
            raise NpufitError(
                f"the device's runtime fails on {self._file.name}: acl.{function} gave {status}. "
                f"{fix}."
            )

    def _dataset(self, side: str, specs: Sequence[TensorSpec]) -> tuple[Any, list[_Buffer]]:
        """The dataset in the file's order, and its buffers in the part's."""
        acl, description = self._acl, self._description
        count = getattr(acl.mdl, f"get_num_{side}s")(description)
        if count != len(specs):
            raise self._foreign(f"its {side}s number {count}, not {len(specs)}")
        names = [
            getattr(acl.mdl, f"get_{side}_name_by_index")(description, i) for i in range(count)
        ]
        dataset, buffers = acl.mdl.create_dataset(), {}
        self._owned.callback(acl.mdl.destroy_dataset, dataset)
        for index, spec in enumerate(_in_file_order(specs, names)):
            size = getattr(acl.mdl, f"get_{side}_size_by_index")(description, index)
            code = getattr(acl.mdl, f"get_{side}_data_type")(description, index)
            dtype, shape = _DTYPES[code] if 0 <= code < len(_DTYPES) else None, spec.static_shape
            if not dtype or shape is None or math.prod(shape) * np.dtype(dtype).itemsize > size:
                raise self._foreign(f"its {side} {spec.name!r} has {size} bytes of {dtype}")
            address = self._call("rt.malloc", size, _HUGE_PAGES_FIRST)
            self._owned.callback(acl.rt.free, address)
            described = acl.create_data_buffer(address, size)
            self._owned.callback(acl.destroy_data_buffer, described)
            self._call("mdl.add_dataset_buffer", dataset, described)
            buffers[spec.name] = _Buffer(address, size, dtype, shape)
        return dataset, [buffers[spec.name] for spec in specs]

    def _foreign(self, difference: str) -> NpufitError:
        return NpufitError(
            f"{self._file.name} does not take and give this bundle's tensors: {difference}. Build "
            "it again, without options of atc that change the inputs or outputs."
        )

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        outputs = [np.empty(output.shape, output.dtype) for output in self._given]
        with self._lock:
            self._call("rt.set_context", self._context)  # each thread has its own current one
            for array, buffer in zip(inputs, self._taken):
                array = np.ascontiguousarray(array, buffer.dtype)
                self._copy(buffer.address, buffer.size, array.ctypes.data, array, self._inward)
            self._call("mdl.execute", self._model, self._inputs, self._outputs)
            for array, buffer in zip(outputs, self._given):
                self._copy(array.ctypes.data, array.nbytes, buffer.address, array, self._outward)
        return outputs

    def _copy(self, to: int, room: int, source: int, array: Array, direction: int) -> None:
        if array.nbytes:
            self._call("rt.memcpy", to, room, source, array.nbytes, direction)

    def close(self) -> None:
        with self._lock:
            if self._open:
                self._open = False
                self._acl.rt.set_context(self._context)
                self._owned.close()


def _in_file_order(specs: Sequence[TensorSpec], names: Sequence[str]) -> Sequence[TensorSpec]:
    """`atc` keeps an input's name, and calls an output NODE:NUMBER:TENSOR. Else order decides."""
    by_name = {spec.name: spec for spec in specs}
    own = [name if name in by_name else re.sub(r"^.*?:\d+:", "", name) for name in names]
    return [by_name[name] for name in own] if {*own} == {*by_name} else specs
