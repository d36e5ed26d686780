"""The verdict on a model's outputs: both questions, asked of each. See docs/verification.md."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Callable, Sequence

import numpy as np

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.results import Comparison, OutputComparison
from npufit.tensors.compare import Answer, compare
from npufit.tensors.guard import guard
from npufit.tensors.spec import Array, Sample
from npufit.verdict.boxes import detection_losses
from npufit.verdict.floor import Floor
from npufit.verdict.losses import Loss, Pair, losses
from npufit.verdict.meaning import Meaning
from npufit.verdict.sameness import MOST_OVER_FLOOR, Allowance, Errors, Excess, wrong_integers
from npufit.verdict.scale import are_probabilities, groups_of
from npufit.verdict.ties import settled

# From the original's outputs and the other model's, one mapping a sample, to an error.
Metric = Callable[[Sequence[Sample], Sequence[Sample]], float]
# From here on, squares overflow float32.
_HUGE = 1e15
# An error that is over the user's tolerance and under this is not worth the time of a floor.
_LIKE_INT8_ROUNDING = 0.25
_FEWEST_VARIED = 8
# More ways of rounding than these are tried only for an error that they may yet explain.
USUAL_DRAWS, _HOPELESS = 4, 30.0


@dataclass(frozen=True)
class Standard:
    """What a model's outputs are held to."""

    answers: Sequence[Answer]
    meanings: Mapping[str, Meaning]
    floor: Floor
    # What `error` is measured in, and its usual size.
    precision: str
    tolerance: float
    # Whether the user has given `tolerance`, so that `error` must keep within it.
    bounded: bool = False
    # How many times the usual loss of meaning is allowed. None: the user has another budget.
    patience: float | None = 1.0
    allowance: Allowance = field(default_factory=Allowance)
    seeded: bool = False
    # Whether the samples are real, many and unlike, so that the answers should vary with them.
    varied: bool = False

    def within(self, tolerance: float) -> Standard:
        """The user's own budget takes the place of the task's, and lifts the floor to itself."""
        allowance = replace(self.allowance, of_spread=max(tolerance, self.allowance.of_spread))
        return replace(self, tolerance=tolerance, bounded=True, patience=None, allowance=allowance)


def judge(standard: Standard, results: Sequence[Sample]) -> list[OutputComparison]:
    """Near-ties cost runs of the original, so they are looked into only where they may matter."""
    standard, results = _as_numbers(standard, results)
    outputs = _judge(standard, results, results)
    if all(each.agrees for each in outputs):
        return outputs
    sets = [name for name, each in standard.meanings.items() if each.task == "detections"]
    calm = [
        result
        if all(np.array_equal(answer.outputs[name], array) for name, array in result.items())
        else settled(answer.outputs, result, standard.floor.leeway(index), sets)
        for index, (answer, result) in enumerate(zip(standard.answers, results, strict=True))
    ]
    same = all(a[name] is b[name] for a, b in zip(calm, results, strict=True) for name in a)
    return outputs if same else _judge(standard, results, calm)


def _as_numbers(standard: Standard, results: Sequence[Sample]) -> tuple[Standard, Sequence[Sample]]:
    """A quantized output is judged by the numbers that it holds: one step off is rounding."""
    scaled = {name: each for name, each in standard.meanings.items() if each.scale}
    if not scaled:
        return standard, results
    types = {name: array.dtype for name, array in standard.answers[0].outputs.items()}

    def numbers(sample: Sample) -> Sample:
        return {
            n: scaled[n].numbers(a) if n in scaled and a.dtype == types[n] else a
            for n, a in sample.items()
        }

    answers = [replace(each, outputs=numbers(each.outputs)) for each in standard.answers]
    return replace(standard, answers=answers), [*map(numbers, results)]


def severity(comparison: Comparison) -> float:
    """How far the worst output is from what it is held to. Up to 1, it agrees."""

    def of(output: OutputComparison) -> float:
        if output.error is None:
            return math.inf
        if output.loss is not None and output.limit:
            share = output.loss / output.limit
        else:
            share = output.error / (comparison.tolerance or 1e-12)
        if output.agrees:
            return min(share, 1.0)
        return max(share, (output.over_floor or 0) / MOST_OVER_FLOOR, 1.0)

    return max(map(of, comparison.outputs), default=0.0)


def is_another_function(comparison: Comparison) -> bool:
    return any(each.same_function is False for each in comparison.outputs)


def is_only_imprecise(comparison: Comparison) -> bool:
    return not comparison.agrees and not is_another_function(comparison)


def by_metric(value: object, tolerance: float) -> OutputComparison:
    if not isinstance(value, (int, float, np.number)) or not value >= 0:
        raise NpufitError(f"metric returned {value!r}. Return an error: one number, 0 or more.")
    agrees = bool(value <= tolerance)
    reason = None if agrees else f"your metric is {value:.3g}, over the tolerance of {tolerance:g}"
    return OutputComparison("metric", agrees, float(value), reason=reason)


def plain_errors(standard: Standard, results: Sequence[Sample]) -> Sequence[OutputComparison]:
    """Each output's `error`, which only a given tolerance turns into a verdict."""
    standard, results = _as_numbers(standard, results)
    measure = guard if standard.precision == "int8" else compare
    return measure(standard.answers, results, standard.tolerance, "onnxruntime").outputs


