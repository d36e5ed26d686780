"""A value that is too small or too large for fp16, as a product of factors that fp16 holds."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from npufit.analysis.floors import SPREADS, Floored, floored, scalar, squared
from npufit.graph.axes import axes_of
from npufit.graph.declined import need, need_shape
from npufit.graph.queries import attribute, constant, given, input_at, is_constant, made_by
from npufit.transforms.rewrites.attempt import Attempt

# fp16's smallest normal number. Some chips cannot divide by less, or take its Log.
SMALLEST = 2.0**-14
# A scaled row's sum of sizes. Its sum of squares is then in range, and a long row's squares too.
_SUM_OF_SIZES, _LONGEST_ROW = 128.0, 8192
# The square of a smaller share is lost.
_LEAST_SHARE = 1e-3
_MOVES = (*SPREADS, "Slice")
_MEANS, _NORMS = ("ReduceMean", "ReduceSum"), ("ReduceL2", "ReduceSumSquare")
_LONGEST_CHAIN = 8


class InRange:
    """Squares leave fp16's range long before their roots do, so it computes with the roots."""

    def __init__(self, new: Attempt) -> None:
        self._new = new

    def factors(self, value: Floored) -> tuple[list[ir.Value], float]:
        """And the power to which their product is raised. The gain is left out."""
        if value.drops_nan:
            positive = self._new.op("Greater", value.base, 0.0)
            value = replace(value, base=self._new.op("Where", positive, value.base, 0.0))
        of_the_root = [] if value.ceiling else self._of_the_root(value)
        factors = of_the_root or self._of_the_base(value)
        for move in value.moves:
            # A last Expand is left to the broadcast of the node that reads it.
            if move is not value.moves[-1] or move.op_type != "Expand":
                factors = [self._new.again(move, factor) for factor in factors]
        return factors, value.power * (2 if of_the_root else 1)

    def _of_the_root(self, value: Floored) -> list[ir.Value]:
        """Empty: it is no sum of squares."""
        terms, total = self._sum(value.base)
        if not terms:
            return []
        least = math.sqrt(value.floor)
        if value.adds:
            scale, root = self.row_root(terms, total, value.floor)
            share = least / SMALLEST
            return [scale, *self._at_least(root, share * (share < _LEAST_SHARE))]
        if total or terms[1:]:
            return self._pair_at_least(self.row_root(terms, total), least)
        return self._at_least(self._new.op("Abs", terms[0]), least)

    def _of_the_base(self, value: Floored) -> list[ir.Value]:
        norm = made_by(value.base, "ReduceL2")
        if norm and self._has_rows(norm) and not (value.adds or value.ceiling):
            return self._pair_at_least(self.row_root(given(norm.inputs)[:1], norm), value.floor)
        base = self.precise(value.base)
        need(value.floor or base is not value.base, "it has no floor, and no sum of squares")
        base = self._new.op("Clip", base, None, value.ceiling) if value.ceiling else base
        return self._plus(base, value.floor) if value.adds else self._at_least(base, value.floor)

    def _pair_at_least(self, pair: tuple[ir.Value, ir.Value], floor: float) -> list[ir.Value]:
        """Only a row of the least size can have a root under the least share."""
        if floor / SMALLEST < _LEAST_SHARE:
            return [pair[0], *self._at_least(pair[1], floor / SMALLEST)]
        return self._at_least(self._new.chain("Mul", pair), floor)

    def _at_least(self, x: ir.Value, floor: float) -> list[ir.Value]:
        """max(x, f) = max(x, t) * max(min(x, t) / t, f / t), until f is large enough."""
        new, factors = self._new, []
        while 0 < floor < SMALLEST:
            factors.append(new.op("Clip", x, SMALLEST))
            x = new.op("Mul", new.op("Clip", x, 0.0, SMALLEST), 1 / SMALLEST)
            floor /= SMALLEST
        return [*factors, new.op("Clip", x, floor) if floor else x]

    def _plus(self, x: ir.Value, floor: float) -> list[ir.Value]:
        """The same for x + f, whose sign is in the last factor."""
        new, factors = self._new, list[ir.Value]()
        while floor < SMALLEST:
            size = new.op("Abs", new.op("Add", x, floor))
            factors.append(new.op("Clip", size, SMALLEST, *[1.0] * bool(factors)))
            x = new.op("Mul", new.op("Clip", x, -2 * SMALLEST, SMALLEST), 1 / SMALLEST)
            floor /= SMALLEST
        total = new.op("Add", x, floor)
        return [*factors, new.op("Clip", total, -1.0, 1.0) if factors else total]

    def _sum(self, value: ir.Value) -> tuple[list[ir.Value], ir.Node | None]:
        """The terms whose squares it sums, and the node that sums them along rows, if one does."""
        if (node := made_by(value, *_MEANS, "ReduceSumSquare")) and self._has_rows(node):
            operand = given(node.inputs)[0]
            return [operand] if node.op_type in _NORMS else self._terms(operand), node
        return self._terms(value), None

    def row_root(
        self, terms: Sequence[ir.Value], total: ir.Node | None, offset: float = 0.0
    ) -> tuple[ir.Value, ir.Value]:
        """Each row's size, and the root of `total` of the terms' squares in units of that size."""
        new = self._new
        axes, weight = _rows_of(total) if total else ((), 1.0)
        length = math.prod(need_shape(terms[0])[axis] for axis in axes)
        need(length <= _LONGEST_ROW and (axes or not total), "its rows are too long")
        size = new.chain("Add", [new.op("Abs", term) for term in terms])
        size = new.op("ReduceMean", size, axes) if length > 1 else size
        least = max(math.sqrt(offset), SMALLEST)
        scale = new.op("Clip", new.op("Mul", size, length / _SUM_OF_SIZES), least)
        scaled = [new.op("Div", term, scale) for term in terms]
        squares = new.chain("Add", [new.op("Mul", term, term) for term in scaled])
        if total and total.op_type in _NORMS:
            squares = new.op("ReduceSum", squares, *total.inputs[1:], **total.attributes)
        elif total and total.op_type in _MEANS:
            squares = self._new.again(total, squares)
        elif total:
            weights = new.weights(np.asarray(constant(total.inputs[1])) / weight)
            squares = new.op(total.op_type, squares, weights, **total.attributes)
            scale = new.op("Mul", scale, math.sqrt(weight))
        if total and total.op_type in (*_NORMS, *_MEANS):
            scale = new.reshape(scale, need_shape(squares))
        if offset:
            # Some chips do not divide a constant by a tensor.
            share = new.op("Div", new.op("Clip", scale, least, least), scale)
            gain = math.sqrt(offset) / least
            share = share if gain == 1 else new.op("Mul", share, gain)
            squares = new.op("Add", squares, new.op("Mul", share, share))
        return scale, new.op("Sqrt", squares)

    def _has_rows(self, node: ir.Node) -> bool:
        axes = _rows_of(node)[0]
        length = math.prod(need_shape(node.inputs[0])[axis] for axis in axes)
        return bool(axes) and length <= _LONGEST_ROW

    def _terms(self, value: ir.Value, depth: int = 0) -> list[ir.Value]:
        """Tensors of its shape, of which it is the sum of the squares. Empty: there are none."""
        new, node = self._new, value.producer()
        if root := squared(value):
            return [self.precise(root, depth + 1)]
        if node is None or node.domain or depth > _LONGEST_CHAIN or not node.inputs:
            return []
        operator, operands = node.op_type, given(node.inputs)
        if operator in ("Exp", "Softmax"):
            return self._root_of_exponential(node)
        if operator in ("Add", "Sum"):
            parts = [self._terms(operand, depth + 1) for operand in operands]
            alike = all(need_shape(operand) == need_shape(value) for operand in operands)
            return [term for part in parts for term in part] if alike and all(parts) else []
        if operator == "Mul" and all(made_by(operand, "ReduceL2", "Sqrt") for operand in operands):
            lengths = [self.precise(operand, depth + 1) for operand in operands]
            return [self._new.chain("Mul", [new.op("Sqrt", length) for length in lengths])]
        if operator in ("Div", "Mul"):
            first, second = operands[::-1] if _has_gain_first(node) else operands
            gain = scalar(second) or 0.0
            terms = self._terms(first, depth + 1) if gain > 0 else []
            fits = terms and need_shape(first) == need_shape(value)
            return [new.op(operator, term, math.sqrt(gain)) for term in terms] if fits else []
        if operator in _MOVES:
            return [self._new.again(node, term) for term in self._terms(operands[0], depth + 1)]
        if operator not in (*_MEANS, "Conv", "MatMul", "ReduceSumSquare"):
            return []
        if not self._has_rows(node):
            return []
        terms = [operands[0]] if operator in _NORMS else self._terms(operands[0], depth + 1)
        return [self._new.chain("Mul", self.row_root(terms, node))] if terms else []

    def _root_of_exponential(self, node: ir.Node) -> list[ir.Value]:
        """From the same function of half the scores, as small probabilities vanish."""
        new = self._new
        root = new.again(node, new.op("Mul", node.inputs[0], 0.5))
        if node.op_type == "Softmax":
            norm = new.op("ReduceL2", root, [attribute(node, "axis", -1)])
            length = self.precise(norm)
            return [new.op("Div", root, length)] if length is not norm else []
        return [root]

    def precise(self, value: ir.Value, depth: int = 0) -> ir.Value:
        """The same tensor, with no square out of range in the roots that it is made of."""
        node = value.producer()
        if node is None or node.domain or depth > _LONGEST_CHAIN or not node.inputs:
            return value
        first = given(node.inputs)[0]
        if node.op_type == "ReduceL2" and self._has_rows(node):
            return self._new.chain("Mul", self.row_root([first], node))
        if node.op_type == "Sqrt" or (node.op_type == "Pow" and scalar(node.inputs[1]) == 0.5):
            inner = floored(first)
            plain = inner.adds and (inner.power, inner.gain, inner.moves) == (1, 1, ())
            terms, total = self._sum(inner.base if plain else first)
            if not terms:
                return value
            pair = self.row_root(terms, total, inner.floor * plain)
            return self._new.reshape(self._new.chain("Mul", pair), need_shape(value))
        linear = node.op_type in (*_MOVES, *_MEANS, "Conv", "Div", "MatMul", "Mul")
        if linear and all(map(is_constant, given(node.inputs[1:]))):
            operand = self.precise(first, depth + 1)
            return value if operand is first else self._new.again(node, operand)
        return value


def _has_gain_first(node: ir.Node) -> bool:
    return node.op_type == "Mul" and is_constant(node.inputs[0])


def _rows_of(node: ir.Node) -> tuple[tuple[int, ...], float]:
    """The axes over which it sums with weights that are not negative, and the largest weight."""
    if node.op_type not in ("Conv", "MatMul"):
        return axes_of(node) or (), 1.0
    weights = constant(node.inputs[1])
    if weights is None or not weights.any() or weights.min() < 0 or input_at(node, 2):
        return (), 1.0
    if node.op_type == "MatMul":
        return (len(need_shape(node.inputs[0])) - 1,) * (weights.ndim == 2), float(weights.max())
    steps = [*weights.shape[2:], *attribute(node, "strides", ())]
    pointwise = max(steps) == 1 and not any(attribute(node, "pads", ()))
    return (1,) * pointwise, float(weights.max())
