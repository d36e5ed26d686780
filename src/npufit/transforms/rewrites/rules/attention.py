"""What stands behind an attention's Softmax."""

import numpy as np
import onnx_ir as ir

from npufit.analysis.indices import Span
from npufit.analysis.integer_bounds import IntegerBounds
from npufit.analysis.rotary import swapped_halves
from npufit.graph.axes import axes_of
from npufit.graph.declined import Declined, need, need_constant, need_shape
from npufit.graph.queries import constant, given, is_constant, made_by, read_by
from npufit.profiles.patterns.others import SOFTMAX_OF_ONE
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.numbers import Numbers, is_finite
from npufit.transforms.rewrites.rule import rule

_LOWEST = float(np.finfo(np.float32).min)


class _AroundScores(IntegerBounds):
    """Beside a mask's numbers, those of a matrix product are as good as zero."""

    def of_result(self, node: ir.Node, value: ir.Value) -> Span:
        return (0, 0) if node.op_type in ("Einsum", "MatMul") else super().of_result(node, value)


@rule("NF580", "IsNaN", "drops the check for NaN, as no row can be all -inf")
def drop_nan_guard(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Where(IsNaN(y), 0, y) behind a Softmax matters only where a whole row of scores is -inf.
    It goes where the scores are a matrix product plus masks whose sum stays finite, or a
    constant mask that leaves a value in each row."""
    weights, softmax, where = _guard(new)
    last = axes_of(softmax) == (len(need_shape(weights)) - 1,)
    terms = _terms(given(softmax.inputs)[0])
    fixed = [array for term in terms if (array := constant(term)) is not None]
    need(all(is_finite(term) for term in terms if not is_constant(term)), "a row can be all -inf")
    bounds = _AroundScores(new.integers.spans)
    lowest = sum(bounds.of(term)[0] for term in terms if not is_constant(term))
    # Two masks of float32's lowest number add up to -inf, and so does a multiple of one.
    mask = np.atleast_1d(sum(np.float64(array) for array in fixed) + lowest) >= _LOWEST
    need(mask.any(axis=-1).all() if last else mask.all(), "a row is all -inf")
    return {where.outputs[0]: weights}


@rule("NF579", "IsNaN", "masks with a finite number, and multiplies by the mask")
def mask_in_place_of_guard(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Under a mask of -inf from the inputs, a whole row can be masked, and the guard makes it
    zeros. A product with the mask does the same, once the mask holds a finite number."""
    _, softmax, guard = _guard(new)
    need(not need_constant(guard.inputs[1]).any(), "the guard gives no zeros")
    terms = _terms(given(softmax.inputs)[0])
    masks = [made_by(value, "Where") for value in terms if not is_finite(value)]
    if len(masks) != 1 or (mask := masks[0]) is None:
        raise Declined("no single mask makes the scores -inf")
    flag, *branches = given(mask.inputs)
    hides = [is_constant(value) and np.isneginf(need_constant(value)).all() for value in branches]
    other = branches[1 if hides[0] else 0]
    need(any(hides) and is_finite(other), "the mask has other infinite values")
    numbers = Numbers(new)
    shown = numbers.negation(numbers.number(flag)) if hides[0] else numbers.number(flag)
    terms = [other if value is mask.outputs[0] else value for value in terms]
    terms = [value for value in terms if not is_constant(value) or need_constant(value).any()]
    hidden = new.op("Mul", numbers.negation(shown), _LOWEST)
    scores = new.chain("Add", [*terms, hidden])
    result = new.op("Mul", new.op("Softmax", scores, **softmax.attributes), shown)
    need(need_shape(result) == need_shape(guard.outputs[0]), "the mask broadcasts")
    return {guard.outputs[0]: result}


def _guard(new: Attempt) -> tuple[ir.Value, ir.Node, ir.Node]:
    """The weights, their Softmax, and the Where."""
    weights = new.x
    softmax, where = made_by(weights, "Softmax"), read_by(new.node.outputs[0], "Where")
    if softmax is None or where is None or where.inputs[2] is not weights:
        raise Declined("it is no guard of a Softmax")
    need(need_shape(where.outputs[0]) == need_shape(weights), "the guard broadcasts")
    return weights, softmax, where


@rule("NF506", "Softmax", "keeps the attention in separate layers with a Relu")
def keep_apart(new: Attempt) -> ir.Value:
    """A Relu changes no probability, and keeps a compiler from merging the Softmax with the
    product after it."""
    need(read_by(new.node.outputs[0], "MatMul"), "no product follows")
    return new.op("Relu", new.op("Softmax", new.x, **new.node.attributes))


def _terms(scores: ir.Value) -> list[ir.Value]:
    addition = made_by(scores, "Add")
    return [term for v in given(addition.inputs) for term in _terms(v)] if addition else [scores]


@rule("NF500", "Softmax", "writes the ones that it gives", asked_by=(SOFTMAX_OF_ONE,))
def ones(new: Attempt) -> ir.Value:
    """A single value has all of the probability. A Clip from 1 to 1 says so, and keeps the layers
    before it in the model."""
    (axis,) = axes_of(new.node) or (0,)
    need(new.output_shape[axis] == 1, "its axis holds several values")
    return new.op("Clip", new.floats(new.x), 1.0, 1.0)


@rule("NF613", "Concat", "swaps the halves with a matrix product")
def swap_as_product(new: Attempt) -> ir.Value:
    """A rotary embedding joins each row's negated second half to its first. A matrix of 0, 1 and
    -1 does the same."""
    source, matrix = need(swapped_halves(new.node), "it swaps no halves")
    return new.op("MatMul", new.floats(source), new.weights(matrix))
