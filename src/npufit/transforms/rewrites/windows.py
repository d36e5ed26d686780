"""Padding and cropping, for the rules about convolutions and pools."""

import onnx_ir as ir

from npufit.graph.declined import need_shape
from npufit.transforms.rewrites.attempt import Attempt


def pad_or_crop(
    new: Attempt, x: ir.Value, axis: int, before: int, length: int, fill: float
) -> ir.Value:
    """Puts `before` values in front, and makes the axis `length` long."""
    shape = need_shape(x)
    pads = [0] * 2 * len(shape)
    pads[axis], pads[len(shape) + axis] = before, max(length - before - shape[axis], 0)
    return new.slice(new.op("Pad", x, pads, fill) if any(pads) else x, axis, 0, length)
