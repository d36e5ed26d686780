"""How many operations each node really does, also where a size depends on the data."""

import math
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from npufit.errors import NpufitError
from npufit.graph.queries import RECURRENT, given, static_shape, subgraphs
from npufit.graph.stepwise import Stepper, feed, last_reads
from npufit.graph.work import is_view, node_operations
from npufit.tensors.spec import Sample


def true_operations(model: ir.Model, sample: Sample) -> list[int]:
    """For each node of the graph, in order."""
    if any(static_shape(value) is None for node in model.graph for value in given(node.outputs)):
        model = model.clone()
        with suppress(NpufitError):  # the nodes after that count as they are declared
            _pin(model, sample)
    return [*map(_operations, model.graph)]


def _pin(model: ir.Model, sample: Sample) -> None:
    nodes, tensors, stepper = list(model.graph), feed(model.graph, sample), Stepper(model)
    spent = last_reads(nodes)
    for node in nodes:
        tensors |= stepper.evaluate(node, tensors)
        for value in given([*node.inputs, *node.outputs]):
            if isinstance(array := tensors.get(value), np.ndarray):
                value.shape = ir.Shape(array.shape)
        for value in spent.get(node, ()):
            tensors.pop(value, None)


def _operations(node: ir.Node) -> int:
    if node.op_type in RECURRENT:
        steps, *weights = (static_shape(value) or () for value in node.inputs[:3])
        return 2 * math.prod(steps[:2]) * sum(map(math.prod, weights))
    inner = [sum(map(_operations, graph)) for graph in subgraphs(node)]
    return max(inner) if inner else 0 if is_view(node) else node_operations(node)
