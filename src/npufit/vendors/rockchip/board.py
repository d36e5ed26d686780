"""A `.rknn` file on a Rockchip board, through rknn-toolkit-lite2. Untested on hardware."""

from __future__ import annotations

import importlib.util
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from npufit.errors import NpufitError
from npufit.runtime.board import BoardExecutor, version_notices
from npufit.tensors.spec import Array
from npufit.vendors.rockchip.chips import CHIPS

CORE_MASKS = ("auto", "0", "1", "2", "0_1", "0_1_2", "all")
_DEVICE_TREE = Path("/proc/device-tree/compatible")
_NHWC = 1  # of rknn_tensor_format


def on_board() -> bool:
    if importlib.util.find_spec("rknnlite"):
        return True
    # A board without the runtime must not pass for a PC: the simulator says nothing about it.
    return _DEVICE_TREE.exists() and b"rockchip," in _DEVICE_TREE.read_bytes()


def core_masks(chip: str) -> tuple[str, ...]:
    """A chip that is not known here may have any."""
    count = CHIPS[chip].cores if chip in CHIPS else max(known.cores for known in CHIPS.values())
    return tuple(
        mask for mask in CORE_MASKS if all(int(core) < count for core in re.findall(r"\d", mask))
    )


@contextmanager
def _keeping_log_levels() -> Iterator[None]:
    """rknnlite replaces logging's level names with letters, and then setLevel("INFO") raises."""
    numbers, names = dict(logging._nameToLevel), dict(logging._levelToName)
    try:
        yield
    finally:
        logging._nameToLevel.update(numbers)
        logging._levelToName.update(names)


class RknnExecutor(BoardExecutor):
    def __init__(
        self,
        file: Path,
        chip: str,
        toolkit: str | None,
        core_mask: str | None,
        frames: Sequence[int],
    ) -> None:
        """`frames` are the places of the inputs that come as NHWC already."""
        with _keeping_log_levels():
            try:
                from rknnlite.api import RKNNLite
            except ImportError as error:
                if chip in CHIPS and CHIPS[chip].small:
                    raise NpufitError(
                        f"Rockchip has no Python runtime for the {chip}. Use `npufit export`."
                    ) from error
                raise NpufitError(
                    "this board lacks Rockchip's runtime. Run: pip install rknn-toolkit-lite2"
                ) from error
            self._npu = RKNNLite()
        self._lock, self._frames = threading.Lock(), frames
        self._nhwc: list[bool] = []
        # The runtime of a chip with one core refuses every mask but this one.
        if not core_mask or (chip in CHIPS and CHIPS[chip].cores == 1):
            core_mask = "auto"
        mask = getattr(RKNNLite, f"NPU_CORE_{core_mask.upper()}", None)
        if mask is None:
            raise NpufitError(
                f"the board's rknn-toolkit-lite2 is too old for the core mask {core_mask!r}. "
                "Upgrade it, or choose another mask."
            )
        if self._npu.load_rknn(str(file)) != 0 or self._npu.init_runtime(core_mask=mask) != 0:
            self.close()
            raise NpufitError(
                f"the board's runtime cannot start {file.name}; see its own message. Check that "
                f"the chip is an {chip}, and that librknnrt.so is {toolkit} or newer."
            )
        found = re.search(r"API:\D*(\d+\.\d+\.\d+)", self._sdk_report())
        self.notices += version_notices(found[1] if found else None, toolkit, "librknnrt.so")

    def _sdk_report(self) -> str:
        try:
            return str(self._npu.get_sdk_version())
        except Exception:  # some builds of librknnrt.so lack the call
            return ""

    def _takes_nhwc(self, place: int, array: Array) -> bool:
        """The runtime takes rank 4 as NHWC where it normalises the input, and else as it is."""
        if array.ndim != 4 or place in self._frames:
            return False
        try:
            attributes: Any = self._npu.rknn_runtime.get_tensor_attr(place, is_output=False)
            return bool(attributes.fmt == _NHWC)
        except Exception:  # the call is not documented, so a release may lack it
            return array.dtype.kind == "f" or array.dtype.name in ("int8", "uint8")

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        with self._lock:
            self._nhwc = self._nhwc or [self._takes_nhwc(*pair) for pair in enumerate(inputs)]
            arranged = [
                np.ascontiguousarray(array.transpose(0, 2, 3, 1) if nhwc else array)
                for array, nhwc in zip(inputs, self._nhwc)
            ]
            outputs = self._npu.inference(inputs=arranged)
        if outputs is None:
            raise NpufitError("the board's runtime failed in a run; see its own message.")
        return list(outputs)

    def close(self) -> None:
        self._npu.release()
