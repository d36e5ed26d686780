"""Convs with narrow groups."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant
from npufit.graph.queries import given
from npufit.profiles.cost import CostModel
from npufit.transforms.rewrites.attempt import MOST_NEW_WEIGHTS, Attempt
from npufit.transforms.rewrites.fast_forms.convolution import Convolution, divisors
from npufit.transforms.rewrites.fast_forms.family import Site, Variant, family


def _find(node: ir.Node, cost: CostModel) -> Site:
    """A variant is the number of groups that are left."""
    conv = Convolution.of(node)
    need(1 < conv.groups < conv.channels, "it has one group, or is depthwise")
    dense = conv.channels * conv.filters * int(np.prod(conv.kernel))
    counts = [count for count in divisors(conv.groups)[:-1] if dense <= count * MOST_NEW_WEIGHTS]
    found = [((count,), replace(conv, groups=count).seconds(cost)) for count in counts]
    return Site([node], conv.seconds(cost), dict(sorted(found, key=lambda pair: pair[1])))


@family("NF721", "Conv", "merges narrow groups into wider ones, for speed", _find)
def merged_groups(new: Attempt, variant: Variant) -> ir.Value:
    """A compiler runs each group as a Conv of its own, or all of them as one dense Conv. Groups as
    wide as the chip can be faster than both. Each filter gets zeros for the channels of the groups
    that join its own. It is made only where the compiler's figures favour it."""
    (groups,), conv = variant, Convolution.of(new.node)
    weights, joined = need_constant(new.node.inputs[1]), conv.groups // groups
    filters = np.arange(conv.filters)
    wide = np.zeros((conv.filters, joined, *weights.shape[1:]), weights.dtype)
    wide[filters, filters // (conv.filters // conv.groups) % joined] = weights
    wide = wide.reshape(conv.filters, -1, *conv.kernel)
    attributes = {**new.node.attributes, "group": groups}
    return new.op("Conv", new.x, wide, *given(new.node.inputs[2:]), **attributes)
