"""Replacing a node with new ones that keep its lineage and its tensors' names."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from npufit.graph.lineage import Names, origins, set_origins
from npufit.graph.queries import constant, given, inner_nodes, name_of, opset_of, reads, subgraphs
from npufit.graph.shapes import infer
from npufit.tensors.spec import Array

# A Python number takes the type of the node's first tensor input; a list is int64.
Operand = ir.Value | Array | float | Sequence[int] | None


class Editor:
    """Edits one model."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.names = Names.of(model)

    def draft(self, node: ir.Node) -> "Draft":
        return Draft(self, node)


class Draft:
    """New nodes for the place of `node`. They stay out of the graph until `commit`."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self._editor = editor
        self.node = node
        self.nodes: list[ir.Node] = []
        self._constants: list[ir.Value] = []

    @property
    def opset(self) -> int:
        return opset_of(self._editor.model)

    @property
    def _graph(self) -> ir.Graph:
        assert self.node.graph is not None
        return self.node.graph

    def constant(self, values: npt.ArrayLike | ir.TensorProtocol) -> ir.Value:
        name = self._editor.names.fresh(f"{self.node.name}_const")
        tensor = values if isinstance(values, ir.TensorProtocol) else ir.tensor(np.asarray(values))
        value = ir.Value(
            name=name,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
            const_value=tensor,
        )
        self._constants.append(value)
        return value

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.op_outputs(op_type, 1, *inputs, **attributes)[0]

    def chain(self, op_type: str, values: Iterable[ir.Value]) -> ir.Value:
        """One node for each value after the first, as in (a + b) + c."""
        return reduce(partial(self.op, op_type), values)

    def op_outputs(
        self, op_type: str, count: int, *inputs: Operand, **attributes: Any
    ) -> Sequence[ir.Value]:
        fresh = self._editor.names.fresh
        node = ir.node(
            op_type,
            [self._value(operand, inputs) for operand in inputs],
            attributes,
            num_outputs=count,
            name=fresh(f"{self.node.name}_{op_type}"),
        )
        for output in node.outputs:
            output.name = fresh(f"{node.name}_out")
        set_origins(node, origins(self.node))
        infer(node, self._editor.model.opset_imports)
        self.nodes.append(node)
        return node.outputs

    def copy_of(self, body: ir.Graph, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        """Adds a copy of one of the node's subgraphs, and returns its outputs."""
        for value in list(body.initializers.values()):  # all copies share the weights
            if value.const_value is not None and value not in (*body.inputs, *body.outputs):
                value.replace_all_uses_with(self.constant(value.const_value))
                body.initializers.pop(name_of(value))
        copy, fresh = body.clone(allow_outer_scope_values=True), self._editor.names.fresh
        for old, new in zip(body.all_nodes(), copy.all_nodes(), strict=True):
            set_origins(new, origins(old))
            new.name = fresh(name_of(old))
            for graph in subgraphs(new):
                for value in (*graph.inputs, *list(graph.initializers.values())):
                    value.name = fresh(name_of(value))
            for value in given(new.outputs):
                value.name = fresh(name_of(value))
        bound = {i: self.constant(np.asarray(constant(i))) for i in copy.initializers.values()}
        bound |= dict(zip(copy.inputs, inputs, strict=True))
        results, nodes = [bound.get(tensor, tensor) for tensor in copy.outputs], list(copy)
        copy.outputs.clear()
        for inner, outer in bound.items():
            inner.replace_all_uses_with(outer)
        copy.remove(nodes)
        self.nodes += nodes
        return results

    def follow_with(self, results: Sequence[ir.Value]) -> None:
        """As `commit`, but after the node's place, so that a pass over the graph meets them."""
        node, graph = self.node, self._graph
        for old, result in zip(node.outputs, results, strict=True):
            if old.name:
                new = self.op("Identity", result)
                new.type, new.shape = old.type, old.shape
                new.name, old.name = old.name, None
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        graph.insert_after(node, self.nodes)
        for inner in inner_nodes(node):
            disconnect(inner)
        self._register_constants()
        graph.remove(node, safe=True)

    def _value(self, operand: Operand, siblings: Sequence[Operand]) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, np.ndarray):
            return self.constant(operand)
        if isinstance(operand, Sequence):
            return self.constant(np.array(operand, np.int64))
        types = [value.dtype for value in siblings if isinstance(value, ir.Value) and value.dtype]
        types = [dtype for dtype in types if dtype != ir.DataType.BOOL] or [ir.DataType.FLOAT]
        return self.constant(np.array(operand, types[0].numpy()))

    def discard(self) -> None:
        """Lets go of the graph's tensors, unless the draft is in the graph by now."""
        for node in self.nodes:
            if node.graph is None:
                disconnect(node)

    def keep_node(self) -> None:
        """Adds what was drafted for new inputs of the node, which itself stays."""
        self._graph.insert_before(self.node, self.nodes)
        self._register_constants()

    def add_after_node(self) -> None:
        """Adds what was drafted from the node's results."""
        self._graph.insert_after(self.node, self.nodes)
        self._register_constants()

    def replace_output(self, old: ir.Value, new: ir.Value) -> None:
        """Adds the draft after the node. `new` takes the name and the place of that output."""
        old.name, new.name = new.name, old.name
        self.add_after_node()
        self._graph.outputs[self._graph.outputs.index(old)] = new

    def pass_through(
        self, old: ir.Value, new: ir.Value, uses: Iterable[tuple[ir.Node, int]]
    ) -> None:
        """Adds the draft after the node. These uses of its result get `new`, as an output does."""
        for node, place in uses:
            node.replace_input_with(place, new)
        if old.is_graph_output():
            self.replace_output(old, new)
        else:
            self.add_after_node()

    def _register_constants(self) -> None:
        for value in self._constants:
            if value.uses():
                self._graph.initializers.add(value)

    def commit(self, results: Sequence[ir.Value]) -> None:
        """Makes `results` stand for the node's outputs."""
        self.replace(dict(zip(given(self.node.outputs), results, strict=True)))

    def replace(self, results: Mapping[ir.Value, ir.Value]) -> None:
        """Makes new tensors stand for old ones, and drops what nothing reads then."""
        graph, moves = self._graph, []
        own = {*self._constants, *(output for node in self.nodes for output in node.outputs)}
        for old, new in results.items():
            if old.is_graph_output() and (new not in own or new.producer() is None):
                new = self.op("Identity", new)  # an output keeps its name and needs a node
                own.add(new)
            moves.append((old, new, new in own))
            own.discard(new)
        graph.insert_before(self.node, self.nodes)
        for old, new, takes_name in moves:
            if takes_name:
                new.name, old.name = name_of(old), name_of(new)
                new.type = new.type or old.type
                if new.shape is None or (old.shape is not None and not new.shape.is_static()):
                    new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._register_constants()
        for node in (*filter(None, (old.producer() for old in results)), *self.nodes):
            remove_if_dead(node)


def remove_if_dead(node: ir.Node) -> None:
    """Removes a node whose outputs nothing reads, and then all that only it read."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.graph is None or any(out.uses() or out.is_graph_output() for out in node.outputs):
            continue
        sources = reads(node)
        disconnect(node)
        node.graph.remove(node)
        for value in sources:
            if (producer := value.producer()) is not None:
                pending.append(producer)
            elif value.is_initializer() and not value.uses() and not value.is_graph_output():
                assert value.graph is not None
                value.graph.initializers.pop(name_of(value))


def disconnect(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
