"""Logic on flags as arithmetic on zeros and ones."""

import math
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from npufit.model.declined import Declined, need, need_constant, need_shape
from npufit.model.graph import attribute, constant, given, is_constant, made_by
from npufit.profiles.overflow import FP16_LARGEST
from npufit.rewrites.attempt import Attempt
from npufit.rewrites.rule import rule
from npufit.tensors.spec import Array

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LOGIC = ("And", "Not", "Or", "Xor")
_MOVES = ("Expand", "Flatten", "GatherND", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_OPERATORS = " ".join((*_COMPARISONS, *_LOGIC, "Cast", "GatherND"))
# fp16 holds every integer up to here.
_EXACT_INTEGERS = 2047
# Twice this gain takes fp16's smallest number to 1.
_GAIN = 4096.0


@rule("NF581", _OPERATORS, "computes the mask with zeros and ones")
def integer_mask(new: Attempt) -> dict[ir.Value, ir.Value]:
    """And, Or, Not and comparisons of integers with a constant become Mul, Sub and Clip, up to
    the Cast or Where that uses the mask."""
    return _Arithmetic(new, floats=False).replace_uses()


@rule("NF610", _OPERATORS, "computes the mask with a steep Clip", exact=False)
def float_mask(new: Attempt) -> dict[ir.Value, ir.Value]:
    """A comparison of floats becomes a ramp from 0 to 1. It is exact unless the two sides differ
    by less than 6e-8, fp16's smallest number, and lies between 0 and 1 where they do."""
    return _Arithmetic(new, floats=True).replace_uses()


@rule("NF582", "Not IsNaN Xor", "spells it with order comparisons")
def not_equal_by_order(new: Attempt) -> ir.Value:
    """a != b is not (a <= b and a >= b), which also holds for NaN. IsNaN is x != x, and Xor is
    written with And, Or and Not."""
    node = made_by(new.node.inputs[0], "Equal") if new.node.op_type == "Not" else new.node
    if node is None:
        raise Declined("it negates no Equal")
    a, b = given(node.inputs)[0], given(node.inputs)[-1]
    need(a.dtype not in (None, ir.DataType.STRING), "it compares no numbers")
    if a.dtype == ir.DataType.BOOL:
        return new.op("And", new.op("Or", a, b), new.op("Not", new.op("And", a, b)))
    return new.op("Not", new.op("And", new.op("LessOrEqual", a, b), new.op("GreaterOrEqual", a, b)))


@rule("NF611", "Sign", "computes it with a steep Clip", exact=False)
def sign_as_ramp(new: Attempt) -> ir.Value:
    """A ramp from -1 to 1, exact for magnitudes from 6e-8, fp16's smallest number."""
    return _ramp(new, new.x, -1.0)


def _ramp(new: Attempt, x: ir.Value, low: float) -> ir.Value:
    x = new.op("Clip", x, low, 1.0)
    for _ in range(2):
        x = new.op("Clip", new.op("Mul", x, _GAIN), low, 1.0)
    return x


def _stays_finite(constants: Array) -> bool:
    """In fp16 too. Compilers know float32's extremes as masks, and put moderate values there."""
    sizes = np.abs(constants)
    return bool(((sizes <= FP16_LARGEST) | (sizes == np.finfo(np.float32).max)).all())


class _Arithmetic:
    def __init__(self, new: Attempt, *, floats: bool) -> None:
        self._new, self._floats = new, floats
        self._numbers: dict[ir.Value, ir.Value] = {}

    def replace_uses(self) -> dict[ir.Value, ir.Value]:
        flags, results = [self._new.node.outputs[0]], {}
        need(flags[0].dtype == ir.DataType.BOOL, "it makes no mask")
        for flag in flags:
            need(not flag.is_graph_output(), "the mask is an output")
            for node in flag.consumers():
                output = node.outputs[0]
                if node.op_type in (*_LOGIC, *_MOVES):
                    flags += [output] if output not in flags else []
                elif output not in results:
                    need(output.dtype == ir.DataType.FLOAT, "the mask is used for integers")
                    results[output] = self._use(node)
        return results

    def _use(self, node: ir.Node) -> ir.Value:
        need(node.op_type in ("Cast", "Where"), "the mask has another use")
        new, (flag, *branches) = self._new, given(node.inputs)
        if node.op_type == "Cast":
            return self._number(flag)
        terms = []
        for branch, chosen in zip(branches, (True, False), strict=True):
            # Zero times infinity is NaN, and a branch of data may hold one just where it is unused.
            fixed = constant(branch)
            bounded = self._floats and math.isfinite(
                sum(new.ranges.get(branch.name or "", [math.inf]))
            )
            need(bounded if fixed is None else _stays_finite(fixed), "a branch may be infinite")
            if fixed is None or fixed.any():
                gate = self._number(flag) if chosen else self._not(self._number(flag))
                terms.append(new.op("Mul", gate, branch))
        need(terms, "both branches are zero")
        result = reduce(partial(new.op, "Add"), terms)
        need(need_shape(result) == need_shape(node.outputs[0]), "a branch of zeros broadcasts")
        return result

    def _not(self, number: ir.Value) -> ir.Value:
        return self._new.op("Add", self._new.op("Mul", number, -1.0), 1.0)

    def _number(self, flag: ir.Value) -> ir.Value:
        if flag not in self._numbers:
            self._numbers[flag] = self._convert(flag)
        return self._numbers[flag]

    def _convert(self, flag: ir.Value) -> ir.Value:
        new = self._new
        if (fixed := constant(flag)) is not None:
            return new.constant(fixed.astype(np.float32))
        node = made_by(flag, "Cast", *_COMPARISONS, *_LOGIC, *_MOVES)
        if node is None:
            return new.op("Cast", flag, to=ir.DataType.FLOAT)
        first, *rest = given(node.inputs)
        if node.op_type == "Cast":
            return self._positive(new.op("Abs", self._operand(first)), first)
        if node.op_type in _COMPARISONS:
            return self._compare(node.op_type, first, rest[0])
        if node.op_type == "GatherND":
            return new.reshape(self._number(_gathered_in_order(node)), need_shape(flag))
        if node.op_type in _MOVES:
            return new.op(node.op_type, self._number(first), *node.inputs[1:], **node.attributes)
        if node.op_type == "Not":
            return self._not(self._number(first))
        a, b = self._number(first), self._number(rest[0])
        if node.op_type == "Or":
            return new.op("Clip", new.op("Add", a, b), 0.0, 1.0)
        return new.op("Mul", a, b) if node.op_type == "And" else new.op("Abs", new.op("Sub", a, b))

    def _operand(self, value: ir.Value) -> ir.Value:
        if value.dtype == ir.DataType.FLOAT:
            need(self._floats, "it compares floats")
            return value
        need(value.dtype and not value.dtype.is_floating_point(), "it compares other floats")
        if (fixed := constant(value)) is not None:
            need(np.abs(fixed).max() <= _EXACT_INTEGERS, "fp16 does not hold the constant")
            return self._new.constant(fixed.astype(np.float32))
        return self._new.op("Cast", value, to=ir.DataType.FLOAT)

    def _positive(self, difference: ir.Value, of: ir.Value) -> ir.Value:
        if of.dtype == ir.DataType.FLOAT:
            return _ramp(self._new, difference, 0.0)
        return self._new.op("Clip", difference, 0.0, 1.0)

    def _compare(self, operator: str, a: ir.Value, b: ir.Value) -> ir.Value:
        new = self._new
        need(
            a.dtype == ir.DataType.FLOAT or is_constant(a) or is_constant(b), "fp16 may round both"
        )
        difference = new.op("Sub", self._operand(a), self._operand(b))
        if operator == "Equal":
            difference = new.op("Abs", difference)
        elif operator in ("Less", "GreaterOrEqual"):
            difference = new.op("Mul", difference, -1.0)
        result = self._positive(difference, a)
        return result if operator in ("Greater", "Less") else self._not(result)


def _gathered_in_order(node: ir.Node) -> ir.Value:
    """The input of a GatherND that is only a Reshape, as exporters write for attention masks."""
    data, indices = given(node.inputs)[0], need_constant(node.inputs[1])
    places = np.argwhere(np.ones(need_shape(data), bool))
    plain = not attribute(node, "batch_dims") and indices.shape[-1] == places.shape[-1]
    need(plain and np.array_equal(indices.reshape(-1, places.shape[-1]), places), "it reorders")
    return data
