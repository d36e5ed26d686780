"""Ascend's `.npy` dumps, which go by node names. Documented, and untested on hardware."""

from __future__ import annotations

import re
from pathlib import Path

from npufit.tensors.dump import Recorded, read_array

# type.node.task.stream.time from the device, to which `msaccucmp.py convert` adds the output's
# number and at times a shape; node.output.time for a reference. A node's own dots become "_".
_DEVICE = re.compile(
    r"[^.]+\.(?P<node>.+?)\.\d+\.\d+\.\d+(?:\.output\.(?P<output>\d+)(?:\.[^.]+)*)?\.npy"
)
_REFERENCE = re.compile(r"(?P<node>.+)\.(?P<output>\d+)\.\d+\.npy")
_OPERAND = re.compile(r".+\.\d+\.input\.\d+(\.[^.]+)*\.npy")


def read_file(file: Path) -> Recorded | None:
    if _OPERAND.fullmatch(file.name):  # some other node's output, or the model's input
        return Recorded(file.name, read_array(file))
    readings = [
        found for pattern in (_DEVICE, _REFERENCE) if (found := pattern.fullmatch(file.name))
    ]
    if not readings:
        return None
    nodes = tuple(found["node"] for found in readings)
    return Recorded(file.name, read_array(file), (), nodes, int(readings[0]["output"] or 0))
