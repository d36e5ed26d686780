"""Arithmetic in operators that an NPU has."""

import math

import numpy as np
import onnx_ir as ir

from npufit.codes import CPU_LAYER
from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.queries import constant, given, is_constant
from npufit.profiles.patterns.others import MERGED_ACTIVATION, TALL_BATCH
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

_MOST_POWER = 16


@rule("NF510", "Max Min", "bounds it with Clip")
def bound_as_clip(new: Attempt) -> ir.Value:
    """The larger or smaller of a tensor and one constant number is a Clip."""
    operands = sorted(given(new.node.inputs), key=is_constant)
    need(len(operands) == 2 and need_constant(operands[1]).size == 1, "no single bound")
    bound = float(need_constant(operands[1]).item())
    bounds = (bound, None) if new.node.op_type == "Max" else (None, bound)
    return new.reshape(new.op("Clip", new.floats(operands[0]), *bounds), new.output_shape)


@rule("NF511", "Min", "takes the Max of the negated values")
def min_as_max(new: Attempt) -> ir.Value:
    """min(a, b) = -max(-a, -b)."""
    negated = [new.negated(new.floats(value)) for value in given(new.node.inputs)]
    return new.negated(new.chain("Max", negated))


@rule("NF512", "Max Min", "writes it with Relu")
def bound_as_relu(new: Attempt) -> ir.Value:
    """Against a constant of moderate size, max(x, c) = relu(x - c) + c, and likewise min."""
    operands = sorted(given(new.node.inputs), key=is_constant)
    need(len(operands) == 2, "it has more than two operands")
    x, bound = new.floats(operands[0]), need_constant(operands[1])
    need(np.abs(bound).max() <= 8, "adding the constant would round the data away")
    if new.node.op_type == "Max":
        return new.op("Add", new.op("Relu", new.op("Sub", x, bound)), bound)
    return new.op("Add", new.negated(new.op("Relu", new.op("Sub", bound, x))), bound)


@rule("NF513", "Mean Sum", "adds the operands one by one")
def sum_as_add(new: Attempt) -> ir.Value:
    """Sum is a chain of Add, and Mean is that times 1/n."""
    operands = [new.floats(value) for value in given(new.node.inputs)]
    total = new.chain("Add", operands)
    return new.op("Mul", total, 1 / len(operands)) if new.node.op_type == "Mean" else total


@rule("NF514", "Div Reciprocal", "divides two tensors")
def constant_over_tensor(new: Attempt) -> ir.Value:
    """A chip may divide tensors only. Clipping x to [1, 1] makes a tensor of ones to divide."""
    *numerator, x = given(new.node.inputs)
    if not numerator:
        return _reciprocal(new, new.floats(x))
    factor = need_constant(numerator[0])
    if factor.size == 1 and need_shape(x) == new.output_shape:
        number = float(factor.item())
        return new.op("Div", new.op("Clip", new.floats(x), number, number), x)
    return new.op("Mul", _reciprocal(new, new.floats(x)), factor)


def _reciprocal(new: Attempt, x: ir.Value) -> ir.Value:
    return new.op("Div", new.op("Clip", x, 1.0, 1.0), x)


@rule("NF574", "Div", "divides two copies side by side", asked_by=(CPU_LAYER,))
def division_of_pairs(new: Attempt) -> ir.Value:
    """A chip may not divide images of one pixel. Each operand is joined to itself, and one half of
    the result is kept."""
    sizes = [size for size in new.output_shape if size > 1]
    need(len(sizes) <= 1 and not any(map(is_constant, new.node.inputs)), "it divides no vectors")
    operands = [new.floats(value) for value in given(new.node.inputs)]
    columns = [new.reshape(value, [1, math.prod(need_shape(value)), 1, 1]) for value in operands]
    result = new.op("Div", *(new.op("Concat", value, value, axis=3) for value in columns))
    return new.reshape(new.slice(result, 3, 0, 1), new.output_shape)


