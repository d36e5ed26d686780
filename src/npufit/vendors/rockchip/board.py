"""A `.rknn` file on a Rockchip board, through rknn-toolkit-lite2. Untested on hardware."""

import importlib.util
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from npufit.errors import NpufitError
from npufit.results import Engine, Ran
from npufit.runtime.executor import Executor
from npufit.tensors.spec import Array

_DEVICE_TREE = Path("/proc/device-tree/compatible")
# At this log level the runtime writes each layer into that folder, which must exist.
_LOG_LEVEL, _DUMP_LEVEL, _DUMP_FOLDER = "RKNN_LOG_LEVEL", "5", "RKNN_DUMP_DIR"


@contextmanager
def dumping_to(folder: str) -> Iterator[None]:
    earlier = {name: os.environ.get(name) for name in (_LOG_LEVEL, _DUMP_FOLDER)}
    os.environ.update({_LOG_LEVEL: _DUMP_LEVEL, _DUMP_FOLDER: folder})
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def dump_notices() -> list[str]:
    left = [_LOG_LEVEL] * (os.environ.get(_LOG_LEVEL) == _DUMP_LEVEL)
    left += [_DUMP_FOLDER] * bool(os.environ.get(_DUMP_FOLDER))
    message = (
        f"the environment sets {' and '.join(left)}; a board's layer dumps slow every run, so "
        "unset that, and use `npufit run --dump` when you need them"
    )
    return [message] if left else []


def on_board() -> bool:
    if importlib.util.find_spec("rknnlite"):
        return True
    # A board without the runtime must not pass for a PC: the simulator says nothing about it.
    return _DEVICE_TREE.exists() and b"rockchip," in _DEVICE_TREE.read_bytes()


class RknnExecutor(Executor):
    engine: Engine = "board"
    ran: Ran = "board"

    def __init__(
        self, file: Path, toolkit: str | None, core_mask: str | None, frames: Sequence[int]
    ) -> None:
        """`frames` are the places of the inputs that come as NHWC already."""
        try:
            from rknnlite.api import RKNNLite
        except ImportError as error:
            raise NpufitError(
                "this board lacks Rockchip's runtime. Run: pip install rknn-toolkit-lite2"
            ) from error
        self._lock, self._frames = threading.Lock(), frames
        self._npu = RKNNLite()
        mask = getattr(RKNNLite, f"NPU_CORE_{(core_mask or 'auto').upper()}")
        if self._npu.load_rknn(str(file)) != 0 or self._npu.init_runtime(core_mask=mask) != 0:
            self.close()
            raise NpufitError(
                f"the board's runtime cannot start {file}; its own message is above. Check that "
                f"the bundle is for this chip, and that librknnrt.so is {toolkit} or newer."
            )
        self.notices: tuple[str, ...] = (
            "npufit's board support is untested on hardware",
            *_version_notices(self._sdk_report(), toolkit or ""),
        )

    def _sdk_report(self) -> str:
        try:
            return str(self._npu.get_sdk_version())
        except Exception:  # some builds of librknnrt.so lack the call
            return ""

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        # NHWC is the one layout that every release of the board's library takes for rank 4.
        arranged = [
            np.ascontiguousarray(
                array.transpose(0, 2, 3, 1)
                if array.ndim == 4 and place not in self._frames
                else array
            )
            for place, array in enumerate(inputs)
        ]
        with self._lock:
            outputs = self._npu.inference(inputs=arranged)
        if outputs is None:
            raise NpufitError("the board's runtime failed in a run; its own message is above.")
        return list(outputs)

    def close(self) -> None:
        self._npu.release()


def _version_notices(sdk_report: str, toolkit: str) -> list[str]:
    found = re.search(r"API:\D*(\d+\.\d+\.\d+)", sdk_report)
    if not found:
        return [f"the board's runtime gave no version; it should be {toolkit} or newer"]
    if _numbers(found[1]) >= _numbers(toolkit):
        return []
    return [
        f"the board's runtime ({found[1]}) is older than the toolkit that built the model "
        f"({toolkit}), which can give wrong answers: update librknnrt.so"
    ]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
