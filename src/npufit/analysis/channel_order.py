"""Nodes that reorder a tensor's channels, however the model spells that."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.graph.queries import (
    attribute,
    constant,
    given,
    made_by,
    slice_ranges,
    source_of,
    static_shape,
)
from npufit.tensors.spec import Array


@dataclass(frozen=True)
class ChannelOrder:
    """The node's output is `source[:, channels]`, reshaped to `shape` and transposed by `perm`."""

    source: ir.Value
    channels: Array
    shape: tuple[int, ...]
    perm: tuple[int, ...] | None = None


def channel_order(node: ir.Node) -> ChannelOrder | None:
    readers = {"Gather": _gather, "Transpose": _shuffle, "Concat": _split_and_join}
    read = (readers | {"Expand": _repeat}).get(node.op_type)
    shape = static_shape(node.outputs[0])
    return read(node, shape) if read and shape and math.prod(shape) else None


def _feature_shape(value: ir.Value) -> tuple[int, ...] | None:
    shape = static_shape(value)
    return shape if shape and len(shape) >= 3 else None


def _gather(node: ir.Node, shape: tuple[int, ...]) -> ChannelOrder | None:
    source, indices = given(node.inputs)[0], constant(node.inputs[1])
    sizes = _feature_shape(source)
    if sizes is None or indices is None or attribute(node, "axis", 0) % len(sizes) != 1:
        return None
    return ChannelOrder(source, indices.ravel() % sizes[1], shape)


def _repeat(node: ir.Node, shape: tuple[int, ...]) -> ChannelOrder | None:
    """Each channel several times, along a new axis behind the channels."""
    source = source_of(given(node.inputs)[0], "Reshape", "Unsqueeze")
    if len(shape) != 5 or static_shape(node.inputs[0]) != (*shape[:2], 1, *shape[3:]):
        return None
    if shape[2] == 1 or static_shape(source) != (*shape[:2], *shape[3:]):
        return None
    return ChannelOrder(source, np.arange(shape[1]).repeat(shape[2]), shape)


def _shuffle(node: ir.Node, shape: tuple[int, ...]) -> ChannelOrder | None:
    """A Reshape cuts the channel axis into factors, and this Transpose changes their order."""
    source = source_of(given(node.inputs)[0], "Reshape", "Squeeze", "Unsqueeze", "Flatten")
    split, sizes = static_shape(node.inputs[0]), _feature_shape(source)
    if split is None or sizes is None:
        return None
    batch, channels = sizes[:2]
    # The axes that lie wholly within the channel axis.
    factors = [
        axis
        for axis, size in enumerate(split)
        if size > 1
        and math.prod(split[:axis]) % batch == 0
        and (batch * channels) % math.prod(split[: axis + 1]) == 0
    ]
    perm = list(attribute(node, "perm", range(len(split))[::-1]))
    moved = [axis for axis in perm if axis in factors]
    if moved == factors:
        return None
    swap = list(range(len(split)))
    for place, axis in zip(factors, moved, strict=True):
        swap[place] = axis
    outer = math.prod(split[: factors[0]]) // batch
    by_factor = np.arange(channels).reshape(outer, *(split[axis] for axis in factors), -1)
    order = by_factor.transpose(0, *(1 + factors.index(axis) for axis in moved), -1).ravel()
    rest = tuple(swap.index(axis) for axis in perm)
    if _moves_nothing(rest, shape):
        return ChannelOrder(source, order, shape)
    return ChannelOrder(source, order, tuple(split[axis] for axis in swap), rest)


def _moves_nothing(perm: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    long_axes = [axis for axis, size in zip(perm, shape, strict=True) if size > 1]
    return long_axes == sorted(long_axes)


def _split_and_join(node: ir.Node, shape: tuple[int, ...]) -> ChannelOrder | None:
    """Pieces of one tensor's channels, joined in another order."""
    pieces = [_piece(value) for value in given(node.inputs)]
    found = [piece for piece in pieces if piece is not None]
    if len(found) < len(pieces) or attribute(node, "axis") % len(shape) != 1:
        return None
    if len({source for source, _ in found}) != 1:
        return None
    channels = np.concatenate([channels for _, channels in found])
    in_order = np.array_equal(channels, channels[0] + np.arange(len(channels)))
    return None if in_order else ChannelOrder(found[0][0], channels, shape)


def _piece(value: ir.Value) -> tuple[ir.Value, Array] | None:
    cut = made_by(value, "Split", "Slice")
    if cut is None:
        return None
    source = given(cut.inputs)[0]
    sizes, own = _feature_shape(source), static_shape(value)
    if sizes is None or own is None or (own[0], *own[2:]) != (sizes[0], *sizes[2:]):
        return None
    if cut.op_type == "Split":
        earlier = [static_shape(output) for output in cut.outputs[: value.index()]]
        return source, sum(shape[1] for shape in earlier if shape) + np.arange(own[1])
    ranges = slice_ranges(cut)
    if ranges is None or any(taken.step < 0 for axis, taken in enumerate(ranges) if axis != 1):
        return None
    return source, np.array(ranges[1], np.int64)
