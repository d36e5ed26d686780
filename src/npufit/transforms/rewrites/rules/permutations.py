"""Chains of Reshape and Transpose, taken as a whole."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npufit.codes import CPU_LAYER
from npufit.graph.axes import axes_of
from npufit.graph.declined import need, need_shape
from npufit.graph.queries import attribute, given, made_by, read_by
from npufit.graph.work import VIEWS
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

_MOVES = (*VIEWS, "Transpose")
_MOST_VALUES = 1 << 24
# A chip flattens an image of any size only if its channels are a multiple of this.
_ALIGNMENT = 16


@rule("NF556", " ".join(_MOVES), "moves the values with one Transpose")
def one_transpose(new: Attempt) -> dict[ir.Value, ir.Value]:
    """A chain of Reshape and Transpose becomes one Transpose of as few axes as its order allows,
    at rank 4 where it has no more."""
    last = new.node.outputs[0]
    while after := read_by(last, *_MOVES):
        last = after.outputs[0]
    source, sizes, order = _chain_to(new, last)
    only = made_by(last, "Transpose")
    plain = only and only.inputs[0] is source and len(need_shape(source)) <= max(len(sizes), 4)
    need(not plain and last.producer() and len(order) > 1, "it is as short as it can be")
    return {last: new.reshape(_transposed(new, source, sizes, order), need_shape(last))}


@rule("NF555", "Concat", "joins the tensors before it reorders them", asked_by=(CPU_LAYER,))
def join_first(new: Attempt) -> ir.Value:
    """A detector's heads each turn their channels last and are then joined. Their pixels are
    joined first, so that one Transpose and one Reshape serve all."""
    (axis,), rows, channels = axes_of(new.node) or (0,), [], set()
    need(math.prod(new.output_shape[:axis]) == 1, "it does not join whole tensors")
    for value in given(new.node.inputs):
        source, sizes, order = _chain_to(new, value)
        if not order[1:]:  # a head of one pixel has nothing to turn
            sizes, order = [math.prod(sizes), 1], [1, 0]
        need(order == [1, 0], "a tensor is reordered in another way")
        channels.add(sizes[0])
        shape, missing = need_shape(source), -sizes[0] % _ALIGNMENT
        image = source if shape[:2] == (1, sizes[0]) else new.reshape(source, [1, *sizes, 1])
        if missing:
            rank = len(need_shape(image))
            image = new.op("Pad", image, [missing * (i == rank + 1) for i in range(2 * rank)])
        rows.append(new.reshape(image, [1, sizes[0] + missing, 1, sizes[1]]))
    need(len(channels) == 1, "their channels differ")
    joined = new.slice(new.op("Concat", *rows, axis=3), 1, 0, channels.pop())
    need(need_shape(joined)[3] > len(rows), "nothing is reordered")
    return new.reshape(new.op("Transpose", joined, perm=[0, 3, 2, 1]), new.output_shape)


def _chain_to(new: Attempt, last: ir.Value) -> tuple[ir.Value, list[int], list[int]]:
    """The tensor before the chain, and the sizes and the perm of one Transpose that equals it."""
    nodes, source = list[ir.Node](), last
    while node := made_by(source, *_MOVES):
        nodes.insert(0, node)
        source = given(node.inputs)[0]
    shape = need_shape(new.floats(source))
    need(math.prod(shape) <= _MOST_VALUES, "the tensor is too large")
    places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    for node in nodes:
        if node.op_type == "Transpose":
            places = places.transpose(attribute(node, "perm"))
        places = places.reshape(need_shape(node.outputs[0]))
    # From the last axis: its length, and its stride in the source.
    axes, rest = list[tuple[int, int]](), places.ravel()
    while len(rest) > 1:
        stride = int(rest[1])
        breaks = np.flatnonzero(rest != np.arange(len(rest)) * stride)
        length = int(breaks[0]) if len(breaks) else len(rest)
        axes.insert(0, (length, stride))
        rest = rest[::length]
    by_stride = sorted(axes, key=lambda item: -item[1])
    sizes, order = [length for length, _ in by_stride], [*map(by_stride.index, axes)]
    whole = math.prod(sizes) == places.size
    same = whole and np.arange(places.size).reshape(sizes).transpose(order).ravel()
    need(np.array_equal(same, places.ravel()), "one Transpose cannot do it")
    return source, sizes, order


def _transposed(new: Attempt, x: ir.Value, sizes: Sequence[int], order: list[int]) -> ir.Value:
    """A chip swaps the channels and the width best."""
    if order == [1, 0]:
        sizes, order = [1, sizes[0], 1, sizes[1]], [0, 3, 2, 1]
    elif order == [0, 2, 1]:
        sizes, order = [sizes[0], sizes[1], 1, sizes[2]], [0, 3, 2, 1]
    elif len(order) == 3:
        sizes, order = [1, *sizes], [0, *(axis + 1 for axis in order)]
    return new.op("Transpose", new.reshape(x, sizes), perm=order)
