"""An attention's heads as members of the batch."""

import math

import numpy as np
import onnx_ir as ir

from npufit.codes import CPU_LAYER
from npufit.graph.axes import axes_of
from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.moves import picked
from npufit.graph.queries import (
    attribute,
    constant,
    given,
    is_constant,
    made_by,
    read_by,
)
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.rule import rule

_ELEMENTWISE = ("Add", "Clip", "Div", "Mul", "Pow", "Relu", "Sqrt", "Sub", "Tanh")
_ALONG_ROWS = ("LpNormalization", "ReduceL2", "ReduceMean", "ReduceSum", "Softmax")


@rule("NF585", "Softmax", "takes the attention's heads as a batch", asked_by=(CPU_LAYER,))
def heads_as_batch(new: Attempt) -> dict[ir.Value, ir.Value]:
    """Queries, keys and values each get a product of their own, and all up to the heads' result is
    computed at rank 3. A chip that has few Transposes then needs none between them."""
    result = need(read_by(new.node.outputs[0], "MatMul"), "no product follows").outputs[0]
    need(len(new.output_shape) == 4, "it is in no attention of several heads")
    return {result: new.reshape(_Heads(new).merged(result), need_shape(result))}


class _Heads:
    def __init__(self, new: Attempt) -> None:
        self._new, self._first = new, new.output_shape[:2]
        self._merged: dict[ir.Value, ir.Value] = {}

    def merged(self, value: ir.Value) -> ir.Value:
        if value not in self._merged:
            self._merged[value] = self._convert(value)
        return self._merged[value]

    def _convert(self, value: ir.Value) -> ir.Value:
        new, shape = self._new, (1, 1, 1, 1, *need_shape(value))[-4:]
        if (fixed := constant(value)) is not None:
            if shape[:2] == (1, 1):
                return new.constant(fixed.reshape(shape[1:]) if fixed.ndim > 3 else fixed)
            every = np.broadcast_to(fixed, (*self._first, *shape[2:]))
            return new.constant(every.reshape(-1, *shape[2:]).copy())
        need(shape[:2] in (self._first, (1, 1)), "a mask differs along the batch or the heads only")
        node, whole = value.producer(), need_shape(value)[:-2] == self._first
        rows = [math.prod(shape[:2]), *shape[2:]]
        if node is None or not whole:
            return new.reshape(value, rows)
        operator, first = node.op_type, given(node.inputs)[0]
        if operator in (*_ELEMENTWISE, "MatMul"):
            return new.op(operator, *(operand and self.merged(operand) for operand in node.inputs))
        if operator == "Expand" and len(need_shape(first)) == 4:
            return new.op("Expand", self.merged(first), rows)
        if operator == "Transpose" and list(attribute(node, "perm", ())) == [0, 1, 3, 2]:
            return new.op("Transpose", self.merged(first), perm=[0, 2, 1])
        if operator in _ALONG_ROWS and len(need_shape(first)) == 4 and axes_of(node) == (3,):
            if operator.startswith("Reduce"):
                return new.op(operator, self.merged(first), [2])
            return new.op(operator, self.merged(first), **{**node.attributes, "axis": 2})
        return new.reshape(self._projection(value), rows)

    def _projection(self, value: ir.Value) -> ir.Value:
        """The heads, from a product with just their columns of the weights."""
        new, (source, places) = self._new, picked(value)
        addition = made_by(source, "Add")
        terms = sorted(given(addition.inputs), key=is_constant) if addition else [source]
        product = need(made_by(terms[0], "MatMul"), "the heads come from no product")
        need(len(need_shape(source)) == 3, "their product is not of rank 3")
        weights, (batch, tokens, width) = need_constant(product.inputs[1]), need_shape(source)
        row, column = np.divmod(places, width)
        wanted = np.arange(batch * tokens).reshape(batch, 1, tokens, 1)
        turned = places.shape[2] != tokens or not (row == wanted).all()
        row, column = (array.swapaxes(2, 3) if turned else array for array in (row, column))
        plain = row.shape[::2] == (batch, tokens) and (row == wanted).all()
        need(plain and (column == column[:1, :, :1]).all(), "the heads mix the tokens")
        need(weights.ndim == 2, "the weights are batched")
        columns = column[0, :, 0]
        result = new.op("MatMul", product.inputs[0], weights[:, columns.ravel()].copy())
        for bias in map(need_constant, terms[1:]):
            need(bias.shape[-1:] == (bias.size,) == (width,), "the bias is no row")
            result = new.op("Add", result, bias.ravel()[columns.ravel()])
        heads = new.reshape(result, [batch, tokens, *columns.shape])
        return new.op("Transpose", heads, perm=[0, 2, 3, 1] if turned else [0, 2, 1, 3])
