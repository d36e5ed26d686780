"""What `hb_mapper infer` writes: a file of float32 values a tensor, with no shape."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from npufit.tensors.dump import Recorded

_ADDED = re.compile(r"^transposed_replaced_|(_calibrated|_quantized)+$")


def plain_name(name: str) -> str:
    """Without what the compiler adds to a tensor's name."""
    return _ADDED.sub("", name)


def read_file(file: Path) -> Recorded | None:
    if file.suffix != ".bin" or file.stat().st_size % 4:
        return None
    names, array = (plain_name(file.stem), file.stem), np.fromfile(file, np.float32)
    return Recorded(file.name, array, names, quantized=names[0] != names[1])
