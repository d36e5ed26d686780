"""A layer with its bias and activation, of which any columns can be computed alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from npufit.graph.declined import need, need_constant, need_shape
from npufit.graph.edit import Draft
from npufit.graph.queries import attribute, constant, given, is_constant, is_float, operator_of
from npufit.graph.work import ELEMENTWISE
from npufit.tensors.spec import Array


@dataclass(frozen=True)
class Columns:
    """A Conv's columns are its filters."""

    # The Conv or MatMul, and then those that work on each of its values alone.
    nodes: Sequence[ir.Node]
    # Counted from the end.
    axis: int

    @classmethod
    def of(cls, node: ir.Node) -> "Columns":
        """Raises Declined."""
        data, *weights = given(node.inputs)
        need(is_float(data) and all(map(is_constant, weights)), "it has no weights in floats")
        rank, is_conv = len(need_shape(node.outputs[0])), node.op_type == "Conv"
        need(is_conv or len(need_shape(weights[0])) == 2, "its weights are no matrix")
        need(attribute(node, "group", 1) == 1, "it has groups")
        return cls(_with_activation(node), 1 - rank if is_conv else -1)

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def only(self, new: Draft, columns: Array) -> ir.Value:
        layer, *rest = self.nodes
        data, *weights = given(layer.inputs)
        own = (need_constant(w).take(columns, 0 if layer.op_type == "Conv" else 1) for w in weights)
        made = {layer.outputs[0]: new.op(layer.op_type, data, *own, **layer.attributes)}
        for node in rest:
            inputs = (v and (made.get(v) or self._narrowed(v, columns)) for v in node.inputs)
            made[node.outputs[0]] = new.op(node.op_type, *inputs, **node.attributes)
        return made[self.result]

    def _narrowed(self, value: ir.Value, columns: Array) -> ir.Value | Array:
        array = np.asarray(constant(value))
        varies = array.ndim >= -self.axis and array.shape[self.axis] > 1
        return array.take(columns, self.axis) if varies else value


def _with_activation(layer: ir.Node) -> list[ir.Node]:
    """The longest run of such nodes of which others read only the last."""
    nodes, known, closed = [layer], [layer.outputs[0]], 1
    for value in known:
        for node in value.consumers():
            own = all(v in known or is_constant(v) for v in given(node.inputs))
            same = node.outputs[0].shape == value.shape
            if node not in nodes and operator_of(node) in ELEMENTWISE and own and same:
                nodes.append(node)
                known.append(node.outputs[0])
                if not any(v.is_graph_output() or {*v.consumers()} - {*nodes} for v in known[:-1]):
                    closed = len(nodes)
    return nodes[:closed]
