"""Two products with a wide activation between them, as in a transformer's feed-forward part."""

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import given, is_constant, read_by
from npufit.profiles.cost import CostModel
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.fast_forms.columns import Columns
from npufit.transforms.rewrites.fast_forms.family import Site, Variant, family, moving_seconds

_COUNTS = (2, 3, 4)


def _find(node: ir.Node, cost: CostModel) -> Site:
    """A variant is the number of blocks. Fewer come first, as each one is a sum to round."""
    first, second = _pair(node)
    width = need_shape(first.result)[-1]
    need(0 < cost.longest_sum < width, "the chip sums it in one pass")
    variants: dict[Variant, float] = {(count,): 0.0 for count in _COUNTS if width % count == 0}
    return Site([*first.nodes, *second], moving_seconds(second[:1], cost), variants)


def _pair(node: ir.Node) -> tuple[Columns, list[ir.Node]]:
    """The first layer; and the second product, with the Add of its bias if it has one."""
    first = Columns.of(node)
    second = Columns.of(need(read_by(first.result, "MatMul"), "no second product follows")).nodes[0]
    add = read_by(second.outputs[0], "Add")
    return first, [second, add] if add and any(map(is_constant, add.inputs)) else [second]


@family("NF725", "MatMul", "computes its columns in blocks, for speed", _find, floats_only=True)
def hidden_blocks(new: Attempt, variant: Variant) -> dict[ir.Value, ir.Value]:
    """A compiler that cannot sum a wide tensor in one pass first copies it into blocks. Here the
    product before it makes those blocks, so nothing is copied. It is made only in floats, and only
    where the compiler's figures favour it."""
    first, second = _pair(new.node)
    weights = need_constant(second[0].inputs[1])
    terms = [
        new.op("MatMul", first.only(new, block), weights[block])
        for block in np.split(np.arange(len(weights)), variant[0])
    ]
    for bias in filter(is_constant, given(second[-1].inputs) if second[1:] else ()):
        terms[0] = new.op("Add", terms[0], bias)
    return {second[-1].outputs[0]: new.chain("Add", terms)}
