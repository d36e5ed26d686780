"""Any set of a graph's nodes as a model, subgraphs and functions included."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence

import onnx_ir as ir

from npufit.graph.cut import copy_as_model, upstream
from npufit.graph.queries import MEASURING, given, name_of, reads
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


def depending_on(
    graph: ir.Graph, sources: Iterable[ir.Value], starts: Container[ir.Node] = ()
) -> set[ir.Value]:
    """What depends on the values of `sources` or on `starts`. A shape does not."""
    reached = set(sources)
    for node in graph:
        if node in starts or (node.op_type not in MEASURING and reached.intersection(reads(node))):
            reached.update(node.outputs)
    return reached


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
    needed = set(upstream(outputs, stop=set(inputs)))
    nodes = [node for node in model.graph if node in needed]
    part = copy_as_model(nodes, inputs, outputs, model.opset_imports)
    part.ir_version, part.graph.name = model.ir_version, model.graph.name
    part.producer_name, part.producer_version = model.producer_name, model.producer_version
    part.metadata_props.update(model.metadata_props)
    part.functions.update({key: function.clone() for key, function in model.functions.items()})
    drop_unused(part)
    return part


def declare(values: Sequence[ir.Value], arrays: Mapping[str, Array]) -> None:
    """Gives tensors the types and shapes that a run showed."""
    for value in values:
        array = arrays[name_of(value)]
        value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        value.shape = ir.Shape(array.shape)