def _judge(
    standard: Standard, results: Sequence[Sample], calm: Sequence[Sample]
) -> list[OutputComparison]:
    outputs = plain_errors(standard, calm)
    boxes = [name for name, each in standard.meanings.items() if each.task == "detections"]
    whole = {*boxes} <= {each.name for each in outputs if each.error is not None}
    detections = []
    if boxes and whole and standard.patience:
        wanted = [answer.outputs for answer in standard.answers]
        detections = detection_losses(standard.meanings, wanted, calm, standard.precision)
    return [
        _output(standard, each, results, calm, detections if each.name in boxes else [])
        for each in outputs
    ]


def _output(
    standard: Standard,
    plain: OutputComparison,
    results: Sequence[Sample],
    calm: Sequence[Sample],
    detections: Sequence[Loss],
) -> OutputComparison:
    name = plain.name
    meaning = standard.meanings.get(name, Meaning())
    plain = replace(plain, task=meaning.task)
    if plain.error is None:  # another shape or type, or a new NaN
        return replace(plain, same_function=False, reason=plain.detail)
    too_far = f"the error is {plain.error:.2g}, over --tolerance {standard.tolerance:g}"
    over = standard.bounded and not plain.agrees
    if over and standard.precision == "int8" and plain.error < _LIKE_INT8_ROUNDING:
        return replace(plain, reason=too_far)
    by_shape = defaultdict(list)
    for index, answer in enumerate(standard.answers):
        by_shape[answer.outputs[name].shape].append(index)
    excesses, lost = [Excess(0.0, "")], list(detections)
    faults: list[str] = []
    for samples in by_shape.values():
        wanted = [standard.answers[index].outputs[name] for index in samples]
        got = [calm[index][name] for index in samples]
        if all(map(np.array_equal, wanted, got)):
            continue
        pair = pair_of(standard, meaning, np.stack(wanted), np.stack(got))
        if pair.wanted.dtype.kind == "f":
            excesses.append(_excess(standard, name, pair, samples))
        elif not standard.bounded or not standard.allowance.of_spread:
            raw = [results[index][name] for index in samples]
            made = np.stack(raw) if {each.shape for each in raw} == {wanted[0].shape} else pair.got
            faults += filter(None, [wrong_integers(pair.wanted, made, pair.got)])
        lost += losses(pair) if standard.patience and not detections else []
    excess = max(excesses, key=lambda each: each.times)
    if excess.times > MOST_OVER_FLOOR:
        faults.append(
            f"{excess.where}, the error is {excess.times:,.0f} times what "
            f"{standard.floor.precision} rounding explains"
        )
    reasons = faults[:1]
    if loss := max(lost, key=lambda each: each.share_of_limit, default=None):
        limit = loss.limit * (standard.patience or 1.0)
        plain = replace(plain, loss=loss.amount, limit=limit, measure=loss.measure)
        if loss.amount > limit:
            changes = f": {loss.changes}" if loss.changes else ""
            reasons.append(f"the {loss.measure} is {loss.amount:.2g}, over {limit:.2g}{changes}")
    reasons += [too_far] * over
    return replace(
        plain,
        agrees=not reasons,
        detail=plain.detail or _ties(name, standard, results, calm),
        same_function=not faults,
        over_floor=excess.times,
        reason="; and ".join(reasons) or None,
    )


def _ties(
    name: str, standard: Standard, results: Sequence[Sample], calm: Sequence[Sample]
) -> str | None:
    moved = sum(not np.array_equal(a[name], b[name]) for a, b in zip(results, calm, strict=True))
    return f"near-ties fall the other way on {moved} of the samples" if moved else None


def pair_of(standard: Standard, meaning: Meaning, wanted: Array, got: Array) -> Pair:
    groups = []
    if wanted.dtype.kind == "f":
        finite = np.isfinite(wanted)
        wanted, got = (np.where(finite, each, 0) for each in (wanted, got))
        huge = max(float(np.abs(each).max(initial=0)) for each in (wanted, got)) > _HUGE
        wide = np.float64 if huge else np.promote_types(wanted.dtype, np.float32)
        wanted, got = wanted.astype(wide, copy=False), got.astype(wide, copy=False)
        groups = groups_of(wanted)
    varied = standard.varied and len(wanted) >= _FEWEST_VARIED
    return Pair(wanted, got, meaning, groups, standard.floor.precision, standard.seeded, varied)


def errors_of(standard: Standard, pair: Pair) -> Errors:
    rivals = pair.meaning.form == "probabilities" and are_probabilities(pair.wanted)
    return Errors(
        pair.wanted, pair.got, pair.groups, pair.precision, standard.allowance, rivals=rivals
    )


def _excess(standard: Standard, name: str, pair: Pair, samples: Sequence[int]) -> Excess:
    """Against ever more ways of rounding, until one explains the error or none is left."""
    errors = errors_of(standard, pair)
    best = errors.excess(samples)
    for draw in count():
        if best.times <= MOST_OVER_FLOOR or (draw >= USUAL_DRAWS and best.times > _HOPELESS):
            break
        noises = [standard.floor.noise(draw, index) or {} for index in samples]
        if any(name not in each or each[name].shape != pair.wanted.shape[1:] for each in noises):
            break
        errors.add_draw(np.stack([each[name] for each in noises]))
        excess = errors.excess(samples)
        # The ways of int8 are of unlike sizes, so their differences are no chance.
        if excess.times > MOST_OVER_FLOOR and pair.precision != "int8" and draw % 3 == 0:
            excess = replace(excess, times=excess.times / errors.scatter(samples))
        best = min(best, excess, key=lambda each: each.times)
    return best
