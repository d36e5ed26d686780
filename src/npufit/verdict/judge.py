"""The verdict on a model's outputs: both questions, asked of each. See docs/verification.md."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Callable, Sequence

import numpy as np

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.precisions import PRECISIONS, Precision
from npufit.results import OutputComparison
from npufit.tensors.compare import Answer, PlainError, largest_errors
from npufit.tensors.spec import Array, Sample
from npufit.tensors.typical_error import rms, typical_errors
from npufit.verdict.boxes import detection_losses
from npufit.verdict.floor import Floor, TieTolerance
from npufit.verdict.losses import Loss, losses
from npufit.verdict.meaning import Meaning
from npufit.verdict.no_result import with_dead_rows, with_idle_classes
from npufit.verdict.pair import Pair
from npufit.verdict.reading import Detections, Reader
from npufit.verdict.sameness import MOST_OVER_FLOOR, Allowance, Errors, Excess, wrong_integers
from npufit.verdict.scale import are_probabilities, groups_of
from npufit.verdict.ties import settled
from npufit.verdict.top_class import are_rivals, at_least, has_top_class, kept_classes

# From the original's outputs and the other model's, one mapping a sample, to an error.
Metric = Callable[[Sequence[Sample], Sequence[Sample]], float]
# From here on, squares overflow float32.
_HUGE = 1e15
# An error that is over the user's tolerance and under this is not worth the time of a floor.
_LIKE_INT8_ROUNDING = 0.25
_FEWEST_VARIED = 8
MOST_OVER_THE_BUILD = 3.0
# More ways of rounding than these are tried only for an error that they may yet explain.
USUAL_DRAWS, _HOPELESS = 4, 30.0


@dataclass(frozen=True)
class Criteria:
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
    loss_factor: float | None = 1.0
    allowance: Allowance = field(default_factory=Allowance)
    seeded: bool = False
    # Whether the samples are real, many and unlike, so that the answers should vary with them.
    varied: bool = False
    # False: other samples have answered the first question, whose floor takes long.
    asks_sameness: bool = True
    # What an int8 build gave for these samples. Its floor is wide, so a board is held to this too.
    built: Sequence[Sample] = ()
    # The tail that makes the detections. None: the meanings say how to read them.
    reader: Reader | None = None

    @property
    def traits(self) -> Precision:
        return PRECISIONS[self.precision]

    def within(self, tolerance: float) -> Criteria:
        """The user's own budget takes the place of the task's, and lifts the floor to itself."""
        allowance = replace(self.allowance, of_spread=max(tolerance, self.allowance.of_spread))
        own = replace(
            self, tolerance=tolerance, bounded=True, loss_factor=None, allowance=allowance
        )
        return replace(own, built=())

    def most_error(self, name: str) -> float:
        """Where it is `bounded`. In floats, a tolerance excuses no wrong integer."""
        exact = self.answers[0].outputs[name].dtype.kind != "f" and not self.traits.is_coarse
        return 0.0 if exact else self.tolerance

    @property
    def outputs(self) -> list[Sample]:
        return [answer.outputs for answer in self.answers]

    @cached_property
    def readings(self) -> list[Mapping[str, Meaning]]:
        """The meanings that need no name, and then those that names suggest. All must hold."""
        unnamed = {name: meaning.unnamed or meaning for name, meaning in self.meanings.items()}
        return [unnamed] if unnamed == self.meanings else [unnamed, self.meanings]

    def ties(self, sample: int, got: Sample | None = None) -> TieTolerance:
        """What is no result counts as one too, where the samples have a sure detection."""
        ties, meanings, outputs = self.floor.ties(sample), self.readings[-1], self.outputs[sample]
        names = [
            name for name, own in meanings.items() if own.task == "detections" and not own.scale
        ]
        if not names or not self._detects:
            return ties
        reader, got = self.reader or Reader.of(meanings), got or outputs
        alike = all(got[name].shape == outputs[name].shape for name in names)
        if reader.dead and alike and self.traits.is_coarse and not ties.selections:
            ties = with_dead_rows(ties, outputs, reader.dead(outputs, got))
        return with_idle_classes(ties, outputs, names, reader)

    @cached_property
    def _detects(self) -> bool:
        return (self.reader or Reader.of(self.readings[-1])).is_sure_of_any(self.outputs)

    def by_shape(self, name: str) -> list[list[int]]:
        """The numbers of the samples, for each shape that the output takes."""
        samples = defaultdict(list)
        for index, answer in enumerate(self.answers):
            samples[answer.outputs[name].shape].append(index)
        return list(samples.values())

    def built_at(self, name: str, samples: Sequence[int]) -> Array | None:
        shape = self.answers[samples[0]].outputs[name].shape
        if not self.built or any(self.built[index][name].shape != shape for index in samples):
            return None
        return np.stack([self.built[index][name] for index in samples])


def judge(criteria: Criteria, results: Sequence[Sample]) -> list[OutputComparison]:
    """Near-ties cost runs of the original, so they are looked into only where they may matter."""
    criteria, results = _as_numbers(criteria, results)
    outputs = _judge(criteria, results, results)
    if all(output.agrees for output in outputs):
        return outputs
    sets = [name for name, meaning in criteria.readings[0].items() if meaning.task == "detections"]
    calm = [
        result
        if all(np.array_equal(answer.outputs[name], array) for name, array in result.items())
        else settled(answer.outputs, result, criteria.ties(index, result), sets)
        for index, (answer, result) in enumerate(zip(criteria.answers, results, strict=True))
    ]
    same = all(a[name] is b[name] for a, b in zip(calm, results, strict=True) for name in a)
    return outputs if same else _judge(criteria, results, calm)


def _as_numbers(criteria: Criteria, results: Sequence[Sample]) -> tuple[Criteria, Sequence[Sample]]:
    """A quantized output is judged by the numbers that it holds: one step off is rounding."""
    scaled = {name: meaning for name, meaning in criteria.meanings.items() if meaning.scale}
    types = {name: array.dtype for name, array in criteria.answers[0].outputs.items()}
    if all(types[name].kind == "f" for name in scaled):
        return criteria, results

    def numbers(sample: Sample) -> Sample:
        return {
            n: scaled[n].numbers(a) if n in scaled and a.dtype == types[n] else a
            for n, a in sample.items()
        }

    answers = [replace(answer, outputs=numbers(answer.outputs)) for answer in criteria.answers]
    built, reader = [*map(numbers, criteria.built)], criteria.reader

    def pictures(sample: Sample) -> list[Detections]:  # a tail takes the outputs as they are
        assert criteria.reader is not None
        own = {n: meaning.integers(sample[n]).astype(types[n]) for n, meaning in scaled.items()}
        return criteria.reader.pictures({**sample, **own})

    reader = reader and replace(reader, pictures=pictures, dead=None)
    return replace(criteria, answers=answers, built=built, reader=reader), [*map(numbers, results)]


def by_metric(value: object, tolerance: float) -> OutputComparison:
    if not isinstance(value, (int, float, np.number)) or not value >= 0:
        raise NpufitError(f"metric returned {value!r}. Return an error: one number, 0 or more.")
    agrees = bool(value <= tolerance)
    reason = None if agrees else f"your metric is {value:.3g}, over the tolerance of {tolerance:g}"
    return OutputComparison("metric", agrees, float(value), reason=reason)


def plain_errors(criteria: Criteria, results: Sequence[Sample]) -> Sequence[PlainError]:
    """Each output's `error`, which only a given tolerance turns into a verdict."""
    criteria, results = _as_numbers(criteria, results)
    measure = typical_errors if criteria.traits.is_coarse else largest_errors
    return measure(criteria.answers, results, criteria.tolerance)


