"""Squares kept within fp16's range."""

import math
from itertools import pairwise

import onnx_ir as ir

from npufit.analysis.fills import FP16_LARGEST
from npufit.analysis.floors import squared
from npufit.codes import OVERFLOW
from npufit.graph.declined import need, need_constant
from npufit.graph.queries import read_by
from npufit.profiles.overflow import peak
from npufit.tensors.spec import Array
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.in_range import InRange
from npufit.transforms.rewrites.rule import rule

# Room for data twice as large as the samples, and so for squares four times as large.
_HEADROOM = 4


@rule("NF589", "Mul Pow ReduceL2", "divides each row by its own size first", asked_by=(OVERFLOW,))
def rescale_rows(new: Attempt) -> dict[ir.Value, ir.Value]:
    """In sqrt(mean(x x) + e) and in ReduceL2, each row is divided by a multiple of its mean size,
    and the root is multiplied by that again. So no row leaves fp16's range, loud or quiet."""
    in_range = InRange(new)
    if new.node.op_type == "ReduceL2":
        return {new.node.outputs[0]: new.chain("Mul", in_range.row_root([new.x], new.node))}
    root = _to_the_root(new)[-1].outputs[0]
    result = in_range.precise(root)
    need(result is not root, "it sums no rows, or they are too long")
    return {root: result}


def _to_the_root(new: Attempt) -> list[ir.Node]:
    need(squared(new.node.outputs[0]) is new.x, "it is no square")
    chain = [new.node]
    while chain[-1].op_type != "Sqrt":
        following = read_by(chain[-1].outputs[0], "Add", "ReduceMean", "ReduceSum", "Sqrt")
        chain.append(need(following, "no root follows"))
    return chain


def _offset(before: ir.Node, addition: ir.Node) -> Array:
    return need_constant(addition.inputs[1 - addition.inputs.index(before.outputs[0])])


@rule(
    "NF590",
    "Mul Pow",
    "scales it down before the square, and up after the root",
    asked_by=(OVERFLOW,),
)
def rescale_square(new: Attempt) -> dict[ir.Value, ir.Value]:
    """In sqrt(mean(x x) + e), as normalisations have it, x is divided by a power of two, e by its
    square, and the root is multiplied by it again. Powers of two round nothing."""
    x, chain = new.x, _to_the_root(new)
    reached = max(peak(node.outputs[0], new.ranges) for node in chain)
    need(FP16_LARGEST < reached < math.inf, "it stays in range")
    factor = 2.0 ** math.ceil(math.log2(_HEADROOM * reached / FP16_LARGEST) / 2)
    result = new.op("Mul", x, 1 / factor)
    result = new.op("Mul", result, result)
    for before, node in pairwise(chain):
        if node.op_type == "Add":
            result = new.op("Add", result, new.weights(_offset(before, node) / factor**2))
        else:
            result = new.again(node, result)
    return {chain[-1].outputs[0]: new.op("Mul", result, factor)}
