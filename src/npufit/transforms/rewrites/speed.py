"""Equal forms that no limit asks for, and that some engine may run faster. `--tune` times them."""

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_rank
from npufit.graph.queries import given, input_at, made_by, sole_consumer
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

# Nearer to 1, the scaled Conv would lose precision.
_STEEPEST = 0.99


@rule("NF704", "PRelu", "makes it a Relu and a depthwise Conv, for speed")
def prelu_by_convolutions(new: Attempt) -> ir.Value:
    """With the Conv before it scaled by 1 - a, prelu(x) is relu(x) + x a / (1 - a), all of which
    onnxruntime merges into its Convs. One slope for all is a LeakyRelu. Only `--tune` tries it."""
    x, slope = given(new.node.inputs)[0], need_constant(new.node.inputs[1])
    if slope.min() == slope.max() and slope.ndim <= need_rank(x):
        return new.op("LeakyRelu", x, alpha=float(slope.flat[0]))
    conv = need(sole_consumer(x) and made_by(x, "Conv"), "no Conv of its own comes before it")
    weights, bias = need_constant(conv.inputs[1]), input_at(conv, 2)
    channels, window = len(weights), (1,) * (weights.ndim - 2)
    need(slope.shape[-weights.ndim + 1 :] == (channels, *window), "its slope is not by channel")
    need(slope.size == channels and slope.max() <= _STEEPEST, "a slope is too steep")
    gain = 1 - slope.ravel()
    scaled = [
        weights * gain.reshape(-1, 1, *window),
        *([need_constant(bias) * gain] if bias else []),
    ]
    y = new.op("Conv", conv.inputs[0], *scaled, **conv.attributes)
    rest = np.reshape(slope.ravel() / gain, (channels, 1, *window))
    return new.op("Add", new.op("Relu", y), new.op("Conv", y, rest, group=channels))
