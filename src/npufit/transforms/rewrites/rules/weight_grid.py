"""Small fixed weights, put on int8's steps."""

import onnx_ir as ir

from npufit.analysis.weight_grid import offset_to_the_grid
from npufit.codes import OFF_THE_GRID
from npufit.graph.declined import need, need_constant
from npufit.graph.queries import given
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule


@rule("NF598", "Conv MatMul", "moves its weights onto int8's steps", asked_by=(OFF_THE_GRID,))
def weights_on_the_grid(new: Attempt) -> ir.Value:
    """A Softmax sums to 1, so a number can go from each weight into the bias. A box's bins 0 to 15
    become -7.0625 to 7.9375, which int8 holds exactly in steps of 1/16."""
    node = new.node
    offset = need(offset_to_the_grid(node), "it weighs no bins, or int8 holds its weights")
    weights = new.weights(need_constant(node.inputs[1]) - offset)
    shares = _from_the_scores(new, new.x)
    if node.op_type == "MatMul":
        return new.op("Add", new.op("MatMul", shares, weights), offset)
    bias = new.weights([offset]) + sum(map(need_constant, given(node.inputs[2:])))
    return new.op("Conv", shares, weights, bias, **node.attributes)


def _from_the_scores(new: Attempt, value: ir.Value) -> ir.Value:
    """The two forms are equal only together with the Softmax, so the draft has that too."""
    node = need(value.producer(), "no Softmax comes before it")
    source = given(node.inputs)[0]
    return new.again(node, source if node.op_type == "Softmax" else _from_the_scores(new, source))
