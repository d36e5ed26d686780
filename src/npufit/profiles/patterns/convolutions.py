"""Faults where a compiler merges a Conv or a pool with its neighbours."""

import math

import numpy as np
import onnx_ir as ir

from npufit.analysis.channel_order import ChannelOrder, channel_order
from npufit.analysis.patches.recognise import has_unbuilt_kernel
from npufit.graph.axes import axes_of
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    input_at,
    is_constant,
    made_by,
    read_by,
    sole_consumer,
    static_shape,
)
from npufit.profiles.patterns.pattern import Match, pattern


def folds_into_conv(node: ir.Node) -> bool:
    """Whether a compiler merges the node into a Conv before it, or drops it as doing nothing."""
    if node.op_type in ("Add", "Mul"):
        return sum(map(is_constant, node.inputs)) == 1
    if node.op_type == "Reshape":
        return node.outputs[0].shape == given(node.inputs)[0].shape
    return node.op_type == "BatchNormalization"


def _conv_before(order: ChannelOrder) -> ir.Node | None:
    value = order.source
    while (node := value.producer()) and folds_into_conv(node):
        value = next(tensor for tensor in given(node.inputs) if not is_constant(tensor))
    return made_by(value, "Conv")


def _changes_rank(order: ChannelOrder) -> bool:
    return len(order.shape) != len(static_shape(order.source) or ())


@pattern("NF151", "channels are reordered across the groups of a Conv")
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


@pattern("NF152", "a Gather of a Conv's channels changes the rank")
def _conv_gather_changes_rank(node: ir.Node) -> Match | None:
    order = channel_order(node)
    conv = _conv_before(order) if order else None
    if not (order and conv and sole_consumer(order.source) and _changes_rank(order)):
        return None
    return Match("it picks channels of the Conv before it, and changes the rank", (conv,))


def _after_zero_pad(node: ir.Node, *operators: str) -> ir.Node | None:
    """The only reader of an image padded with zeros, into which a compiler merges the Pad."""
    fill, after = constant(input_at(node, 2)), read_by(node.outputs[0], *operators)
    if attribute(node, "mode", "constant") != "constant" or (fill is not None and fill.any()):
        return None
    is_image = len(static_shape(node.outputs[0]) or ()) == 4 and axes_of(node)
    return after if is_image else None


def _pads_the_image_only(node: ir.Node) -> bool:
    return min(axes_of(node) or (0,)) >= 2


@pattern("NF156", "a Pad of zeros comes before a Conv or an average")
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


@pattern("NF157", "a Pad of zeros comes before a MaxPool")
def _pad_before_max_pool(node: ir.Node) -> Match | None:
    pool = _after_zero_pad(node, "MaxPool")
    if pool is None:
        return None
    pads = constant(node.inputs[1])
    narrow = pads is not None and pads.max() < min(attribute(pool, "kernel_shape"))
    if narrow and _pads_the_image_only(node) and made_by(node.inputs[0], "Relu", "Sigmoid"):
        return None  # a zero never wins there, so it is no fault to ignore it
    return Match("its zeros can be the largest values for the MaxPool after it", (pool,))


@pattern("NF168", "a Conv's kernel is a large identity")
def _unbuilt_kernel(node: ir.Node) -> Match | None:
    unbuilt = has_unbuilt_kernel(node)
    return Match("its kernel is a large identity from EyeLike") if unbuilt else None


@pattern("NF196", "a channel shuffle goes through the batch, on a map of an odd size")
def _shuffle_into_batch(node: ir.Node) -> Match | None:
    if node.op_type != "Transpose" or tuple(attribute(node, "perm", ()))[:2] != (1, 0):
        return None
    order = channel_order(node)
    shape = static_shape(order.source) if order else None
    if shape is None or shape[0] != 1 or not (area := math.prod(shape[2:])) % 16:
        return None
    return Match(f"it shuffles channels through the batch, and {area:,} is no multiple of 16")


@pattern("NF197", "an attention's keys are repeated for several heads")
def _repeated_heads(node: ir.Node) -> Match | None:
    order = channel_order(node) if node.op_type == "Expand" else None
    # Heads that come straight from a product are repeated in its weights.
    if order is None or made_by(order.source, "Reshape", "Transpose"):
        return None
    return Match("it repeats each of the heads")