def _judge(
    criteria: Criteria, results: Sequence[Sample], calm: Sequence[Sample]
) -> list[OutputComparison]:
    errors = plain_errors(criteria, calm)
    sound, wanted = {error.name for error in errors if error.error is not None}, criteria.outputs
    readings = []
    for meanings in criteria.readings if criteria.loss_factor else ():
        boxes = {name for name, meaning in meanings.items() if meaning.task == "detections"}
        found = boxes and boxes <= sound
        reader = criteria.reader or Reader.of(meanings)
        lost = detection_losses(reader, wanted, calm, criteria.precision) if found else []
        readings.append((meanings, dict.fromkeys(boxes, lost)))
    return [_output(criteria, error, results, calm, readings) for error in errors]


def _output(
    criteria: Criteria,
    plain: PlainError,
    results: Sequence[Sample],
    calm: Sequence[Sample],
    readings: Sequence[tuple[Mapping[str, Meaning], Mapping[str, Sequence[Loss]]]],
) -> OutputComparison:
    """Each of the `readings` comes with what the detections lose in it, by output."""
    name, task = plain.name, criteria.meanings.get(plain.name, Meaning()).task
    made = OutputComparison(name, False, plain.error, plain.detail, task=task)
    if plain.error is None:
        return replace(made, same_function=False, same_shape=plain.same_shape, reason=plain.detail)
    pairs = list(_pairs(criteria, name, results, calm))
    made = _with_top1(made, criteria, results, calm)
    too_far = f"the error is {plain.error:.2g}, over --tolerance {criteria.tolerance:g}"
    over = criteria.bounded and plain.error > criteria.most_error(name)
    if over and criteria.traits.is_coarse and plain.error < _LIKE_INT8_ROUNDING:
        return replace(made, reason=too_far)
    faults, times = _faults(criteria, name, pairs) if criteria.asks_sameness else ([], None)
    reasons = faults[:1]
    lost: list[Loss] = []
    for meanings, detections in readings:
        meaning = meanings.get(name, Meaning())
        lost += detections.get(name) or [
            loss for _, pair in pairs for loss in losses(replace(pair, meaning=meaning))
        ]
    if loss := max(lost, key=lambda own: own.share_of_limit, default=None):
        limit = loss.limit * (criteria.loss_factor or 1.0)
        made = replace(made, loss=loss.amount, limit=limit, measure=loss.measure)
        if loss.amount > limit:
            changes = f": {loss.changes}" if loss.changes else ""
            reasons.append(f"the {loss.measure} is {loss.amount:.2g}, over {limit:.2g}{changes}")
    reasons += [too_far] * over
    return replace(
        made,
        agrees=not reasons,
        detail=plain.detail or _ties(name, criteria, results, calm),
        same_function=not faults,
        over_floor=times,
        reason="; and ".join(reasons) or None,
    )


