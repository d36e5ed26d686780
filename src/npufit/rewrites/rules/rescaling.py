"""Squares kept within fp16's range."""

import math
from itertools import pairwise

import numpy as np
import onnx_ir as ir

from npufit.model.axes import axes_of
from npufit.model.declined import Declined, need, need_constant, need_shape
from npufit.model.graph import sole_consumer
from npufit.profiles.overflow import FP16_LARGEST, OVERFLOW, peak
from npufit.rewrites.attempt import Attempt
from npufit.rewrites.rule import rule
from npufit.tensors.spec import Array

# Room for data twice as large as the samples, and so for squares four times as large.
_HEADROOM = 4
# A scaled row's sum of sizes. Its sum of squares is then in range, and a long row's squares too.
_SUM_OF_SIZES, _LONGEST_ROW, _LEAST_SCALE = 128.0, 8192, 1e-4


@rule("NF589", "Mul Pow ReduceL2", "divides each row by its own size first", asked_by=(OVERFLOW,))
def rescale_rows(new: Attempt) -> dict[ir.Value, ir.Value]:
    """In sqrt(mean(x x) + e) and in ReduceL2, each row is divided by a multiple of its mean size,
    and the root is multiplied by that again. So no row leaves fp16's range, loud or quiet."""
    x, is_norm = new.x, new.node.op_type == "ReduceL2"
    chain = [new.node] if is_norm else _to_the_root(new)
    total, kinds = chain[not is_norm], [each.op_type for each in chain[2:]]
    plain = total.op_type.startswith("Reduce") and kinds in (["Sqrt"], ["Add", "Sqrt"])
    need(is_norm or plain, "it sums no rows")
    axes = axes_of(total) or ()
    length = math.prod(need_shape(x)[axis] for axis in axes)
    need(axes and length <= _LONGEST_ROW, "its rows are too long")
    offset = _offset(total, chain[2]) if "Add" in kinds else np.zeros(())
    need(offset.size == 1 and offset.item() >= 0, "it adds no small number")
    least = max(math.sqrt(offset.item()), _LEAST_SCALE)
    size = new.op("ReduceMean", new.op("Abs", x), axes)
    scale = new.op("Add", new.op("Mul", size, length / _SUM_OF_SIZES), least)
    scaled = new.op("Div", x, scale)
    result = new.op("ReduceSum" if is_norm else total.op_type, new.op("Mul", scaled, scaled), axes)
    if offset.item():
        root = math.sqrt(offset.item())
        share = new.op("Div", new.op("Clip", scale, root, root), scale)
        result = new.op("Add", result, new.op("Mul", share, share))
    last = chain[-1].outputs[0]
    return {last: new.reshape(new.op("Mul", new.op("Sqrt", result), scale), need_shape(last))}


def _to_the_root(new: Attempt) -> list[ir.Node]:
    node, second = new.node, new.node.inputs[1]
    squares = second is new.x if node.op_type == "Mul" else np.array_equiv(need_constant(second), 2)
    need(squares, "it is no square")
    chain = [node]
    while chain[-1].op_type != "Sqrt":
        following = sole_consumer(chain[-1].outputs[0])
        if following is None or following.op_type not in ("Add", "ReduceMean", "ReduceSum", "Sqrt"):
            raise Declined("no root follows")
        chain.append(following)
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
    reached = max(peak(each.outputs[0], new.ranges) for each in chain)
    need(FP16_LARGEST < reached < math.inf, "it stays in range")
    factor = 2.0 ** math.ceil(math.log2(_HEADROOM * reached / FP16_LARGEST) / 2)
    result = new.op("Mul", x, 1 / factor)
    result = new.op("Mul", result, result)
    for before, each in pairwise(chain):
        if each.op_type == "Add":
            result = new.op("Add", result, new.weights(_offset(before, each) / factor**2))
        else:
            result = new.op(each.op_type, result, *each.inputs[1:], **each.attributes)
    return {chain[-1].outputs[0]: new.op("Mul", result, factor)}
