"""Faults and limits that depend on a node's neighbours or spelling, not on one quantity."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.model.axes import axes_of
from npufit.model.channel_order import ChannelOrder, channel_order
from npufit.model.graph import (
    attribute,
    constant,
    given,
    input_at,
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
    summary: str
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


def _explicit_layout(node: ir.Node) -> Match | None:
    return Match("it has the attribute layout") if "layout" in node.attributes else None


def _no_bias(node: ir.Node) -> Match | None:
    return Match("it has no bias") if input_at(node, 3) is None else None


def _after_zero_pad(node: ir.Node, *operators: str) -> ir.Node | None:
    """The only reader of an image padded with zeros, into which a compiler merges the Pad."""
    fill, after = constant(input_at(node, 2)), sole_consumer(node.outputs[0])
    if attribute(node, "mode", "constant") != "constant" or (fill is not None and fill.any()):
        return None
    is_image = len(static_shape(node.outputs[0]) or ()) == 4 and axes_of(node)
    return after if is_image and after and after.op_type in operators else None


def _pads_the_image_only(node: ir.Node) -> bool:
    return min(axes_of(node) or (0,)) >= 2


def _pad_before_window(node: ir.Node) -> Match | None:
    windows = ("AveragePool", "Conv", "GlobalAveragePool", "ReduceMean")
    after, pads = _after_zero_pad(node, *windows), given(node.inputs)[1].const_value
    if after is None or (after.op_type == "ReduceMean" and axes_of(after) != (2, 3)):
        return None
    # The merge writes to the pads, which it cannot where they are stored as bytes, as is usual.
    listed = isinstance(pads, ir.serde.TensorProtoTensor) and not pads.raw.raw_data
    if listed and after.op_type == "Conv" and _pads_the_image_only(node):
        return None
    return Match(f"it adds zeros for the {after.op_type} after it", (after,))


def _pad_before_max_pool(node: ir.Node) -> Match | None:
    pool = _after_zero_pad(node, "MaxPool")
    if pool is None:
        return None
    pads = constant(node.inputs[1])
    narrow = pads is not None and pads.max() < min(attribute(pool, "kernel_shape"))
    if narrow and _pads_the_image_only(node) and made_by(node.inputs[0], "Relu", "Sigmoid"):
        return None  # a zero never wins there, so it is no fault to ignore it
    return Match("its zeros can be the largest values for the MaxPool after it", (pool,))


def is_fused(node: ir.Node, operators: Mapping[str, str]) -> bool:
    """Whether it is part of a spelled-out operator that the target runs as one NPU layer."""
    if node.op_type not in ("Div", "Erf") or operators.get("Gelu") != "npu":
        return False
    erf = node if node.op_type == "Erf" else sole_consumer(node.outputs[0])
    division = made_by(erf.inputs[0], "Div") if erf and erf.op_type == "Erf" else None
    divisor = constant(division.inputs[1]) if division else None
    if erf is None or divisor is None or not np.allclose(divisor, math.sqrt(2), rtol=1e-3, atol=0):
        return False
    after = sole_consumer(erf.outputs[0])
    return after is not None and after.op_type == "Add"


PATTERNS = {
    "data_dependent_shape": Pattern(
        "NF150",
        "the size of an output depends on the data",
        _data_dependent_shape,
        "end the model before this node with --outputs, and do the rest in your program",
    ),
    "grouped_conv_reorder": Pattern(
        "NF151", "channels are reordered across the groups of a Conv", _grouped_conv_reorder
    ),
    "conv_gather_changes_rank": Pattern(
        "NF152", "a Gather of a Conv's channels changes the rank", _conv_gather_changes_rank
    ),
    "omitted_norm_attributes": Pattern(
        "NF153", "a normalisation leaves attributes to their defaults", _omitted_norm_attributes
    ),
    "explicit_layout": Pattern(
        "NF154", "a recurrent layer has the attribute layout", _explicit_layout
    ),
    "no_bias": Pattern("NF155", "a recurrent layer has no bias", _no_bias),
    "pad_before_window": Pattern(
        "NF156", "a Pad of zeros comes before a Conv or an average", _pad_before_window
    ),
    "pad_before_max_pool": Pattern(
        "NF157", "a Pad of zeros comes before a MaxPool", _pad_before_max_pool
    ),
}
