"""Any set of a graph's nodes as a model, subgraphs and functions included."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from npufit.graph.cut import upstream
from npufit.graph.queries import given, inner_nodes, name_of, reads
from npufit.graph.simplifying.simplify import drop_unused
from npufit.tensors.spec import Array


def live_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Those whose results depend on an input. The others only prepare weights."""
    live, nodes = set(graph.inputs), []
    for node in graph:
        if live.intersection(reads(node)):
            live.update(node.outputs)
            nodes.append(node)
    return nodes


def edges_of(graph: ir.Graph, nodes: Collection[ir.Node]) -> tuple[list[ir.Value], list[ir.Value]]:
    """What these live nodes take from the rest of the graph, and what they give to it."""
    inside, live = set(nodes), live_nodes(graph)
    rest = [node for node in live if node not in inside]
    outside = {*graph.inputs, *(value for node in rest for value in node.outputs)}
    needed = {*graph.outputs, *(value for node in rest for value in reads(node))}
    own = [node for node in live if node in inside]
    inputs = dict.fromkeys(value for node in own for value in reads(node) if value in outside)
    return list(inputs), [value for node in own for value in given(node.outputs) if value in needed]


def extract(model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    """A copy of what computes `outputs` from `inputs`, with its names and lineage."""
    copy = model.clone()
    graph = copy.graph
    values = {name_of(value): value for node in graph for value in given(node.outputs)}
    values |= {name_of(value): value for value in (*graph.inputs, *graph.outputs)}
    graph.outputs.clear()
    graph.inputs.clear()
    for name in map(name_of, inputs):
        old = values[name]
        if old.producer() is not None:
            values[name] = ir.Value(name=name, type=old.type, shape=old.shape)
            old.replace_all_uses_with(values[name])
            old.name = f"{name}_before_the_cut"
        graph.inputs.append(values[name])
    graph.outputs.extend(values[name_of(value)] for value in outputs)
    needed = set(upstream(graph.outputs))
    for node in [unused for unused in graph if unused not in needed]:
        for inner in inner_nodes(node):
            inner.resize_inputs(0)  # or it would still count as a reader
    drop_unused(copy)
    return copy


def declare(values: Sequence[ir.Value], arrays: Mapping[str, Array]) -> None:
    """Gives tensors the types and shapes that a run showed."""
    for value in values:
        array = arrays[name_of(value)]
        value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        value.shape = ir.Shape(array.shape)
