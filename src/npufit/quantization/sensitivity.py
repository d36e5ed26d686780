"""What it does to the outputs when one tensor alone is rounded."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from npufit import budget, progress
from npufit.model.edit import Editor
from npufit.model.graph import name_of
from npufit.model.ranges import Ranges
from npufit.quantization.calibration import STEPS, running
from npufit.tensors.spec import Sample

# From the outputs without any rounding and those with some, to an error.
Harm = Callable[[list[Sample], list[Sample]], float]
# Even past the budget, the layers to blame are worth this long.
_LEAST_SECONDS = 4.0


def sensitivities(
    model: ir.Model, ranges: Ranges, samples: Sequence[Sample], harm: Harm
) -> dict[str, float]:
    """For each tensor in `ranges`, the most harmful first. Weights are not rounded here.

    Where the time is short, it takes fewer samples, and at the worst leaves the last tensors out.
    """
    switched, switch = _with_switch(model, ranges)
    clock, errors = budget.current(), {}
    with running(switched, [*map(name_of, model.graph.outputs)]) as run:
        start = clock.spent
        exact = [run(each | {switch: np.array(-1)}) for each in samples]
        needed = (clock.spent - start) * len(ranges)
        end = clock.spent + max(clock.left / 2, _LEAST_SECONDS)
        count = max(int(len(samples) * min((end - clock.spent) / needed, 1)), 1) if ranges else 0
        for number, name in enumerate(ranges):
            if clock.spent > max(end, clock.seconds):
                progress.announce(f"there was time to try {number} of the {len(ranges)} tensors")
                break
            if number % 10 == 0:
                progress.step(f"rounding one tensor at a time ({number + 1} of {len(ranges)})")
            rounded = [run(each | {switch: np.array(number)}) for each in samples[:count]]
            errors[name] = harm(exact[:count], rounded)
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
