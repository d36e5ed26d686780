"""A product that passes fp16's range on its way to a normalisation."""

import math
from functools import cache

import onnx_ir as ir

from npufit.analysis.fills import FP16_LARGEST
from npufit.analysis.floors import SPREADS
from npufit.codes import OVERFLOW
from npufit.graph.declined import need
from npufit.graph.queries import attribute, constant, given, is_constant, sole_consumer
from npufit.profiles.overflow import peak
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

_PRODUCTS, _SUMS = ("Conv", "Gemm", "MatMul"), ("Add", "Sub")
_HEADROOM = 4


@rule(
    "NF599",
    " ".join((*_PRODUCTS, *_SUMS)),
    "scales it down, up to the normalisations after it",
    asked_by=(OVERFLOW,),
)
def quieter_before_norms(new: Attempt) -> dict[ir.Value, ir.Value]:
    """A LayerNormalization gives the same for an input that is divided by a power of two, if its
    epsilon is divided by the square. So the weights are divided, and all that is added to the
    product on the way."""
    loud, norms = _up_to_the_norms(new.node.outputs[0])
    reached = max(peak(value, new.ranges) for value in loud)
    need(FP16_LARGEST < reached < math.inf, "it stays in range")
    factor = 2.0 ** math.ceil(math.log2(_HEADROOM * reached / FP16_LARGEST))

    @cache
    def quieter(value: ir.Value) -> ir.Value:
        if (fixed := constant(value)) is not None:
            return new.constant(new.weights(fixed / factor))
        node = value.producer()
        if node and (value in loud or sole_consumer(value)):
            first, *rest = given(node.inputs)
            if node.op_type in _SUMS:
                return new.op(node.op_type, *map(quieter, (first, *rest)))
            if node.op_type in SPREADS:
                return new.again(node, quieter(first))
            if node.op_type in _PRODUCTS and all(map(is_constant, rest)):
                return new.op(node.op_type, first, *map(quieter, rest), **node.attributes)
        need(peak(value, new.ranges) <= FP16_LARGEST, "no weights can take the factor")
        return new.op("Mul", value, 1 / factor)

    for value in loud:  # in this order, a deep model needs no deep recursion
        quieter(value)
    results = {}
    for norm in norms:
        first, *rest = given(norm.inputs)
        own = {**norm.attributes, "epsilon": attribute(norm, "epsilon", 1e-5) / factor**2}
        results[norm.outputs[0]] = new.op(norm.op_type, quieter(first), *rest, **own)
    return results


def _up_to_the_norms(start: ir.Value) -> tuple[list[ir.Value], list[ir.Node]]:
    loud, norms = [start], []
    for value in loud:
        need(not value.is_graph_output(), "it reaches an output")
        for node, place in value.uses():
            if node.graph is None:  # a draft
                continue
            if node.op_type == "LayerNormalization":
                need(not place and len(given(node.outputs)) == 1, "its own size counts")
                norms.append(node)
            else:
                need(node.op_type in (*_SUMS, *SPREADS), "its own size counts")
                loud += [node.outputs[0]] * (node.outputs[0] not in loud)
    return loud, need(norms, "no normalisation follows")
