"""A sum that is joined with one of its own terms, as at the end of a YOLO block."""

import numpy as np
import onnx_ir as ir

from npufit.graph.axes import axes_of
from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.queries import attribute, given, made_by, sole_consumer
from npufit.profiles.cost import CostModel
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.fast_forms.family import Site, Variant, family, moving_seconds


def _find(node: ir.Node, cost: CostModel) -> Site:
    concat, add, _, _ = _shortcut(node)
    return Site([add, concat, node], moving_seconds([add], cost), {(): 0.0})


def _shortcut(conv: ir.Node) -> tuple[ir.Node, ir.Node, ir.Value, ir.Value]:
    """The Concat, the Add, its term that is joined too, and its other term."""
    concat = need(made_by(conv.inputs[0], "Concat"), "it reads no Concat")
    need(axes_of(concat) == (1,) and sole_consumer(concat.outputs[0]), "others need the Concat")
    need(attribute(conv, "group", 1) == 1, "it has groups")
    need_constant(conv.inputs[1])
    for value in (joined := given(concat.inputs)):
        if (add := made_by(value, "Add")) and sole_consumer(value) and joined.count(value) == 1:
            other, shared = sorted(given(add.inputs), key=joined.__contains__)
            if shared in joined and need_shape(other) == need_shape(shared):
                return concat, add, shared, other
    raise Declined("no sum is joined with one of its terms")


@family(
    "NF724",
    "Conv",
    "adds a shortcut in its weights, for speed",
    _find,
    drops_layers=True,
    does_less=True,
)
def shortcut_in_weights(new: Attempt, variant: Variant) -> ir.Value:
    """A Conv that reads both a and a + b can read a and b instead, if the weights of the sum are
    added to those of a. The Add then goes, and so does its rounding."""
    concat, add, shared, other = _shortcut(new.node)
    joined = given(concat.inputs)
    ends = np.cumsum([need_shape(value)[1] for value in joined])
    blocks = np.split(need_constant(new.node.inputs[1]), ends[:-1], axis=1)
    kept, summed = joined.index(shared), joined.index(add.outputs[0])
    blocks[kept], joined[summed] = blocks[kept] + blocks[summed], other
    inputs = new.op("Concat", *joined, axis=1), np.concatenate(blocks, axis=1)
    return new.op("Conv", *inputs, *given(new.node.inputs[2:]), **new.node.attributes)
