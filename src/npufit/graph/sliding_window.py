"""The geometry of a sliding window."""

from collections.abc import Sequence

import onnx_ir as ir

from npufit.graph.declined import need, need_shape
from npufit.graph.queries import attribute


def geometry(node: ir.Node, kernel: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Strides, dilations and pads."""
    same = attribute(node, "auto_pad", "NOTSET").startswith("SAME")
    need(not same or node.op_type != "ConvTranspose", "it pads automatically")
    return geometry_at(node, kernel, need_shape(node.inputs[0])[2:] if same else ())


def geometry_at(
    node: ir.Node, kernel: Sequence[int], extent: Sequence[int]
) -> tuple[list[int], list[int], list[int]]:
    """For an input with these sizes behind its channels."""
    rank = len(kernel)
    strides, dilations = (
        list(attribute(node, name, [1] * rank)) for name in ("strides", "dilations")
    )
    automatic = attribute(node, "auto_pad", "NOTSET")
    if not automatic.startswith("SAME"):
        return strides, dilations, list(attribute(node, "pads", [0] * 2 * rank))
    return strides, dilations, same_pads(extent, kernel, strides, dilations, automatic)


def same_pads(
    extent: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    mode: str,
) -> list[int]:
    totals = [
        max((-(-old // step) - 1) * step + (size - 1) * gap + 1 - old, 0)
        for old, size, step, gap in zip(extent, kernel, strides, dilations, strict=True)
    ]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less
