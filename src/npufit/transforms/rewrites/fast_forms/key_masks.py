"""An attention whose scores or weights are multiplied by a mask of its keys."""

from dataclasses import dataclass

import onnx_ir as ir

from npufit.graph.declined import need, need_shape
from npufit.graph.queries import given, is_constant, made_by, read_by, sole_consumer
from npufit.graph.work import value_count
from npufit.profiles.cost import CostModel
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.fast_forms.family import Site, Variant, family, moving_seconds


@dataclass(frozen=True)
class _Masked:
    """A Mul by one number for each key, and the MatMul before or behind it."""

    mul: ir.Node
    data: ir.Value
    mask: ir.Value
    product: ir.Node


def _find(node: ir.Node, cost: CostModel) -> Site:
    found = [*filter(None, _around(node))]
    need(found, "no mask of the keys multiplies its scores or its weights")
    nodes = [node, *(own for masked in found for own in (masked.mul, masked.product))]
    return Site(nodes, moving_seconds([masked.mul for masked in found], cost), {(): 0.0})


def _around(softmax: ir.Node) -> tuple[_Masked | None, _Masked | None]:
    """That of the scores, and that of the weights."""
    scores, before, behind = given(softmax.inputs)[0], None, None
    terms = given(add.inputs) if (add := made_by(scores, "Add")) else [scores]
    for term in filter(sole_consumer, terms):
        if (mul := made_by(term, "Mul")) and (operands := _operands(mul)):
            product = made_by(operands[0], "MatMul")
            if product and sole_consumer(operands[0]) and _has_two_tensors(product):
                before = _Masked(mul, *operands, product)
    if (mul := read_by(softmax.outputs[0], "Mul")) and (operands := _operands(mul)):
        product = read_by(mul.outputs[0], "MatMul")
        if product and product.inputs[1] is not mul.outputs[0] and _has_two_tensors(product):
            behind = _Masked(mul, *operands, product)
    return before, behind


def _operands(mul: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    mask, data = sorted(given(mul.inputs), key=value_count)
    shape = need_shape(mul.outputs[0])
    by_key = need_shape(mask)[-2:] == (1, shape[-1]) and not is_constant(mask)
    return (data, mask) if by_key and need_shape(data) == shape else None


def _has_two_tensors(product: ir.Node) -> bool:
    return all(not is_constant(v) and len(need_shape(v)) > 1 for v in given(product.inputs))


@family("NF728", "Softmax", "masks the keys and the values, for speed", _find, drops_layers=True)
def mask_on_keys(new: Attempt, variant: Variant) -> dict[ir.Value, ir.Value]:
    """A factor for each key gives the same result on the keys as on the scores, and the same on the
    values as on the weights. Nothing then stands between the Softmax and its two products but a
    sum, so a compiler can make one layer of them. It is made only where the compiler's figures
    favour it."""
    (before, behind), scores = _around(new.node), new.x
    need(before or behind, "no mask of the keys multiplies its scores or its weights")
    if before:
        queries, keys = before.product.inputs
        masked = new.op("MatMul", queries, new.op("Mul", keys, before.mask))
        if add := made_by(scores, "Add"):
            terms = (masked if term is before.mul.outputs[0] else term for term in add.inputs)
            masked = new.op("Add", *terms)
        scores = masked
    weights = new.again(new.node, scores)
    if not behind:
        return {new.node.outputs[0]: weights}
    *first, _, count = need_shape(behind.mask)
    values = new.op("Mul", behind.product.inputs[1], new.reshape(behind.mask, [*first, count, 1]))
    return {behind.product.outputs[0]: new.op("MatMul", weights, values)}