def _pairs(
    criteria: Criteria, name: str, results: Sequence[Sample], calm: Sequence[Sample]
) -> Iterator[tuple[list[int], Pair]]:
    """One for each shape that the output takes, with the numbers of its samples."""
    for samples in criteria.by_shape(name):
        wanted = np.stack([criteria.answers[index].outputs[name] for index in samples])
        got = np.stack([calm[index][name] for index in samples])
        raw = [results[index][name] for index in samples]
        made = np.stack(raw) if {array.shape for array in raw} == {wanted.shape[1:]} else got
        if not np.array_equal(wanted, made):
            yield samples, replace(pair_of(criteria, name, wanted, got), unsettled=made)


def _with_top1(
    made: OutputComparison, criteria: Criteria, results: Sequence[Sample], calm: Sequence[Sample]
) -> OutputComparison:
    """Only for rival classes in int8, where it is part of the verdict."""
    meaning, precision = criteria.meanings.get(made.name, Meaning()), criteria.floor.precision
    coarse = PRECISIONS[precision].is_coarse
    if not (coarse and has_top_class(meaning, precision) and are_rivals(meaning)):
        return made
    if criteria.answers[0].outputs[made.name].dtype.kind == "b":
        return made
    kept: list[bool] = []
    for samples in criteria.by_shape(made.name):
        wanted = np.stack([criteria.answers[index].outputs[made.name] for index in samples])
        own = results if results[samples[0]][made.name].shape == wanted.shape[1:] else calm
        got = np.stack([own[index][made.name] for index in samples])
        pair = replace(pair_of(criteria, made.name, wanted, got), meaning=meaning)
        kept += kept_classes(pair) if wanted.size else []
    if not kept:
        return made
    share = sum(kept) / len(kept)
    made = replace(made, task="classes", top1_agreement=share, top1_samples=len(kept))
    return replace(made, top1_at_least=at_least(share, len(kept)))


def _faults(
    criteria: Criteria, name: str, pairs: Sequence[tuple[list[int], Pair]]
) -> tuple[list[str], float]:
    """The first question: what rounding does not explain, and the error over the floor."""
    excesses = [Excess(0.0, "")]
    faults: list[str] = []
    for samples, pair in pairs:
        if pair.wanted.dtype.kind == "f":
            excesses.append(_excess(criteria, name, pair, samples))
            faults += _beyond_the_build(criteria, name, pair, samples)
        elif not criteria.bounded or not criteria.allowance.of_spread:
            assert pair.unsettled is not None
            faults += filter(None, [wrong_integers(pair.wanted, pair.unsettled, pair.got)])
    excess = max(excesses, key=lambda own: own.times)
    if excess.times > MOST_OVER_FLOOR:
        faults.append(
            f"{excess.where}, the error is {excess.times:,.0f} times what "
            f"{criteria.floor.precision} rounding explains"
        )
    return faults, excess.times


