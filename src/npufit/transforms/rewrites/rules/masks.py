"""Logic on flags, and work on small integers, as arithmetic on floats."""

import onnx_ir as ir

from npufit.graph.declined import need
from npufit.graph.queries import COMPARISONS, given, is_constant, made_by
from npufit.graph.work import gathers_in_order
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.numbers import ARITHMETIC, LOGIC, Numbers, ramp
from npufit.transforms.rewrites.rule import rule

_OPERATORS = (*COMPARISONS, *LOGIC, "Cast", "GatherND")


@rule(
    "NF581",
    " ".join((*_OPERATORS, *ARITHMETIC, "ArgMax")),
    "computes the mask or the positions in floats",
)
def integers_as_floats(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Logic, comparisons and sums of flags and small integers become Mul, Sub and Clip, up to the
    Cast, Where or Gather that uses them. That includes a mask from a probability and a threshold,
    and the ArgMax that finds a text's last token. Where it needs bounds on a mask, only `build`
    does it, and the bundle's domain holds them."""
    node, numbers = new.node, Numbers(new)
    first, result = given(node.inputs)[0], node.outputs[0]
    if result.dtype != ir.DataType.FLOAT:
        return numbers.replace_uses(result)
    need(node.op_type in ("Cast", "Where"), "it works on floats")
    results = {result: numbers.use(node)}
    same = any(cast.op_type == "Cast" and cast.inputs[0] is first for cast in new.nodes)
    need(node.op_type == "Where" or not same, "nothing before it can be computed in floats")
    return results


@rule("NF584", "Gather", "looks the rows up with two Convs")
def lookup_as_convs(new: Attempt) -> ir.Value:
    """For an embedding of up to 2,048 rows, as fp16 holds each such index. The first Conv compares
    an index with each row's number, and the second holds the table."""
    need(not is_constant(new.node.inputs[1]), "its indices are constant")
    need(is_constant(new.node.inputs[0]), "its table is not constant")
    return Numbers(new).use(new.node)


@rule("NF610", " ".join(_OPERATORS), "computes the mask with a steep Clip", exact=False)
def float_mask(new: Attempt) -> dict[ir.Value, ir.Value]:
    """A comparison of floats becomes a ramp from 0 to 1. It is exact unless the two sides differ
    by less than 6e-8, fp16's smallest number, and lies between 0 and 1 where they do."""
    need(new.node.outputs[0].dtype == ir.DataType.BOOL, "it makes no mask")
    return Numbers(new, floats=True).replace_uses(new.node.outputs[0])


@rule("NF582", "Not IsNaN Xor", "spells it with order comparisons")
def not_equal_by_order(new: Attempt) -> ir.Value:
    """a != b is not (a <= b and a >= b), which also holds for NaN. IsNaN is x != x, and Xor is
    written with And, Or and Not."""
    node = new.node
    if node.op_type == "Not":
        node = need(made_by(node.inputs[0], "Equal"), "it negates no Equal")
    a, b = given(node.inputs)[0], given(node.inputs)[-1]
    need(a.dtype not in (None, ir.DataType.STRING), "it compares no numbers")
    if a.dtype == ir.DataType.BOOL:
        return new.op("And", new.op("Or", a, b), new.op("Not", new.op("And", a, b)))
    return new.op("Not", new.op("And", new.op("LessOrEqual", a, b), new.op("GreaterOrEqual", a, b)))


@rule("NF611", "Sign", "computes it with a steep Clip", exact=False)
def sign_as_ramp(new: Attempt) -> ir.Value:
    """A ramp from -1 to 1, exact for magnitudes from 6e-8, fp16's smallest number."""
    return ramp(new, new.x, -1.0)


# Its code is below NF581's, so it is tried first: a chip that takes flags keeps them.
@rule("NF569", "GatherND", "reshapes it")
def gather_as_reshape(new: Attempt) -> ir.Value:
    """Exporters write an attention's mask with a GatherND that picks each value in its order."""
    need(gathers_in_order(new.node), "it picks or reorders")
    return new.reshape(given(new.node.inputs)[0], new.output_shape)
