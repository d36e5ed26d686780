"""Reductions as pools, products and sums."""

import math
from collections.abc import Sequence
from contextlib import suppress

import onnx_ir as ir

from npufit.graph.declined import Declined, need, need_shape
from npufit.graph.queries import attribute, source_of
from npufit.graph.work import VIEWS
from npufit.profiles.patterns.others import LONGEST_ROW
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.long_rows import folded
from npufit.transforms.rewrites.rule import rule

# The widest pooling window that every probed chip takes.
_WINDOW = 7
_LONGEST_BLOCK = 4096


def largest(new: Attempt, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """The maximum along `axes`, which stay with size 1."""
    shape = list(need_shape(x))
    with suppress(Declined):
        return _in_windows(new, x, axes)
    if len(shape) in (3, 4) and 1 in axes and shape[1] > 1 and len(axes) < len(shape) - 1:
        return _across_channels(new, x, axes)
    for axis in sorted(axes, reverse=True):
        in_place = len(shape) == 4 and axis >= 2
        if shape[axis] > 1 and not in_place:
            before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            x = new.reshape(
                x, [1, before, shape[axis], after] if after > 1 else [1, before, 1, shape[axis]]
            )
        along = axis if in_place else 2 if math.prod(shape[axis + 1 :]) > 1 else 3
        while shape[axis] > 1 and (length := need_shape(x)[along]) > 1:
            if along == 3 and length > LONGEST_ROW and need_shape(x)[2] == 1:
                x = largest(new, folded(new, x, -math.inf), (2, 3))
            else:
                x = _pool(new, x, along, length)
        shape[axis] = 1
        x = new.reshape(x, shape)
    return x


def _in_windows(new: Attempt, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """Where a Reshape has cut an image into windows, one MaxPool takes the image itself."""
    shape = need_shape(x)
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    need(len(kept) == 4 and all(axis - 1 in kept for axis in axes), "it has no windows")
    window = [shape[axis + 1] if axis + 1 in axes else 1 for axis in kept]
    plain = window[0] == 1 and 1 in (window[1], window[3]) and 1 < max(window) <= _WINDOW
    need(plain, "a pool has no such window")
    sizes = [shape[axis] * side for axis, side in zip(kept, window, strict=True)]
    x = new.reshape(source_of(x, *VIEWS), sizes)
    if window[1] == 1:
        x = new.op("MaxPool", x, kernel_shape=window[2:], strides=window[2:])
    else:
        x = new.op("Transpose", x, perm=[0, 3, 1, 2])
        x = new.op("MaxPool", x, kernel_shape=window[1:3], strides=window[1:3])
        x = new.op("Transpose", x, perm=[0, 2, 3, 1])
    return new.reshape(x, [1 if axis in axes else size for axis, size in enumerate(shape)])


def _across_channels(new: Attempt, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """A pool keeps the channels, so an axis that stays takes their place."""
    shape = need_shape(x)
    order = [0, *sorted(range(1, len(shape)), key=axes.__contains__)]
    turned = new.op("Transpose", x, perm=order)
    result = largest(new, turned, [order.index(axis) for axis in axes])
    if len(shape) == 3:
        return new.reshape(result, [1 if n in axes else size for n, size in enumerate(shape)])
    return new.op("Transpose", result, perm=[*map(order.index, range(len(shape)))])


def _pool(new: Attempt, x: ir.Value, axis: int, length: int) -> ir.Value:
    size = next((side for side in range(_WINDOW, 1, -1) if length % side == 0), _WINDOW)
    window, pads = [1, 1], [0, 0, 0, 0]
    window[axis - 2], pads[axis] = size, -length % size
    return new.op("MaxPool", x, kernel_shape=window, strides=window, pads=pads)


@rule("NF530", "GlobalMaxPool ReduceMax ReduceMin", "takes it with a chain of MaxPool")
def extreme_as_pools(new: Attempt) -> ir.Value:
    """Each axis is pooled in windows of up to 7 until one value is left. The minimum is the
    negated maximum of the negated values."""
    x, operator = new.x, new.node.op_type
    axes = range(2, len(need_shape(x))) if operator == "GlobalMaxPool" else new.axes
    if operator == "ReduceMin":
        return new.reshape(new.negated(largest(new, new.negated(x), axes)), new.output_shape)
    return new.reshape(largest(new, x, axes), new.output_shape)


@rule("NF531", "ReduceL1 ReduceL2 ReduceSumSquare", "sums with ReduceSum")
def norm_as_sum(new: Attempt) -> ir.Value:
    """Abs or a square, then ReduceSum, and Sqrt for the L2 norm."""
    x, operator = new.x, new.node.op_type
    terms = new.op("Abs", x) if operator == "ReduceL1" else new.op("Mul", x, x)
    total = new.op("ReduceSum", terms, new.axes, keepdims=attribute(new.node, "keepdims", 1))
    return new.op("Sqrt", total) if operator == "ReduceL2" else total


@rule("NF532", "ReduceProd", "multiplies halves")
def product_by_halves(new: Attempt) -> ir.Value:
    """The two halves of each axis are multiplied until one value is left."""
    x = new.x
    for axis in new.axes:
        odd_ones = []
        while (length := need_shape(x)[axis]) > 1:
            half = length // 2
            odd_ones += [new.slice(x, axis, length - 1, length)] if length % 2 else []
            x = new.op("Mul", new.slice(x, axis, 0, half), new.slice(x, axis, half, 2 * half))
        x = new.chain("Mul", [x, *odd_ones])
    return new.reshape(x, new.output_shape)


@rule("NF533", "Hardmax ReduceMean ReduceSum Softmax", "moves its axis to the channels")
def along_channels(new: Attempt) -> ir.Value:
    """A Reshape makes the axis the channel axis, along which a chip takes far longer rows."""
    shape, axes = need_shape(new.x), new.axes
    need(axes[-1] - axes[0] + 1 == len(axes), "its axes are not neighbours")
    before, after = math.prod(shape[: axes[0]]), math.prod(shape[axes[-1] + 1 :])
    x = new.reshape(new.x, [before, math.prod(shape) // before // after, 1, after])
    if new.node.op_type in ("Hardmax", "Softmax"):
        return new.reshape(new.op(new.node.op_type, x, axis=1), shape)
    return new.reshape(new.op(new.node.op_type, x, [1]), new.output_shape)


def in_steps(new: Attempt, operator: str, x: ir.Value, axes: Sequence[int]) -> ir.Value:
    """A reduction of one axis at a time, and of a long one in two steps. The axes stay."""
    shape = list(need_shape(x))
    for axis in [other for other in reversed(axes) if shape[other] > 1]:
        length = shape[axis]
        block = max(size for size in range(1, _LONGEST_BLOCK + 1) if length % size == 0)
        before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        shape[axis] = 1
        if block in (1, length):
            x = new.op(operator, x, [axis])
        else:
            blocks = new.op(operator, new.reshape(x, [before, length // block, block, after]), [2])
            x = new.reshape(new.op(operator, blocks, [1]), shape)
    return x


@rule("NF537", "ReduceMax ReduceMean ReduceSum", "reduces it in steps")
def reduction_in_steps(new: Attempt) -> ir.Value:
    """One axis at a time, and an axis of over 4,096 values in blocks."""
    result = in_steps(new, new.node.op_type, new.x, new.axes)
    need(len(new.nodes) > 1, "it is one step")
    return new.reshape(result, new.output_shape)


@rule("NF538", "LogSoftmax ReduceLogSum ReduceLogSumExp Softmax", "writes out its definition")
def exponentials_by_definition(new: Attempt) -> ir.Value:
    """Exp, ReduceSum, and Div or Log. The largest value is taken off first, so nothing
    overflows."""
    x, axes, operator = new.x, new.axes, new.node.op_type
    if operator == "ReduceLogSum":
        return new.reshape(new.op("Log", in_steps(new, "ReduceSum", x, axes)), new.output_shape)
    peak = in_steps(new, "ReduceMax", x, axes)
    shifted = new.op("Sub", x, peak)
    powers = new.op("Exp", shifted)
    total = in_steps(new, "ReduceSum", powers, axes)
    if operator == "Softmax":
        return new.op("Div", powers, total)
    if operator == "LogSoftmax":
        return new.op("Sub", shifted, new.op("Log", total))
    return new.reshape(new.op("Add", new.op("Log", total), peak), new.output_shape)