def _ties(
    name: str, criteria: Criteria, results: Sequence[Sample], calm: Sequence[Sample]
) -> str | None:
    moved = sum(not np.array_equal(a[name], b[name]) for a, b in zip(results, calm, strict=True))
    return f"near-ties fall the other way on {moved} of the samples" if moved else None


def pair_of(criteria: Criteria, name: str, wanted: Array, got: Array) -> Pair:
    """In the meaning that the output has without any name."""
    groups = []
    if wanted.dtype.kind == "f":
        finite = np.isfinite(wanted)
        wanted, got = (np.where(finite, array, 0) for array in (wanted, got))
        huge = max(float(np.abs(array).max(initial=0)) for array in (wanted, got)) > _HUGE
        wide = np.float64 if huge else np.promote_types(wanted.dtype, np.float32)
        wanted, got = wanted.astype(wide, copy=False), got.astype(wide, copy=False)
        groups = groups_of(wanted)
    varied = criteria.varied and len(wanted) >= _FEWEST_VARIED
    meaning = criteria.readings[0].get(name, Meaning())
    return Pair(wanted, got, meaning, groups, criteria.floor.precision, criteria.seeded, varied)


def errors_of(criteria: Criteria, pair: Pair, grid: Array | None = None) -> Errors:
    rivals = pair.meaning.form == "probabilities" and are_probabilities(pair.wanted)
    given = pair.wanted, pair.got, pair.groups, pair.precision, criteria.allowance
    return Errors(*given, rivals=rivals, grid=grid)


def draws_of(criteria: Criteria, name: str, samples: Sequence[int]) -> Iterator[Array]:
    """How far each way of rounding moves the output on these samples."""
    shape = criteria.answers[samples[0]].outputs[name].shape
    for draw in count():
        noises = [criteria.floor.noise(draw, index) or {} for index in samples]
        if any(name not in noise or noise[name].shape != shape for noise in noises):
            return
        yield np.stack([noise[name] for noise in noises])


def widest_floor(errors: Errors, draws: Iterable[Array]) -> tuple[Array, Array]:
    """As `Errors.floor`. The verdict takes the number of draws that explains an error best."""
    floors = [errors.floor()]
    for noise in draws:
        errors.add_draw(noise)
        floors.append(errors.floor())
    return max(floors, key=lambda floor: float(np.log(floor[0]).mean()))


def near_the_build(built_errors: Array) -> float:
    """The most that the RMS error may be. Both are in units of the floor."""
    # The error of a few values is now and then small by chance.
    chance = 1 + 1 / math.sqrt(built_errors[0].size)
    return max(MOST_OVER_THE_BUILD * rms(built_errors), 1) * chance


def _beyond_the_build(
    criteria: Criteria, name: str, pair: Pair, samples: Sequence[int]
) -> list[str]:
    if (built := criteria.built_at(name, samples)) is None:
        return []
    own = pair_of(criteria, name, pair.wanted, built)
    errors = errors_of(criteria, own)
    units, _ = widest_floor(errors, draws_of(criteria, name, samples))
    if rms(errors.of(pair.got) / units) <= near_the_build(errors.of(own.got) / units):
        return []
    return [f"the error is over {MOST_OVER_THE_BUILD:g} times what it was in the build"]


def _excess(criteria: Criteria, name: str, pair: Pair, samples: Sequence[int]) -> Excess:
    """Against ever more ways of rounding, until one explains the error or none is left."""
    built = criteria.built_at(name, samples)
    errors = errors_of(criteria, pair, None if built is None else np.nan_to_num(built))
    best = errors.excess(samples)
    draws = draws_of(criteria, name, samples)
    for draw in count():
        if best.times <= MOST_OVER_FLOOR or (draw >= USUAL_DRAWS and best.times > _HOPELESS):
            break
        if (noise := next(draws, None)) is None:
            break
        errors.add_draw(noise)
        excess = errors.excess(samples)
        # The ways of int8 are of unlike sizes, so their differences are no chance.
        if excess.times > MOST_OVER_FLOOR and not pair.traits.is_coarse and draw % 3 == 0:
            excess = replace(excess, times=excess.times / errors.scatter(samples))
        best = min(best, excess, key=lambda own: own.times)
    return best
