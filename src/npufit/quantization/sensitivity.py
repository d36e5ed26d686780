"""What it does to the outputs when one tensor alone is rounded."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from npufit import budget, progress
from npufit.model.edit import Draft, Editor
from npufit.model.graph import name_of
from npufit.model.ranges import Ranges
from npufit.quantization.calibration import STEPS, running
from npufit.tensors.compare import TOLERANCES, Answer
from npufit.tensors.guard import guard, worst
from npufit.tensors.spec import Sample

_SAMPLES_FOR_RANKING, _LARGEST_INT16 = 4, 32767
# Even past the budget, the layers to blame are worth this long.
_LEAST_SECONDS = 4.0


def hardest(
    samples: Sequence[Sample], answers: Sequence[Answer], results: Sequence[Sample]
) -> list[Sample]:
    """The samples that fare worst, as these also show where a range clips."""
    errors = [_harm([a.outputs], [b]) for a, b in zip(answers, results, strict=True)]
    order = sorted(range(len(errors)), key=lambda index: -errors[index])
    return [samples[index] for index in order[:_SAMPLES_FOR_RANKING]]


def _harm(exact: list[Sample], rounded: list[Sample]) -> float:
    return worst(guard([*map(Answer, exact)], rounded, TOLERANCES["int8"], "onnxruntime"))


def sensitivities(
    model: ir.Model, ranges: Ranges, samples: Sequence[Sample], precision: str = "int8"
) -> dict[str, float]:
    """For each tensor in `ranges`, the most harmful first. Weights are not rounded here.

    Where the time is short, it takes fewer samples, and at the worst leaves the last tensors out.
    """
    switched, switch = _with_switch(model, ranges, precision)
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
            errors[name] = _harm(exact[:count], rounded)
    return dict(sorted(errors.items(), key=lambda pair: -pair[1]))


def _with_switch(model: ir.Model, ranges: Ranges, precision: str) -> tuple[ir.Model, str]:
    """One more input says which tensor is rounded, so that one session serves all of them."""
    model = model.clone()
    graph, editor = model.graph, Editor(model)
    switch = ir.val(editor.names.fresh("rounded"), ir.DataType.INT64, ())
    graph.inputs.append(switch)
    tensors = ir.convenience.create_value_mapping(graph)
    for number, (name, (low, high)) in enumerate(ranges.items()):
        value = tensors[name]
        readers, draft = list(value.uses()), editor.draft(graph[0])
        rounded = _rounded(draft, value, low, high, precision)
        result = draft.op("Where", draft.op("Equal", switch, number), rounded, value)
        draft.keep_node()
        for node, place in readers:
            node.replace_input_with(place, result)
        if value.is_graph_output() and not value.is_graph_input():
            graph.outputs[graph.outputs.index(value)] = result
            value.name, result.name = name_of(result), name
    graph.sort()
    return model, name_of(switch)


def _rounded(draft: Draft, value: ir.Value, low: float, high: float, precision: str) -> ir.Value:
    if precision == "fp16":
        halves = draft.op("Cast", value, to=ir.DataType.FLOAT16)
        return draft.op("Cast", halves, to=ir.DataType.FLOAT)
    if precision == "int16":
        step = max(-low, high, 1e-20) / _LARGEST_INT16
        return draft.op("Mul", draft.op("Round", draft.op("Div", value, step)), step)
    step = max(high - low, 1e-20) / STEPS
    zero = np.array(round(-low / step), np.uint8)
    integers = draft.op("QuantizeLinear", value, step, zero)
    return draft.op("DequantizeLinear", integers, np.array(step, np.float32), zero)
