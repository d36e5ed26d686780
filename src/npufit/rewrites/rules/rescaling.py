"""Squares kept within fp16's range."""

import math
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from npufit.model.declined import Declined, need, need_constant
from npufit.model.graph import sole_consumer
from npufit.profiles.overflow import FP16_LARGEST, OVERFLOW, peak
from npufit.rewrites.attempt import Attempt
from npufit.rewrites.rule import rule

# Room for data twice as large as the samples, and so for squares four times as large.
_HEADROOM = 4


@rule(
    "NF590",
    "Mul Pow",
    "scales it down before the square, and up after the root",
    asked_by=(OVERFLOW,),
)
def rescale_square(new: Attempt) -> dict[ir.Value, ir.Value]:
    """In sqrt(mean(x x) + e), as normalisations have it, x is divided by a power of two, e by its
    square, and the root is multiplied by it again. Powers of two round nothing."""
    node, x = new.node, new.x
    second = node.inputs[1]
    squares = second is x if node.op_type == "Mul" else np.array_equiv(need_constant(second), 2)
    need(squares, "it is no square")
    chain = [node]
    while chain[-1].op_type != "Sqrt":
        following = sole_consumer(chain[-1].outputs[0])
        if following is None or following.op_type not in ("Add", "ReduceMean", "ReduceSum", "Sqrt"):
            raise Declined("no root follows")
        chain.append(following)
    reached = max(peak(each.outputs[0], new.ranges) for each in chain)
    need(FP16_LARGEST < reached < math.inf, "it stays in range")
    factor = 2.0 ** math.ceil(math.log2(_HEADROOM * reached / FP16_LARGEST) / 2)
    result = new.op("Mul", x, 1 / factor)
    result = new.op("Mul", result, result)
    for before, each in pairwise(chain):
        if each.op_type == "Add":
            offset = need_constant(each.inputs[1 - each.inputs.index(before.outputs[0])])
            result = new.op("Add", result, new.weights(offset / factor**2))
        else:
            result = new.op(each.op_type, result, *each.inputs[1:], **each.attributes)
    return {chain[-1].outputs[0]: new.op("Mul", result, factor)}
