"""Pools in the forms that a chip has."""

import math

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_shape
from npufit.graph.queries import attribute, given
from npufit.graph.sliding_window import geometry
from npufit.profiles.patterns.others import WINDOW_PAST_THE_IMAGE, covers_the_image
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule
from npufit.transforms.rewrites.rules.padding import pad_or_crop


@rule("NF562", "MaxPool", "takes the Max of shifted slices")
def dilated_pool_as_max(new: Attempt) -> ir.Value:
    """Axis by axis, each tap of the window is a Slice, and their Max is the pool. A pool of one
    value then takes the stride."""
    node, x, kernel = new.node, new.x, attribute(new.node, "kernel_shape")
    need(len(given(node.outputs)) == 1, "its indices are used")
    strides, dilations, pads = geometry(new.node, kernel)
    need(max(dilations) > 1, "it is not dilated")
    for index, (size, dilation) in enumerate(zip(kernel, dilations, strict=True)):
        axis, span = index + 2, (new.output_shape[index + 2] - 1) * strides[index] + 1
        x = pad_or_crop(new, x, axis, pads[index], span + (size - 1) * dilation, -math.inf)
        taps = [new.slice(x, axis, tap * dilation, tap * dilation + span) for tap in range(size)]
        x = new.chain("Max", taps)
    if max(strides) == 1:
        return x
    return new.op("MaxPool", x, kernel_shape=[1] * len(kernel), strides=strides)


def _window_sums(new: Attempt, x: ir.Value, weight: float) -> tuple[ir.Value, Array]:
    """The weighted sum in each of the node's windows, and the divisor of ONNX's average there."""
    node, kernel = new.node, list(attribute(new.node, "kernel_shape"))
    strides, dilations, pads = geometry(new.node, kernel)
    _, channels, *extent = need_shape(x)
    counts = np.ones(())
    for axis, (size, places) in enumerate(zip(extent, new.output_shape[2:], strict=True)):
        before, after = pads[axis :: len(kernel)]
        taps = np.add.outer(
            np.arange(places) * strides[axis] - before, np.arange(kernel[axis]) * dilations[axis]
        )
        low, high = (-before, size + after) if attribute(node, "count_include_pad") else (0, size)
        counts = np.multiply.outer(counts, ((taps >= low) & (taps < high)).sum(axis=1))
        pads[axis + len(kernel)] = max(int(taps.max()) + 1 - size, 0)  # ceil_mode reaches further
    filters = new.weights(np.full((channels, 1, *kernel), weight))
    own = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    return new.op("Conv", x, filters, group=channels, **own), counts


@rule("NF558", "AveragePool MaxPool", "pools the whole image", asked_by=(WINDOW_PAST_THE_IMAGE,))
def whole_image(new: Attempt) -> ir.Value:
    """With `ceil_mode`, a window may be larger than the image. It holds all of the image, and no
    more."""
    node, x = new.node, new.x
    need(covers_the_image(node) and len(given(node.outputs)) == 1, "its window is not that large")
    padded = attribute(node, "count_include_pad") and any(attribute(node, "pads", ()))
    need(not padded, "it counts padding")
    return new.op(f"Global{node.op_type}", x)


@rule("NF563", "AveragePool", "averages with a depthwise Conv")
def average_as_conv(new: Attempt) -> ir.Value:
    """A filter of equal weights. Where windows at the border hold fewer values, a constant
    factor for each place corrects the divisor."""
    size = math.prod(attribute(new.node, "kernel_shape"))
    result, counts = _window_sums(new, new.x, 1 / size)
    need(counts.all(), "a window holds padding alone")
    if (counts == size).all():
        return result
    return new.op("Mul", result, new.weights(size / counts[None, None]))


@rule("NF564", "GlobalLpPool LpPool", "sums the powers with a Conv or ReduceSum")
def norm_pool_as_sum(new: Attempt) -> ir.Value:
    """For p of 1 or 2: Abs or a square, the sum of each window, and Sqrt."""
    x, p = new.x, attribute(new.node, "p", 2)
    need(p in (1, 2), "p is neither 1 nor 2")
    terms = new.op("Abs", x) if p == 1 else new.op("Mul", x, x)
    if new.node.op_type == "LpPool":
        total = _window_sums(new, terms, 1.0)[0]
    else:
        total = new.op("ReduceSum", terms, range(2, len(need_shape(x))))
    return total if p == 1 else new.op("Sqrt", total)


@rule("NF565", "MaxPool", "pools the volume as images")
def volume_pool_as_images(new: Attempt) -> ir.Value:
    """A maximum works axis by axis: first over height and width with the depth among the
    channels, then over the depth."""
    node, kernel = new.node, list(attribute(new.node, "kernel_shape"))
    need(len(kernel) == 3 and len(given(node.outputs)) == 1, "it is no plain pool of a volume")
    strides, dilations, pads = geometry(new.node, kernel)
    batch, channels, depth, height, width = need_shape(new.x)
    own = {"ceil_mode": attribute(node, "ceil_mode", 0)}
    images = new.op(
        "MaxPool",
        new.reshape(new.x, [batch, channels * depth, height, width]),
        kernel_shape=kernel[1:],
        strides=strides[1:],
        dilations=dilations[1:],
        pads=[*pads[1:3], *pads[4:]],
        **own,
    )
    columns = new.op(
        "MaxPool",
        new.reshape(images, [batch, channels, depth, math.prod(new.output_shape[3:])]),
        kernel_shape=[kernel[0], 1],
        strides=[strides[0], 1],
        dilations=[dilations[0], 1],
        pads=[pads[0], 0, pads[3], 0],
        **own,
    )
    return new.reshape(columns, new.output_shape)
