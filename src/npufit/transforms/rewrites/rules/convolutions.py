"""Convolutions whose rank, stride or dilation a chip lacks."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import attribute, given, read_by
from npufit.graph.sliding_window import geometry
from npufit.transforms.rewrites.attempt import MOST_NEW_WEIGHTS, Attempt
from npufit.transforms.rewrites.rule import rule
from npufit.transforms.rewrites.rules.padding import pad_or_crop

_WIDEST_DILATION = 16


@rule("NF559", "Conv ConvTranspose", "convolves it as an image of one row")
def line_as_image(new: Attempt) -> dict[ir.Value, ir.Value]:
    """The signal and the kernel get a height of 1. A Relu after it comes along, so that the
    compiler makes one layer of both."""
    node, weights = new.node, need_constant(new.node.inputs[1])
    need(weights.ndim == 3 and "output_shape" not in node.attributes, "it is no plain line")
    (stride,), (dilation,), (before, after) = geometry(new.node, weights.shape[2:])
    own = {"strides": [1, stride], "dilations": [1, dilation], "pads": [0, before, 0, after]}
    if extra := attribute(node, "output_padding"):
        own["output_padding"] = [0, *extra]
    batch, channels, length = need_shape(new.x)
    result = new.op(
        node.op_type,
        new.reshape(new.x, [batch, channels, 1, length]),
        weights[:, :, None],
        *given(node.inputs[2:]),
        group=attribute(node, "group", 1),
        kernel_shape=[1, weights.shape[2]],
        **own,
    )
    if relu := read_by(node.outputs[0], "Relu"):
        result = new.again(relu, result)
    return {(relu or node).outputs[0]: new.reshape(result, new.output_shape)}


@rule("NF566", "Conv", "convolves it with the depth among the channels")
def volume_as_image(new: Attempt) -> ir.Value:
    """Each output depth gets filters of its own, which are zero at the depths that it does not
    reach."""
    node, weights = new.node, need_constant(new.node.inputs[1])
    need(weights.ndim == 5, "it is no Conv of a volume")
    batch, channels, depth, height, width = need_shape(new.x)
    filters, _, taps, *kernel = weights.shape
    places = new.output_shape[2]
    need(
        weights.size // taps * depth * places <= MOST_NEW_WEIGHTS, "the filters would be too large"
    )
    strides, dilations, pads = geometry(new.node, weights.shape[2:])
    reached = np.add.outer(np.arange(places) * strides[0], np.arange(taps) * dilations[0]) - pads[0]
    banded = np.einsum("ptd,mcthw->mpcdhw", reached[..., None] == np.arange(depth), weights)
    result = new.op(
        "Conv",
        new.reshape(new.x, [batch, channels * depth, height, width]),
        new.weights(banded.reshape(filters * places, -1, *kernel)),
        *(need_constant(bias).repeat(places) for bias in given(node.inputs[2:])),
        group=attribute(node, "group", 1),
        kernel_shape=kernel,
        strides=strides[1:],
        dilations=dilations[1:],
        pads=[*pads[1:3], *pads[4:]],
    )
    return new.reshape(result, new.output_shape)


@rule("NF567", "Conv", "writes part of the dilation into the kernel as zeros")
def dilation_into_kernel(new: Attempt) -> ir.Value:
    """The dilation becomes its largest factor up to 16, and the kernel grows by the rest."""
    node, weights = new.node, need_constant(new.node.inputs[1])
    strides, dilations, pads = geometry(new.node, weights.shape[2:])
    need(max(dilations) > _WIDEST_DILATION, "its dilation is small")
    kept = [max(n for n in range(1, _WIDEST_DILATION + 1) if d % n == 0) for d in dilations]
    gaps = np.floor_divide(dilations, kept)
    kernel = ((np.array(weights.shape[2:]) - 1) * gaps + 1).tolist()
    need(
        math.prod([*weights.shape[:2], *kernel]) <= MOST_NEW_WEIGHTS,
        "the kernel would be too large",
    )
    spread = np.zeros((*weights.shape[:2], *kernel), weights.dtype)
    spread[tuple(slice(None, None, gap) for gap in (1, 1, *gaps))] = weights
    own = {"kernel_shape": kernel, "strides": strides, "dilations": kept, "pads": pads}
    return new.op(
        "Conv", new.x, spread, *given(node.inputs[2:]), group=attribute(node, "group", 1), **own
    )


@rule("NF560", "ConvTranspose", "spreads the input out and convolves it")
def transposed_as_conv(new: Attempt) -> ir.Value:
    """A nearest Resize and a mask put zeros between the pixels, and a Conv with the flipped
    kernel does the rest."""
    node, weights = new.node, need_constant(new.node.inputs[1])
    need(
        "output_shape" not in node.attributes and weights.ndim in (3, 4), "not such a ConvTranspose"
    )
    kernel, groups = weights.shape[2:], attribute(node, "group", 1)
    strides, dilations, pads = geometry(new.node, kernel)
    batch, channels, *extent = need_shape(new.x)
    spread = [size * stride for size, stride in zip(extent, strides, strict=True)]
    reach = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    before = [span - pad for span, pad in zip(reach, pads, strict=False)]
    need(min(before) >= 0, "it crops more than its kernel")
    sizes = zip(new.output_shape[2:], reach, before, spread, strict=True)
    after = [wanted + span - pad - size for wanted, span, pad, size in sizes]

    lead = [1] * (2 - len(kernel))  # a line is an image of one row
    x = new.reshape(new.x, [batch, channels, *lead, *extent])
    x = new.op(
        "Resize",
        x,
        None,
        np.array([1, 1, *lead, *strides], np.float32),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    mask = np.zeros(spread)
    mask[tuple(slice(None, None, stride) for stride in strides)] = 1
    x = new.op("Mul", x, new.weights(mask.reshape(1, 1, *lead, *spread)))
    for axis, (size, extra) in enumerate(zip(spread, after, strict=True), start=2 + len(lead)):
        x = new.slice(x, axis, 0, size + min(extra, 0))
    by_group = weights.reshape(groups, channels // groups, -1, *lead, *kernel).swapaxes(1, 2)
    flipped = np.flip(by_group, (-2, -1)).reshape(-1, channels // groups, *lead, *kernel)
    none = [0] * len(lead)
    result = new.op(
        "Conv",
        x,
        flipped.copy(),
        *given(node.inputs[2:]),
        group=groups,
        kernel_shape=[*lead, *kernel],
        dilations=[*lead, *dilations],
        pads=[*none, *before, *none, *(max(extra, 0) for extra in after)],
    )
    return new.reshape(result, new.output_shape)


@rule("NF561", "Conv", "folds the stride into the channels")
def stride_into_channels(new: Attempt) -> ir.Value:
    """Each block of one stride becomes channels, which leaves stride 1 and a short kernel."""
    node, x, weights = new.node, new.x, need_constant(new.node.inputs[1])
    strides, dilations, pads = geometry(new.node, weights.shape[2:])
    need(max(strides) > 1 and max(dilations) == 1, "it has no stride, or is dilated")
    for axis, stride in enumerate(strides, start=2):
        if stride == 1:
            continue
        taps = -(-weights.shape[axis] // stride)
        length = (new.output_shape[axis] - 1 + taps) * stride
        x = pad_or_crop(new, x, axis, pads[axis - 2], length, 0.0)
        pads[axis - 2] = pads[axis - 2 + len(strides)] = 0
        widths = [
            (0, taps * stride - size if place == axis else 0)
            for place, size in enumerate(weights.shape)
        ]
        weights = np.pad(weights, widths)
        split, perm, joined = _folding(need_shape(x), axis, stride)
        x = new.reshape(new.op("Transpose", new.reshape(x, split), perm=perm), joined)
        split, perm, joined = _folding(weights.shape, axis, stride)
        weights = weights.reshape(split).transpose(perm).reshape(joined)
    own = {"group": attribute(node, "group", 1), "kernel_shape": list(weights.shape[2:])}
    return new.op("Conv", x, weights, *given(node.inputs[2:]), pads=pads, **own)


def _folding(
    shape: Sequence[int], axis: int, stride: int
) -> tuple[list[int], list[int], list[int]]:
    """The Reshape, Transpose and Reshape that move the place within a stride to the channels."""
    blocks = shape[axis] // stride
    split = [
        shape[0] * shape[1],
        math.prod(shape[2:axis]) * blocks,
        stride,
        math.prod(shape[axis + 1 :]),
    ]
    return (
        split,
        [0, 2, 1, 3],
        [shape[0], shape[1] * stride, *shape[2:axis], blocks, *shape[axis + 1 :]],
    )
