"""What stands behind an attention's Softmax."""

import numpy as np
import onnx_ir as ir

from npufit.model.axes import axes_of
from npufit.model.declined import Declined, need, need_shape
from npufit.model.graph import constant, given, is_constant, made_by, sole_consumer
from npufit.profiles.patterns.others import SOFTMAX_OF_ONE
from npufit.rewrites.attempt import Attempt
from npufit.rewrites.rule import rule

_KEEP_VALUES = (
    "Concat",
    "Expand",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


@rule("NF580", "IsNaN", "drops the guard, as no row can be all -inf")
def drop_nan_guard(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Where(IsNaN(y), 0, y) behind a Softmax matters only where a whole row of scores is -inf.
    It goes where the scores are a matrix product plus masks whose values are all finite, or a
    constant mask that leaves a value in each row."""
    weights, where = new.x, sole_consumer(new.node.outputs[0])
    softmax = made_by(weights, "Softmax")
    if (
        softmax is None
        or where is None
        or where.op_type != "Where"
        or where.inputs[2] is not weights
    ):
        raise Declined("it is no guard of a Softmax")
    need(need_shape(where.outputs[0]) == need_shape(weights), "the guard broadcasts")
    last = axes_of(softmax) == (len(need_shape(weights)) - 1,)
    terms = _terms(given(softmax.inputs)[0])
    fixed = [array for term in terms if (array := constant(term)) is not None]
    need(all(_finite(term) for term in terms if not is_constant(term)), "a row can be all -inf")
    mask = np.isfinite(np.atleast_1d(sum(fixed)))
    need(mask.any(axis=-1).all() if last else mask.all(), "a row is all -inf")
    return {where.outputs[0]: weights}


@rule("NF506", "Softmax", "keeps the attention in separate layers with a Relu")
def keep_apart(new: Attempt) -> ir.Value:
    """A Relu changes no probability, and keeps a compiler from merging the Softmax with the
    product after it."""
    after = sole_consumer(new.node.outputs[0])
    need(after and after.op_type == "MatMul", "no product follows")
    return new.op("Relu", new.op("Softmax", new.x, **new.node.attributes))


def _terms(scores: ir.Value) -> list[ir.Value]:
    addition = made_by(scores, "Add")
    return (
        [term for each in given(addition.inputs) for term in _terms(each)] if addition else [scores]
    )


def _finite(value: ir.Value) -> bool:
    """Whether it is built from matrix products, flags and finite constants alone."""
    if (fixed := constant(value)) is not None:
        return bool(np.isfinite(fixed).all())
    if made_by(value, "Einsum", "MatMul") or not (value.dtype and value.dtype.is_floating_point()):
        return True
    node = made_by(
        value, "Abs", "Add", "Cast", "Clip", "Gather", "Mul", "Sub", "Where", *_KEEP_VALUES
    )
    if (division := made_by(value, "Div")) and (
        divisor := constant(division.inputs[1])
    ) is not None:
        node = division if divisor.all() else None
    return node is not None and all(map(_finite, given(node.inputs)))


@rule("NF500", "Softmax", "writes the ones that it gives", asked_by=(SOFTMAX_OF_ONE,))
def ones(new: Attempt) -> ir.Value:
    """A single value has all of the probability. A Clip from 1 to 1 says so, and keeps the layers
    before it in the model."""
    (axis,) = axes_of(new.node) or (0,)
    need(new.output_shape[axis] == 1, "its axis holds several values")
    return new.op("Clip", new.floats(new.x), 1.0, 1.0)
