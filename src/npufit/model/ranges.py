"""The lowest and highest value that each float tensor takes on the samples."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit.errors import NpufitError
from npufit.model.edit import Editor
from npufit.model.graph import given, is_empty, name_of
from npufit.model.io import save_model
from npufit.model.reference import Runner
from npufit.model.simplify import drop_unused
from npufit.tensors.spec import Sample

_MOVES = ("Gather", "Pad", "Reshape", "Transpose")
Ranges = dict[str, tuple[float, float]]


def observe_ranges(model: ir.Model, samples: Sequence[Sample]) -> Ranges:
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
            low, high = (draft.op(each, value, keepdims=0) for each in ("ReduceMin", "ReduceMax"))
            graph.insert_after(node, draft.nodes)
            graph.outputs.extend([low, high])
            taps[name_of(value)] = name_of(low), name_of(high)
    if not taps:
        return {}
    drop_unused(model)
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        file = save_model(model, Path(scratch) / "tapped.onnx")[-1]
        try:
            runner = Runner(file, [tap for pair in taps.values() for tap in pair])
            runs = [runner.run(sample) for sample in samples]
        except NpufitError:  # the comparison with the original reports a model that does not run
            return {}
    return {
        name: (
            float(np.min([run[low] for run in runs])),
            float(np.max([run[high] for run in runs])),
        )
        for name, (low, high) in taps.items()
    }
