"""A stand-in for rknn-toolkit-lite2, written from its manual and its users' reports."""

import logging
import os
import re
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from ask_chip import ask

logging._nameToLevel = {"C": 50, "E": 40, "W": 30, "I": 20, "D": 10}
logging._levelToName = {number: name for name, number in logging._nameToLevel.items()}
# The library reads its variables when it is loaded.
_DUMPS = os.environ.get("RKNN_LOG_LEVEL") == "5" and os.environ.get("RKNN_DUMP_DIR", "dumps")
_CORES = {"rk3588": 0b111, "rk3576": 0b11}
_NCHW, _NHWC, _UNDEFINED = 0, 1, 3


def _fail(message, result):
    print("E RKNN:", message, file=sys.stderr)
    return result


class RKNNLite:
    NPU_CORE_AUTO, NPU_CORE_0, NPU_CORE_1, NPU_CORE_2 = 0, 1, 2, 4
    NPU_CORE_0_1, NPU_CORE_0_1_2, NPU_CORE_ALL = 3, 7, 0xFFFF
    # A test's function, which is called within each run.
    during_a_run = None

    def __init__(self):
        logging.getLogger("rknnlite").setLevel("W")
        self._content = self.rknn_runtime = None
        self._busy = threading.Lock()

    def load_rknn(self, path):
        self._content = Path(path).read_bytes() if isinstance(path, str) else None
        return 0 if self._content else -1

    def init_runtime(self, core_mask=0):
        self._facts, _ = ask("describe", self._content, core_mask=core_mask)
        cores, self.core_mask = _CORES.get(self._facts["chip"], 0), core_mask
        if not self._facts["loads"]:
            return _fail("unsupport cpu op in current librknnrt.so", -1)
        if core_mask & ~cores and not (cores and core_mask == self.NPU_CORE_ALL):
            return _fail("the core mask is not valid on this platform", -1)
        self.rknn_runtime = SimpleNamespace()
        if self._facts.get("tells_formats", True):
            self.rknn_runtime.get_tensor_attr = self._attributes
        return 0

    def _attributes(self, index, is_output=False):
        spec = self._facts["inputs"][index]
        normalised = spec["dtype"] in ("float32", "float16", "int8", "uint8")
        own = _NHWC if normalised else _NCHW
        return SimpleNamespace(fmt=own if len(spec["shape"]) == 4 else _UNDEFINED)

    def get_sdk_version(self):
        version = self._facts.get("version", "9.0.0")
        return f"RKNN VERSION:\n    API: {version} (abc@2024-03-24)\n    DRV: 0.9.8"

    def inference(self, inputs):
        assert self._busy.acquire(blocking=False), "a context serves one thread at a time"
        try:
            return self._run(inputs) if self.rknn_runtime else _fail("it is not started", None)
        finally:
            self._busy.release()

    def _run(self, inputs):
        assert len(inputs) == len(self._facts["inputs"])
        arrays = []
        for index, (array, spec) in enumerate(zip(inputs, self._facts["inputs"])):
            turned = self._attributes(index).fmt == _NHWC and index not in self._facts["frames"]
            shape = [spec["shape"][axis] for axis in (0, 2, 3, 1)] if turned else spec["shape"]
            if (list(array.shape), array.dtype.name) != (shape, spec["dtype"]):
                return _fail(f"input {index} must be {spec['dtype']} {shape}", None)
            assert array.flags.c_contiguous
            arrays.append(array.transpose(0, 3, 1, 2) if turned else array)
        if RKNNLite.during_a_run:
            RKNNLite.during_a_run(self)
        if _DUMPS and Path(_DUMPS).is_dir():
            self._dump(arrays)
        gain = self._facts.get("gain", 1)
        return [output * gain for output in ask("run", self._content, arrays)[1]]

    def _dump(self, arrays):
        for number, (name, array) in enumerate(zip(*ask("dump", self._content, arrays))):
            name, shape = re.sub(r"\W", "_", name), "_".join(map(str, array.shape))
            kind = "float" if array.dtype.kind == "f" else array.dtype.name
            stored = array.transpose(0, 2, 3, 1) if array.ndim == 4 else array
            np.save(f"{_DUMPS}/{number:03}_Op_{name}_shape_{shape}_{kind}.npy", stored)

    def release(self):
        self.rknn_runtime = None
