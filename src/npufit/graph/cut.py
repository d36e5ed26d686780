"""Parts of a graph as models of their own."""

from collections.abc import Container, Iterable, Mapping, Sequence

import onnx_ir as ir

from npufit.errors import NpufitError, choices
from npufit.graph.queries import given, is_constant, name_of, reads


def end_at(model: ir.Model, names: Sequence[str]) -> None:
    """Makes these tensors the model's outputs."""
    tensors = {name_of(value): value for node in model.graph for value in given(node.outputs)}
    by_node = {name_of(node): given(node.outputs) for node in model.graph}
    for name in names:
        if name not in tensors and name in by_node:
            outputs = ",".join(map(name_of, by_node[name]))
            raise NpufitError(f"--outputs: {name!r} is a node. Name its tensor: {outputs}")
        if name not in tensors:
            raise NpufitError(
                f"--outputs: no node has the output {name!r}. {choices(name, tensors)}"
            )
    model.graph.outputs.clear()
    model.graph.outputs.extend(tensors[name] for name in dict.fromkeys(names))


def upstream(values: Iterable[ir.Value], stop: Container[ir.Value] = ()) -> list[ir.Node]:
    """The nodes that compute `values` from `stop`, each after those that it reads."""
    order: list[ir.Node] = []
    seen: set[ir.Node] = set()
    pending = [(value, False) for value in values]
    while pending:
        value, inputs_done = pending.pop()
        node = value.producer()
        if node is None or value in stop:
            continue
        if inputs_done:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(value, True), *((tensor, False) for tensor in reads(node))]
    return order


def free_inputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """What these nodes read that is neither constant nor made among them."""
    inside = set(nodes)
    used = dict.fromkeys(value for node in nodes for value in given(node.inputs))
    return [value for value in used if not is_constant(value) and value.producer() not in inside]


def excerpt(
    nodes: Sequence[ir.Node],
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    opsets: Mapping[str, int],
) -> ir.Model:
    """A copy of `nodes`, which hold no subgraphs, as a model."""
    copies: dict[ir.Value, ir.Value] = {}

    def copy(value: ir.Value) -> ir.Value:
        if value not in copies:
            copies[value] = ir.Value(
                name=value.name, type=value.type, shape=value.shape, const_value=value.const_value
            )
        return copies[value]

    new_nodes = [
        ir.Node(
            node.domain,
            node.op_type,
            [value and copy(value) for value in node.inputs],
            list(node.attributes.values()),
            outputs=[copy(value) for value in node.outputs],
            name=node.name,
        )
        for node in nodes
    ]
    graph = ir.Graph(
        [copy(value) for value in inputs],
        [copy(value) for value in outputs],
        nodes=new_nodes,
        initializers=[value for value in copies.values() if is_constant(value)],
        opset_imports=dict(opsets),
        name="excerpt",
    )
    return ir.Model(graph, ir_version=10)
