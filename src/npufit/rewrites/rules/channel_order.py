"""A reordering of channels as a Conv, which no compiler can mistake for a mere relabelling."""

import numpy as np
import onnx_ir as ir

from npufit.model.channel_order import channel_order
from npufit.model.edit import Draft
from npufit.model.graph import static_shape
from npufit.rewrites.rule import rule


@rule("NF501", ["Concat", "Gather", "Transpose"], "picks the channels with a 1x1 Conv")
def channel_order_as_conv(new: Draft) -> ir.Value | None:
    order = channel_order(new.node)
    if order is None:
        return None
    source, sizes = order.source, static_shape(order.source)
    if sizes is None or source.dtype is None or not source.dtype.is_floating_point():
        return None
    window = [1] * (len(sizes) - 2)
    picks = np.zeros((len(order.channels), sizes[1], *window), source.dtype.numpy())
    picks[np.arange(len(order.channels)), order.channels] = 1
    result = new.op("Conv", source, picks, kernel_shape=window)
    if static_shape(result) != order.shape:
        result = new.op("Reshape", result, order.shape)
    return new.op("Transpose", result, perm=list(order.perm)) if order.perm else result
