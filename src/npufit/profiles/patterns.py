"""Faults and limits that depend on a node's neighbours or spelling, not on one quantity."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.model.channel_order import ChannelOrder, channel_order
from npufit.model.graph import (
    attribute,
    constant,
    given,
    is_constant,
    made_by,
    reads,
    sole_consumer,
    static_shape,
)


@dataclass(frozen=True)
class Match:
    seen: str
    # Other nodes that the finding names, after the one that it is about.
    others: tuple[ir.Node, ...] = ()


@dataclass(frozen=True)
class Pattern:
    code: str
    match: Callable[[ir.Node], Match | None]
    advice: str | None = None


def _data_dependent_shape(node: ir.Node) -> Match | None:
    fixed_inputs = all(static_shape(value) is not None for value in reads(node))
    tensors = [value for value in given(node.outputs) if isinstance(value.type, ir.TensorType)]
    if fixed_inputs and any(static_shape(value) is None for value in tensors):
        return Match("the size of its output depends on the data")
    return None


def _folds_into_conv(node: ir.Node) -> bool:
    """Whether a compiler merges the node into a Conv before it, or drops it as doing nothing."""
    if node.op_type in ("Add", "Mul"):
        return sum(map(is_constant, node.inputs)) == 1
    if node.op_type == "Reshape":
        return node.outputs[0].shape == given(node.inputs)[0].shape
    return node.op_type == "BatchNormalization"


def _conv_before(order: ChannelOrder) -> ir.Node | None:
    value = order.source
    while (node := value.producer()) and _folds_into_conv(node):
        value = next(each for each in given(node.inputs) if not is_constant(each))
    return made_by(value, "Conv")


def _changes_rank(order: ChannelOrder) -> bool:
    return len(order.shape) != len(static_shape(order.source) or ())


def _grouped_conv_reorder(node: ir.Node) -> Match | None:
    order = channel_order(node)
    conv = _conv_before(order) if order else None
    if order is None or conv is None or (groups := attribute(conv, "group", 1)) == 1:
        return None
    if node.op_type != "Concat" and sole_consumer(order.source) is None:
        return None  # a Conv with another reader is left as it is
    if node.op_type == "Gather" and _changes_rank(order):
        return None  # that one never builds
    # Permuting a grouped Conv's filters is right only while each stays in its own group.
    channels, count = (static_shape(order.source) or (0, 0))[1], len(order.channels)
    if count % groups == 0 and np.array_equal(
        order.channels // (channels // groups), np.arange(count) // (count // groups)
    ):
        return None
    return Match(f"it moves channels between the {groups} groups of the Conv before it", (conv,))


def _conv_gather_changes_rank(node: ir.Node) -> Match | None:
    order = channel_order(node)
    conv = _conv_before(order) if order else None
    if order is None or conv is None or sole_consumer(order.source) is None:
        return None
    if not _changes_rank(order):
        return None
    return Match("it picks channels of the Conv before it, and changes the rank", (conv,))


def _omitted_norm_attributes(node: ir.Node) -> Match | None:
    omitted = [name for name in ("axis", "epsilon") if name not in node.attributes]
    return Match(f"it leaves {' and '.join(omitted)} to the default") if omitted else None


def _erf_outside_gelu(node: ir.Node) -> Match | None:
    division = made_by(node.inputs[0], "Div")
    divisor = constant(division.inputs[1]) if division else None
    after = sole_consumer(node.outputs[0])
    by_root_two = divisor is not None and np.allclose(divisor, math.sqrt(2), rtol=1e-3, atol=0)
    if by_root_two and after and after.op_type == "Add":
        return None
    return Match("it is not part of a Gelu spelled with Erf(Div(x, sqrt 2))")


PATTERNS = {
    "data_dependent_shape": Pattern(
        "NF150",
        _data_dependent_shape,
        "end the model before this node with --outputs, and do the rest in your program",
    ),
    "grouped_conv_reorder": Pattern("NF151", _grouped_conv_reorder),
    "conv_gather_changes_rank": Pattern("NF152", _conv_gather_changes_rank),
    "omitted_norm_attributes": Pattern("NF153", _omitted_norm_attributes),
    "erf_outside_gelu": Pattern("NF154", _erf_outside_gelu),
}
