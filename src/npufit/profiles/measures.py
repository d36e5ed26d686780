"""The quantities of a node that a profile can put bounds on."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from npufit.model.graph import attribute, constant, given, is_constant, slice_ranges

Quantity = int | float | str


@dataclass(frozen=True)
class Measure:
    code: str
    label: str
    # None: the node has no such quantity.
    read: Callable[[ir.Node], Quantity | None]


def _dilation(node: ir.Node) -> int:
    return int(max(attribute(node, "dilations", [1])))


def _exponent(node: ir.Node) -> Quantity:
    exponent = constant(node.inputs[1])
    return "not one constant" if exponent is None or exponent.size != 1 else float(exponent.item())


def _float_type(node: ir.Node) -> str | None:
    tensors = [value for value in given([*node.inputs, *node.outputs]) if not is_constant(value)]
    floats = [value.dtype for value in tensors if value.dtype and value.dtype.is_floating_point()]
    return max(floats, key=lambda dtype: dtype.bitwidth).numpy().name if floats else None


def _step(node: ir.Node) -> int | None:
    ranges = slice_ranges(node)
    return max((abs(each.step) for each in ranges if len(each) > 1), default=1) if ranges else None


MEASURES = {
    "float_type": Measure("NF110", "the type", _float_type),
    "dilation": Measure("NF111", "the dilation", _dilation),
    "exponent": Measure("NF112", "the exponent", _exponent),
    "step": Measure("NF113", "the step", _step),
    "interpolation": Measure("NF114", "the mode", lambda node: attribute(node, "mode", "nearest")),
}