@rule("NF515", "Pow", "multiplies it out")
def power_as_product(new: Attempt) -> ir.Value:
    """A constant exponent that is a multiple of 1/4 becomes Mul, Sqrt and Div."""
    exponent = need_constant(new.node.inputs[1])
    need(exponent.size == 1, "it has several exponents")
    return new.reshape(power(new, new.x, float(exponent.item())), new.output_shape)


def power(new: Attempt, x: ir.Value, exponent: float) -> ir.Value:
    quarters = exponent * 4
    need(quarters.is_integer() and 0 < abs(quarters) <= 4 * _MOST_POWER, "not such an exponent")
    remaining, factors = abs(int(quarters)), []
    if remaining % 4:
        root = new.op("Sqrt", x)
        factors += [root] * (remaining >> 1 & 1) + ([new.op("Sqrt", root)] if remaining & 1 else [])
    for bit in range((remaining >> 2).bit_length()):
        x = new.op("Mul", x, x) if bit else x
        factors += [x] * (remaining >> 2 + bit & 1)
    result = new.chain("Mul", factors)
    return _reciprocal(new, result) if quarters < 0 else result


@rule("NF516", "Add Div Max Mul Sub", "computes it at rank 4")
def at_rank_four(new: Attempt) -> ir.Value:
    """The operands get leading axes of size 1, as a chip may have an operator for images only."""
    need(len(new.output_shape) < 4, "its rank is 4 or more")

    def as_image(value: ir.Value) -> ir.Value:
        shape = (1, 1, 1, *need_shape(new.floats(value)))[-4:]
        fixed = constant(value)
        return new.reshape(value, shape) if fixed is None else new.constant(fixed.reshape(shape))

    need(all(map(need_shape, given(new.node.inputs))), "an operand is a scalar")
    result = new.op(new.node.op_type, *map(as_image, given(new.node.inputs)))
    return new.reshape(result, new.output_shape)


@rule("NF578", "Add Sub", "separates the shift from the scale", asked_by=(TALL_BATCH,))
def shift_apart(new: Attempt) -> ir.Value:
    """A LeakyRelu of slope 1 keeps a compiler from making one layer of the two."""
    operands = given(new.node.inputs)
    need(any(map(is_constant, operands)), "it adds no constant")
    fenced = [
        v if is_constant(v) else new.op("LeakyRelu", new.floats(v), alpha=1.0) for v in operands
    ]
    return new.op(new.node.op_type, *fenced)


@rule("NF592", "Sigmoid Tanh", "separates it from the product", asked_by=(MERGED_ACTIVATION,))
def activation_apart(new: Attempt) -> ir.Value:
    """A LeakyRelu of slope 1 keeps a compiler from merging the two, which would be less precise."""
    return new.op(new.node.op_type, new.op("LeakyRelu", new.floats(new.x), alpha=1.0))


@rule("NF517", "Neg", "multiplies by -1")
def negation_as_product(new: Attempt) -> ir.Value:
    """-x = -1 x."""
    return new.negated(new.x)


@rule("NF518", "Expand", "leaves the copying to broadcasting")
def expand_by_broadcasting(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Add, Sub, Mul and Div broadcast by themselves where the other operand has the full shape."""
    expanded, results = new.node.outputs[0], {}
    need(not expanded.is_graph_output(), "it ends the model")
    x = new.reshape(
        new.x, (*[1] * len(new.output_shape), *need_shape(new.x))[-len(new.output_shape) :]
    )
    for reader in [node for node in expanded.consumers() if node.graph is not None]:
        need(reader.op_type in ("Add", "Div", "Mul", "Sub"), "another operator reads it")
        result = new.op(
            reader.op_type, *(x if value is expanded else value for value in reader.inputs)
        )
        need(need_shape(result) == need_shape(reader.outputs[0]), "the result would be smaller")
        results[reader.outputs[0]] = result
    return results
