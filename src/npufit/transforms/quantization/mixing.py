"""Nodes that put values of unlike ranges under one scale, as boxes and scores in a Concat."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npufit.graph.cut import upstream
from npufit.graph.queries import name_of
from npufit.tensors.slices import own_ranges
from npufit.tensors.spec import Sample
from npufit.transforms.quantization.calibration import tensor_values
from npufit.transforms.quantization.layers import float_inputs, has_weights, tensors_of


def mixing_nodes(model: ir.Model, samples: Sequence[Sample]) -> list[ir.Node]:
    """From each output that has several ranges, back to where each part still has one."""
    graph = model.graph
    before_weights = {t for node in graph if has_weights(node) for t in float_inputs(node)}
    tail = upstream(graph.outputs, stop=before_weights - set(graph.outputs))
    tensors = [tensor for tensor in tensors_of(tail) if tensor.producer() in tail]
    runs = list(tensor_values(model, [*map(name_of, tensors)], samples)) if tensors else []

    def mixes(value: ir.Value) -> bool:
        arrays = [run[name_of(value)] for run in runs]
        stacked = np.stack([array for array in arrays if array.shape == arrays[0].shape])
        return any(own_ranges(np.nan_to_num(stacked, posinf=0, neginf=0)))

    mixed = set(filter(mixes, tensors))
    found: set[ir.Node] = set()
    for node in reversed(tail):
        for value in node.outputs:
            carried = found.intersection(value.consumers())
            # A Reshape can hide the slices of a mixed tensor without parting them.
            hidden = carried and mixed.intersection(node.inputs)
            if (value in mixed and (carried or value.is_graph_output())) or hidden:
                found.add(node)
    return [node for node in tail if node in found]
