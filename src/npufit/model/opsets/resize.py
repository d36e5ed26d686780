"""Upsample and the first Resize, whose sampling later opsets must spell out."""

import onnx_ir as ir

from npufit.model.edit import Draft, Operand
from npufit.model.graph import attribute, constant
from npufit.model.opsets.step import Declined


def legacy_resize(new: Draft, scales: Operand) -> ir.Value:
    mode = attribute(new.node, "mode", "nearest")
    factors = constant(scales) if isinstance(scales, ir.Value) else None
    rounding = "floor"
    # The old nearest mode rounds down when it enlarges, and up when it shrinks.
    if mode == "nearest" and factors is not None and factors.min() < 1:
        if factors.max() > 1:
            raise Declined("it enlarges one axis and shrinks another, with the old rounding")
        rounding = "ceil"
    return new.op(
        "Resize",
        new.node.inputs[0],
        None,
        scales,
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode=rounding,
    )
