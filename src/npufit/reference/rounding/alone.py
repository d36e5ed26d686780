"""One tensor rounded by itself, to see how much that one matters."""

import numpy as np
import onnx_ir as ir

from npufit.precisions import PRECISIONS
from npufit.reference.rounding.in_fp16 import with_overflow
from npufit.reference.rounding.modes import FloatRounding, on_grid
from npufit.tensors.spec import Array


def rounded_alone(
    value: ir.Value, array: Array, ends: tuple[float, float], precision: str
) -> Array:
    """`ends` are those of its calibrated range, which only integers have."""
    low, high = ends
    if precision == "int16":
        most = max(-low, high)
        return on_grid(array, -most, most, most / np.iinfo(np.int16).max)
    if steps := PRECISIONS[precision].steps:
        return on_grid(array, low, high, (high - low) / steps)
    return with_overflow(FloatRounding(precision, 0, {}).result(value, array))
