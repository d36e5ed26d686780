"""Parts of a graph as models of their own."""

from collections.abc import Container, Iterable, Mapping, Sequence

import onnx_ir as ir

from npufit.errors import NpufitError, require_known
from npufit.graph.queries import given, is_constant, name_of, reads


def end_at(model: ir.Model, names: Sequence[str]) -> None:
    """Makes these tensors the model's outputs."""
    tensors = {name_of(value): value for node in model.graph for value in given(node.outputs)}
    by_node = {name_of(node): given(node.outputs) for node in model.graph}
    for name in names:
        if name not in tensors and name in by_node:
            outputs = ",".join(map(name_of, by_node[name]))
            raise NpufitError(f"--outputs: {name!r} is a node. Name its tensor: {outputs}")
        require_known(name, tensors, "--outputs: no node has the output")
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


def input_sources(value: ir.Value) -> list[ir.Value]:
    """The graph's inputs that it is computed from."""
    read = [value, *(operand for node in upstream([value]) for operand in reads(node))]
    return [source for source in dict.fromkeys(read) if source.is_graph_input()]


def free_inputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """What these nodes read that is neither constant nor made among them."""
    inside = set(nodes)
    used = dict.fromkeys(value for node in nodes for value in given(node.inputs))
    return [value for value in used if not is_constant(value) and value.producer() not in inside]


def copy_as_model(
    nodes: Sequence[ir.Node],
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    opsets: Mapping[str, int],
) -> ir.Model:
    """A copy of `nodes`, which are in order and need not be in a graph, with their lineage.

    Not `ir.convenience.extract`: that walks the whole graph on each call, and gives the weights in
    another order in each run, so that no cache would know the file again.
    """
    edge = set(inputs)
    used = dict.fromkeys([*(value for node in nodes for value in reads(node)), *outputs])
    weights = [value for value in used if is_constant(value) and value not in edge]
    view = ir.GraphView(
        inputs, outputs, nodes=nodes, initializers=weights, opset_imports=dict(opsets), name="part"
    )
    graph = view.clone()
    # A node with several outputs may also make one of the inputs. Its readers take the input.
    by_name = {value.name: value for value in graph.inputs}
    for value in (value for node in graph for value in node.outputs if value.name in by_name):
        value.replace_all_uses_with(by_name[value.name], replace_graph_outputs=True)
        value.name = f"{value.name}_before_the_cut"
    return ir.Model(graph, ir_version=10)
