"""What it does to the outputs when one tensor alone is rounded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from npufit import budget, progress
from npufit.analysis.ranges import Ranges
from npufit.graph.edit import Editor
from npufit.graph.queries import name_of
from npufit.precisions import PRECISIONS
from npufit.reference.rounding.alone import rounded_alone
from npufit.tensors.compare import Answer
from npufit.tensors.spec import Array, Sample
from npufit.tensors.typical_error import typical_errors
from npufit.transforms.quantization.calibration import sample_runs, tensor_values
from npufit.verdict.boxes import detection_losses
from npufit.verdict.reading import Reader

_SAMPLES_FOR_RANKING, _MOST_BYTES = 4, 1 << 29
# Even past the budget, the layers to blame are worth this long.
_LEAST_SECONDS = 3.0


def hardest(
    samples: Sequence[Sample],
    answers: Sequence[Answer],
    results: Sequence[Sample],
    reader: Reader | None = None,
) -> list[Sample]:
    """The samples that fare worst, as these also show where a range clips."""
    errors = [
        (bool(reader and reader.is_sure_of_any([a.outputs])), _harm([a.outputs], [b], reader))
        for a, b in zip(answers, results, strict=True)
    ]
    order = sorted(range(len(errors)), key=errors.__getitem__, reverse=True)
    return [samples[index] for index in order[:_SAMPLES_FOR_RANKING]]


def _harm(exact: Sequence[Sample], rounded: Sequence[Sample], reader: Reader | None) -> float:
    """To a detector, only what its detections lose."""
    if reader and (lost := detection_losses(reader, exact, rounded, "int8")):
        return sum(loss.amount for loss in lost)
    errors = typical_errors([*map(Answer, exact)], rounded, PRECISIONS["int8"].tolerance)
    return max(error.size for error in errors)


def sensitivities(
    model: ir.Model,
    ranges: Ranges,
    samples: Sequence[Sample],
    precision: str,
    reader: Reader | None = None,
) -> dict[str, float]:
    """For each tensor in `ranges`, the most harmful first. Weights are not rounded here.

    Where the time is short, it takes fewer samples, and at the worst leaves the last tensors out.
    """
    shifted, shifts = _with_shifts(model, list(ranges))
    values = ir.convenience.create_value_mapping(model.graph)
    zeros = {shifts[name]: np.zeros((), _type_of(values[name])) for name in ranges}
    clock, errors, tensors = budget.current(), {}, list[Sample]()
    for sample in tensor_values(model, list(ranges), samples) if ranges else ():
        tensors.append(sample)
        if sum(array.nbytes for array in sample.values()) * (len(tensors) + 1) > _MOST_BYTES:
            break
    with sample_runs(shifted, [*map(name_of, model.graph.outputs)]) as run:
        start = clock.spent
        exact = [run(sample | zeros) for sample in samples[: len(tensors)]]
        needed = (clock.spent - start) * len(ranges)
        end = clock.spent + max(clock.left / 2, _LEAST_SECONDS)
        count = max(int(len(exact) * min((end - clock.spent) / needed, 1)), 1) if ranges else 0
        for number, (name, ends) in enumerate(ranges.items()):
            if clock.spent > max(end, clock.seconds):
                progress.announce(f"there was time to try {number} of the {len(ranges)} tensors")
                break
            if number % 10 == 0:
                progress.step(f"rounding one tensor at a time ({number + 1} of {len(ranges)})")
            moves = (_shift(values[name], own[name], ends, precision) for own in tensors[:count])
            feeds = zip(samples, moves, strict=False)
            rounded = [run(sample | zeros | {shifts[name]: move}) for sample, move in feeds]
            errors[name] = _harm(exact[:count], rounded, reader)
    return dict(sorted(errors.items(), key=lambda pair: -pair[1]))


def _type_of(value: ir.Value) -> np.dtype[Any]:
    return (value.dtype or ir.DataType.FLOAT).numpy()


def _shift(value: ir.Value, array: Array, ends: tuple[float, float], precision: str) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        moved = rounded_alone(value, array, ends, precision) - array
    return np.where(np.isfinite(array), moved, 0).astype(array.dtype)


def _with_shifts(model: ir.Model, names: Sequence[str]) -> tuple[ir.Model, dict[str, str]]:
    """A new input is added to each of these tensors, so that one session serves all of them."""
    model = model.clone()
    graph, editor, shifts = model.graph, Editor(model), {}
    tensors = ir.convenience.create_value_mapping(graph)
    for name in names:
        value = tensors[name]
        shift = ir.val(editor.names.fresh("shift"), value.dtype or ir.DataType.FLOAT)
        graph.inputs.append(shift)
        shifts[name] = name_of(shift)
        readers, draft = list(value.uses()), editor.draft(graph[0])
        result = draft.op("Add", value, shift)
        draft.keep_node()
        for node, place in readers:
            node.replace_input_with(place, result)
        if value.is_graph_output() and not value.is_graph_input():
            graph.outputs[graph.outputs.index(value)] = result
            value.name, result.name = name_of(result), name
    graph.sort()
    return model, shifts
