"""A shared library from TVM. It is native code."""

from __future__ import annotations

import ctypes
import os
import tempfile
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from npufit.errors import NpufitError, summary
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Part, Settings
from npufit.tensors.spec import Array, TensorSpec

os.environ.setdefault("TVM_BIND_THREADS", "0")  # it would pin the caller's thread to a core
os.environ.setdefault("TVM_NUM_THREADS", str(os.cpu_count()))  # and use half the cores at most
_ALIGNMENT = 64
# TVM's numbers for the first CPU with a pooled allocator, and for any of its cores.
_CPU_WITH_A_POOL, _ANY_CORES = (1, 0, 2), 1


class TvmExecutor(Executor):
    engine = "tvm"

    def __init__(self, file: Path, part: Part, settings: Settings) -> None:
        try:
            self.machine = _load(file)["vm_load_executable"]()
            self.machine["vm_initialization"](*_CPU_WITH_A_POOL)
        except (RuntimeError, OSError, ValueError) as error:
            raise NpufitError(
                f"TVM cannot load {file}: {summary(error)}. Build it again with this version."
            ) from error
        self._main, self._lock = self.machine["main"], threading.Lock()
        self._threads, self._this_thread = settings.threads or os.cpu_count(), threading.local()
        self._aligned = [_aligned(spec) for spec in part.inputs]

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        """Its outputs lie in TVM's own pool, to which they return when they are dropped."""
        if not vars(self._this_thread):  # each thread has its own workers
            self._this_thread.ready = True
            tvm_ffi.get_global_func("runtime.config_threadpool")(_ANY_CORES, self._threads)
        with self._lock:
            lent = list(map(_in_place, inputs, self._aligned))
            try:
                made = self._main(*map(tvm_ffi.from_dlpack, lent))
            except (RuntimeError, ValueError) as error:
                raise NpufitError(
                    f"TVM cannot run the model on these inputs: {summary(error)}"
                ) from error
            arrays: list[Array] = []
            for tensor in [made] if isinstance(made, tvm_ffi.Tensor) else made:
                array = np.from_dlpack(tensor)
                # An output that only reshapes an input or another output shares its memory.
                shared = any(np.may_share_memory(array, other) for other in (*lent, *arrays))
                arrays.append(array.copy() if shared or not array.flags.writeable else array)
        return arrays

    def close(self) -> None:
        self.machine = self._main = None


def _load(file: Path) -> Any:
    # Importing the package `tvm` would load its compiler too, which takes seconds.
    package = find_spec("tvm")
    if package is None:
        raise NpufitError(f"{file} needs TVM's runtime. Install the extra npufit[tvm].")
    runtime = next(Path(str(package.origin)).parent.glob("lib/*tvm_runtime.*"))
    ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
    # By a name of its own, or the loader would hand back an earlier build from the same path.
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        (link := Path(scratch) / file.name).symlink_to(file.absolute())
        return tvm_ffi.load_module(str(link))


def _aligned(spec: TensorSpec) -> Array:
    plain = np.empty(spec.static_shape or (), spec.dtype)
    room = np.empty(plain.nbytes + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + plain.nbytes].view(plain.dtype).reshape(plain.shape)


def _in_place(array: Array, aligned: Array) -> Array:
    """TVM's kernels need aligned memory, which NumPy does not promise."""
    if array.flags.carray and array.ctypes.data % _ALIGNMENT == 0:
        return array
    aligned[...] = array
    return aligned
