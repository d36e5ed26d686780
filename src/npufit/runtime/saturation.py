"""Whether an engine's int8 sums can saturate, as on x86 processors without VNNI.

Each engine is asked by running a small model. The processor's flags would not tell which
instructions an engine uses, and under an emulator /proc/cpuinfo describes the host.
"""

from __future__ import annotations

import io
import pkgutil
from pathlib import Path

import numpy as np

from npufit.tensors.spec import Array

# The key in a part's ONNX metadata which says that its weights are too small to saturate a sum.
SMALL_SUMS = "npufit.small_int8_sums"
# Metadata comes after the graph. If it is longer than this, the model only runs more slowly.
_TAIL_BYTES = 1 << 20


def probe() -> bytes:
    """A QDQ Conv of the largest weights, which gives back its input. A test has its source."""
    return pkgutil.get_data(__name__, "largest_sums.onnx") or b""


def probe_input() -> Array:
    return np.full((1, 16, 4, 4), 255, np.float32)


def is_saturated(probe_output: Array) -> bool:
    return bool(probe_output.min() < 250)


def has_small_sums(model: Path | bytes) -> bool:
    with io.BytesIO(model) if isinstance(model, bytes) else Path(model).open("rb") as stream:
        stream.seek(max(stream.seek(0, io.SEEK_END) - _TAIL_BYTES, 0))
        return SMALL_SUMS.encode() in stream.read()
