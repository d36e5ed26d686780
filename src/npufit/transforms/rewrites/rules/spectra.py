"""Fourier transforms as products with their basis."""

import math

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import attribute, input_at
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import MOST_NEW_WEIGHTS, Attempt
from npufit.transforms.rewrites.rule import rule


def _basis(length: int, bins: int) -> Array:
    """For each sample, the real and imaginary weight of each bin in turn."""
    need(2 * length * bins <= MOST_NEW_WEIGHTS, "the basis would be too large")
    angles = np.outer(np.arange(length), np.arange(bins)) * (2 * np.pi / length)
    return np.stack([np.cos(angles), -np.sin(angles)], axis=-1).reshape(length, -1)


@rule("NF576", "DFT", "multiplies by the Fourier basis")
def transform_as_product(new: Attempt) -> ir.Value:
    """The forward transform of a real signal along its last axis is one MatMul."""
    node, (*outer, length, parts) = new.node, need_shape(new.x)
    along_last = attribute(node, "axis", 1) in (len(outer), -2)
    plain = parts == 1 and along_last and not attribute(node, "inverse")
    need(plain and input_at(node, 1) is None, "not such a transform")
    rows = new.reshape(new.x, [1, math.prod(outer), length])
    basis = new.weights(_basis(length, new.output_shape[-2]))
    return new.reshape(new.op("MatMul", rows, basis), new.output_shape)


@rule("NF577", "STFT", "convolves with the windowed Fourier basis")
def short_transform_as_conv(new: Attempt) -> ir.Value:
    """For a real signal, each bin is two filters of a Conv whose stride is the frame step."""
    node, (batch, samples, *parts) = new.node, need_shape(new.x)
    need(math.prod(parts) == 1, "the signal is complex")
    if listed := input_at(node, 2):
        window = need_constant(listed)
    else:
        window = np.ones(need_constant(input_at(node, 3)).item())
    filters = (_basis(len(window), new.output_shape[2]) * window[:, None]).T
    spectra = new.op(
        "Conv",
        new.reshape(new.x, [batch, 1, 1, samples]),
        new.weights(filters[:, None, None].copy()),
        kernel_shape=[1, len(window)],
        strides=[1, need_constant(node.inputs[1]).item()],
    )
    return new.reshape(new.op("Transpose", spectra, perm=[0, 3, 2, 1]), new.output_shape)
