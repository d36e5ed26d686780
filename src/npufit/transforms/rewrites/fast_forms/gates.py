"""A gated tensor that is added to itself, as in a residual squeeze-and-excitation block."""

import onnx_ir as ir

from npufit.graph.declined import Declined, need_shape
from npufit.graph.queries import given, is_float, made_by, sole_consumer
from npufit.graph.work import value_count
from npufit.profiles.cost import CostModel
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.fast_forms.family import Site, Variant, family, moving_seconds

# Their results lie between 0 and 1, so adding 1 doubles int8's step at most.
_GATES = ("HardSigmoid", "Sigmoid")


def _find(node: ir.Node, cost: CostModel) -> Site:
    product, _, _ = _gated(node)
    return Site([product, node], moving_seconds([node], cost), {(): 0.0})


def _gated(add: ir.Node) -> tuple[ir.Node, ir.Value, ir.Value]:
    """The Mul, the tensor and its gate."""
    terms = given(add.inputs)
    for data, gated in (terms, terms[::-1]):
        product = made_by(gated, "Mul")
        if product and sole_consumer(gated) and data in product.inputs and is_float(data):
            gate = min(given(product.inputs), key=lambda value: value is data)
            is_small = value_count(gate) < value_count(data) and need_shape(gate)
            if made_by(gate, *_GATES) and is_small:
                return product, data, gate
    raise Declined("no tensor is added to its own product with a small gate")


@family("NF727", "Add", "adds 1 to the gate, for speed", _find, drops_layers=True, does_less=True)
def one_in_the_gate(new: Attempt, variant: Variant) -> ir.Value:
    """x + x * gate is x * (1 + gate). The sum is then over the gate's few values, not over the
    whole tensor."""
    _, data, gate = _gated(new.node)
    return new.op("Mul", data, new.op("Add", new.weights(1), gate))
