"""Convolutions whose stride a chip lacks."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npufit.model.declined import need, need_constant, need_shape
from npufit.model.graph import attribute, given
from npufit.rewrites.attempt import Attempt
from npufit.rewrites.rule import rule
from npufit.rewrites.windows import geometry, pad_or_crop


@rule("NF560", "ConvTranspose", "spreads the input out and convolves it")
def transposed_as_conv(new: Attempt) -> ir.Value:
    """A nearest Resize and a mask put zeros between the pixels, and a Conv with the flipped
    kernel does the rest."""
    node, weights = new.node, need_constant(new.node.inputs[1])
    need(
        "output_shape" not in node.attributes and weights.ndim in (3, 4), "not such a ConvTranspose"
    )
    kernel, groups = weights.shape[2:], attribute(node, "group", 1)
    strides, dilations, pads = geometry(new, kernel)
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
    strides, dilations, pads = geometry(new, weights.shape[2:])
    need(max(strides) > 1 and max(dilations) == 1, "it has no stride, or is dilated")
    for axis, stride in enumerate(strides, start=2):
        if stride == 1:
            continue
        taps = -(-weights.shape[axis] // stride)
        length = (new.output_shape[axis] - 1 + taps) * stride
        x = pad_or_crop(new, x, axis, pads[axis - 2], length, 0.0)
        pads[axis - 2] = pads[axis - 2 + len(strides)] = 0
        widths = [
            (0, taps * stride - size if each == axis else 0)
            for each, size in enumerate(weights.shape)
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
