"""A reordering of channels as a Conv, which no compiler can mistake for a mere relabelling."""

import numpy as np
import onnx_ir as ir

from npufit.analysis.channel_order import channel_order
from npufit.graph.declined import need, need_shape
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule


@rule("NF501", "Concat Expand Gather Transpose", "picks the channels with a 1x1 Conv")
def channel_order_as_conv(new: Attempt) -> ir.Value:
    """A channel shuffle, a channel Gather, pieces of the channels joined in another order, or
    repeated heads: each becomes a Conv whose weights are ones and zeros."""
    order = need(channel_order(new.node), "it does not reorder channels")
    source = new.floats(order.source)
    _, channels, *extent = need_shape(source)
    window = [1] * len(extent)
    picks = np.zeros((len(order.channels), channels, *window), bool)
    picks[np.arange(len(order.channels)), order.channels] = True
    result = new.op("Conv", source, new.weights(picks), kernel_shape=window)
    result = new.reshape(result, order.shape)
    return new.op("Transpose", result, perm=list(order.perm)) if order.perm else result
