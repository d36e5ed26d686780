"""The geometry of a sliding window, for the rules about convolutions and pools."""

from collections.abc import Sequence

import onnx_ir as ir

from npufit.model.declined import need, need_shape
from npufit.model.graph import attribute
from npufit.rewrites.attempt import Attempt


def geometry(new: Attempt, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Strides, dilations and pads."""
    node, rank = new.node, len(kernel)
    strides, dilations = (
        list(attribute(node, name, [1] * rank)) for name in ("strides", "dilations")
    )
    automatic = attribute(node, "auto_pad", "NOTSET")
    if not automatic.startswith("SAME"):
        return strides, dilations, list(attribute(node, "pads", [0] * 2 * rank))
    need(node.op_type != "ConvTranspose", "it pads automatically")
    axes = zip(new.output_shape[2:], strides, kernel, dilations, need_shape(new.x)[2:], strict=True)
    totals = [
        max((n - 1) * step + (size - 1) * gap + 1 - old, 0) for n, step, size, gap, old in axes
    ]
    less, more = [each // 2 for each in totals], [each - each // 2 for each in totals]
    return strides, dilations, less + more if automatic == "SAME_UPPER" else more + less


def pad_or_crop(
    new: Attempt, x: ir.Value, axis: int, before: int, length: int, fill: float
) -> ir.Value:
    """Puts `before` values in front, and makes the axis `length` long."""
    shape = need_shape(x)
    pads = [0] * 2 * len(shape)
    pads[axis], pads[len(shape) + axis] = before, max(length - before - shape[axis], 0)
    return new.slice(new.op("Pad", x, pads, fill) if any(pads) else x, axis, 0, length)
