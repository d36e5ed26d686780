"""What it does to the outputs when one tensor alone is rounded."""

from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.model.edit import Editor
from npufit.model.graph import name_of
from npufit.model.ranges import Ranges
from npufit.quantization.calibration import STEPS, tensor_values
from npufit.tensors.spec import Sample

# From the outputs without any rounding and those with some, to an error.
Harm = Callable[[list[Sample], list[Sample]], float]


def sensitivities(
    model: ir.Model, ranges: Ranges, samples: Sequence[Sample], harm: Harm
) -> dict[str, float]:
    """For each tensor in `ranges`, the most harmful first. Weights are not rounded here."""
    switched, switch = _with_switch(model, ranges)
    choices = range(-1, len(ranges))
    feeds = (each | {switch: np.array(choice)} for choice in choices for each in samples)
    runs = tensor_values(switched, [*map(name_of, model.graph.outputs)], feeds)
    exact, errors = list(islice(runs, len(samples))), {}
    for number, name in enumerate(ranges, start=1):
        if number % 10 == 1:
            progress.step(f"rounding one tensor at a time ({number} of {len(ranges)})")
        errors[name] = harm(exact, list(islice(runs, len(samples))))
    return dict(sorted(errors.items(), key=lambda pair: -pair[1]))


def _with_switch(model: ir.Model, ranges: Ranges) -> tuple[ir.Model, str]:
    """One more input says which tensor is rounded, so that one session serves all of them."""
    model = model.clone()
    graph, editor = model.graph, Editor(model)
    switch = ir.val(editor.names.fresh("rounded"), ir.DataType.INT64, ())
    graph.inputs.append(switch)
    tensors = ir.convenience.create_value_mapping(graph)
    for number, (name, (low, high)) in enumerate(ranges.items()):
        value, step = tensors[name], max(high - low, 1e-20) / STEPS
        readers, draft = list(value.uses()), editor.draft(graph[0])
        zero = np.array(round(-low / step), np.uint8)
        integers = draft.op("QuantizeLinear", value, step, zero)
        rounded = draft.op("DequantizeLinear", integers, np.array(step, np.float32), zero)
        result = draft.op("Where", draft.op("Equal", switch, number), rounded, value)
        draft.keep_node()
        for node, place in readers:
            node.replace_input_with(place, result)
        if value.is_graph_output() and not value.is_graph_input():
            graph.outputs[graph.outputs.index(value)] = result
            value.name, result.name = name_of(result), name
    graph.sort()
    return model, name_of(switch)
