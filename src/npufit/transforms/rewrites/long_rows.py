"""Rows that are too long for a chip's registers, as images."""

import math

import onnx_ir as ir

from npufit.graph.declined import need_shape
from npufit.transforms.rewrites.attempt import Attempt

FOLDED_WIDTH = 1024


def folded(new: Attempt, x: ir.Value, fill: float = 0.0, *, from_end: bool = False) -> ir.Value:
    """The last axis as the rows of an image. A chip pads a long row, though it cannot crop one."""
    *others, length = need_shape(x)
    batch, missing = others[0] if others[1:] else 1, -length % FOLDED_WIDTH
    planes = [batch, math.prod(others) // batch]
    x = new.reshape(x, [*planes, 1, length])
    if missing:
        pads = [0, 0, 0, missing, 0, 0, 0, 0] if from_end else [0, 0, 0, 0, 0, 0, 0, missing]
        x = new.op("Pad", x, pads, fill)
    return new.reshape(x, [*planes, (length + missing) // FOLDED_WIDTH, FOLDED_WIDTH])
