"""A shared library from TVM. It is native code."""

import os
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npufit.errors import NpufitError, summary
from npufit.results import Engine
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Part, Settings
from npufit.tensors.spec import Array

os.environ.setdefault("TVM_BIND_THREADS", "0")  # it would pin the caller's thread to a core

import tvm
from tvm.runtime.vm import VirtualMachine

_ALIGNMENT, _ANY_CORES = 64, 1


class TvmExecutor(Executor):
    engine: Engine = "tvm"

    def __init__(self, file: Path, part: Part, settings: Settings) -> None:
        try:
            self.machine = VirtualMachine(_load(file), tvm.cpu())
        except Exception as error:  # its errors share no base class
            raise NpufitError(
                f"TVM {tvm.__version__} cannot load {file}: {summary(error)}. Build it again with "
                "this version."
            ) from error
        self._main, self._lock = self.machine["main"], threading.Lock()
        self._threads, self._this_thread = settings.threads or os.cpu_count(), threading.local()
        self._aligned = [tvm.runtime.empty(each.static_shape, each.dtype) for each in part.inputs]

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        """Its outputs lie in TVM's own pool, to which they return when they are dropped."""
        if not vars(self._this_thread):  # each thread has its own workers
            self._this_thread.ready = True
            tvm.get_global_func("runtime.config_threadpool")(_ANY_CORES, self._threads)
        with self._lock:
            made = self._main(*map(_as_tensor, inputs, self._aligned))
            arrays = [np.from_dlpack(each) for each in ([made] if hasattr(made, "shape") else made)]
            # An output that is an input, a weight or another output shares their memory.
            lent = [*inputs, *map(np.from_dlpack, self._aligned)]
            for place, array in enumerate(arrays):
                if not array.flags.writeable or any(
                    np.may_share_memory(array, each) for each in lent
                ):
                    arrays[place] = array.copy()
                lent.append(array)
        return arrays

    def close(self) -> None:
        self.machine = self._main = None


def _load(file: Path) -> Any:
    """By a name of its own: the loader would hand back an earlier build from the same path."""
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        (link := Path(scratch) / file.name).symlink_to(file.absolute())
        return tvm.runtime.load_module(str(link))


def _as_tensor(array: Array, aligned: Any) -> Any:
    if array.flags.c_contiguous and array.flags.writeable and array.ctypes.data % _ALIGNMENT == 0:
        return tvm.runtime.from_dlpack(array)
    return aligned.copyfrom(array)
