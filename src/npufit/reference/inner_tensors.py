"""How far two inner tensors are apart, and whether the judge takes that for rounding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.analysis.fills import FP16_LARGEST
from npufit.graph.cut import upstream
from npufit.graph.queries import name_of, reads
from npufit.graph.section import extract
from npufit.graph.stepwise import compute
from npufit.precisions import PRECISIONS, Precision
from npufit.reference.rounding.runs import MeasuredFloor
from npufit.tensors.compare import Answer, largest_errors
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array
from npufit.verdict.judge import Criteria, judge

# An attention mask's "minus infinity", and the least that compilers make of it.
_MASK, _LEAST_MASK = 1e30, 9e3
# Past this, nothing of the tensor is left, whatever the cause.
_MOST_NOISE = 0.7
_INT8_STEPS, _FEWEST_LEVELS, _VALUES_TO_LOOK_AT = 255, 8, 1 << 14


def masked(wanted: Array) -> Array:
    return np.asarray(~(np.abs(wanted.astype(np.float32, copy=False)) < _MASK))


@dataclass(frozen=True)
class Noise:
    precision: str
    tolerance: float
    # Whether errors within the tolerance go to the judge too.
    strict: bool = False

    @property
    def traits(self) -> Precision:
        return PRECISIONS[self.precision]

    def distance(self, wanted: Array, got: Array) -> float:
        """Relative to `wanted`. For integers, the share that differs; a new NaN is infinite."""
        if wanted.dtype.kind != "f":
            return float(np.mean(wanted != got)) if wanted.size else 0.0
        wanted, got = (array.astype(np.float32, copy=False).ravel() for array in (wanted, got))
        if (skipped := masked(wanted)).any():
            if (got[wanted <= -_MASK] > -_LEAST_MASK).any():
                return 1.0
            wanted, got = wanted[~skipped], got[~skipped]
        if not np.isfinite(got).all():
            return math.inf
        # A tensor of zeros has no range, so its error is absolute.
        peak = float(np.abs(wanted).max(initial=0))
        with np.errstate(over="ignore"):
            difference = (got - wanted) / (peak or 1.0)
            size = float(np.linalg.norm(wanted / peak)) if peak else math.sqrt(wanted.size or 1)
            typical = float(np.linalg.norm(difference)) / size
        if self.traits.is_coarse:
            return typical
        return max(typical, float(np.abs(difference).max(initial=0)))

    def distance_as_output(self, wanted: Array, got: Array) -> float:
        """Also by the measure of a model's outputs, which holds small slices to their own range."""
        error = self.distance(wanted, got)
        if wanted.dtype.kind != "f" or self.traits.is_coarse:
            return error
        (plain,) = largest_errors([Answer({"": wanted})], [{"": got}], self.tolerance)
        return max(error, plain.error or 0.0)

    def suspects(self, error: float) -> bool:
        """The judge takes too long for each tensor, so at first it sees only the large errors."""
        return error > self.tolerance or (self.strict and error > 0)

    def explains(
        self, got: Array, model: ir.Model, value: ir.Value, known: Mapping[ir.Value, Any]
    ) -> bool:
        """The judge's first question, asked of the steps from `known` to `value`."""
        wanted = compute(model, [value], known)[value]
        if wanted.shape != got.shape:
            return False
        if self.traits.is_coarse and self.distance(wanted, got) > _MOST_NOISE:
            return False
        if wanted.dtype.kind == "f":  # each compiler has its own number for a mask
            still_masks = masked(wanted) & ~((wanted <= -_MASK) & (got > -_LEAST_MASK))
            got = np.where(still_masks, wanted, got)
        read = (tensor for node in upstream([value], known) for tensor in reads(node))
        inputs = [tensor for tensor in dict.fromkeys(read) if tensor in known]
        name, sample = name_of(value), {name_of(tensor): known[tensor] for tensor in inputs}
        floor = MeasuredFloor(extract(model, inputs, [value]), [sample], self.precision)
        criteria = Criteria(
            [Answer({name: wanted})], {}, floor, self.precision, self.tolerance, loss_factor=None
        )
        with progress.muted():
            return judge(criteria, [{name: got.astype(wanted.dtype, copy=False)}])[0].agrees


def evident_precision(records: Sequence[Recorded]) -> str | None:
    """What the values themselves show, if they show anything."""
    kinds = [kind for record in records if (kind := _precision_of(record.array))]
    for precision in ("int8", "fp16"):
        if kinds and kinds.count(precision) >= len(kinds) / 3:
            return precision
    return None


def _precision_of(array: Array) -> str | None:
    if array.dtype.kind != "f":
        return "int8" if array.dtype.kind != "b" and array.dtype.itemsize <= 2 else None
    values = array.flat[:_VALUES_TO_LOOK_AT]
    levels = np.unique(values[np.abs(values) <= FP16_LARGEST]).astype(np.float64)
    if len(levels) < _FEWEST_LEVELS:
        return None
    steps = (levels - levels[0]) / np.diff(levels).min()
    if steps[-1] < 1.1 * _INT8_STEPS and np.abs(steps - steps.round()).mean() < 0.1:
        return "int8"
    return "fp16" if np.array_equal(levels, levels.astype(np.float16)) else "fp32"
