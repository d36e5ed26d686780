"""The lowest and highest value that each float tensor takes on the samples."""

from collections.abc import Iterable
from contextlib import ExitStack

import numpy as np
import onnx_ir as ir

from npufit.errors import NpufitError
from npufit.graph.edit import Editor
from npufit.graph.queries import given, is_empty, name_of
from npufit.graph.session import running
from npufit.graph.simplifying.simplify import drop_unused
from npufit.tensors.spec import Sample

_MOVES = ("Gather", "Pad", "Reshape", "Transpose")
_LARGE_BYTES = 1 << 16
Ranges = dict[str, tuple[float, float]]


def observe_ranges(model: ir.Model, samples: Iterable[Sample]) -> Ranges:
    runs = ranges_by_sample(model, samples)
    if not runs:
        return {}
    ends = np.array([[*run.values()] for run in runs])
    lows, highs = ends[..., 0].min(axis=0).tolist(), ends[..., 1].max(axis=0).tolist()
    return dict(zip(runs[0], zip(lows, highs, strict=True), strict=True))


def ranges_by_sample(model: ir.Model, samples: Iterable[Sample]) -> list[Ranges]:
    """Each tensor is reduced where it is made, so that no run holds all of them at once."""
    model = model.clone()
    graph, editor = model.graph, Editor(model)
    taps: dict[str, tuple[str, str]] = {}
    graph.outputs.clear()
    for node in list(graph):
        if node.op_type in _MOVES:  # its results matter only where another node computes on them
            continue
        for value in given([*node.inputs, *node.outputs]):
            if value.dtype != ir.DataType.FLOAT or value.is_initializer() or value.name in taps:
                continue
            if is_empty(value):
                continue
            draft = editor.draft(node)
            low, high = (draft.op(name, value, keepdims=0) for name in ("ReduceMin", "ReduceMax"))
            graph.insert_after(node, draft.nodes)
            graph.outputs.extend([low, high])
            taps[name_of(value)] = name_of(low), name_of(high)
    if not taps:
        return []
    drop_unused(model)
    weights, runs = _as_inputs(graph), []
    with ExitStack() as stack:
        # The comparison with the original reports a model that does not run.
        try:
            runner = stack.enter_context(running(model, [*map(name_of, graph.outputs)]))
        except NpufitError:
            return []
        for sample in samples:  # a sample that cannot be read is an error
            try:
                runs.append(runner.run(sample | weights))
            except NpufitError:
                return []
    return [
        {name: (float(run[low]), float(run[high])) for name, (low, high) in taps.items()}
        for run in runs
    ]


def _as_inputs(graph: ir.Graph) -> Sample:
    """onnxruntime reads an input where it lies, and a weight in a file is copied several times."""
    weights = {}
    for name, value in [*graph.initializers.items()]:
        tensor = value.const_value
        if tensor is not None and value.dtype == ir.DataType.FLOAT and tensor.nbytes > _LARGE_BYTES:
            weights[name] = array = tensor.numpy()
            del graph.initializers[name]
            value.const_value, value.shape = None, ir.Shape(array.shape)
            graph.inputs.append(value)
    return weights
