"""Choosing the one sample that a bundle keeps, so that `verify` on a board can show a fault."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from npufit.precisions import PRECISIONS
from npufit.reference.reference import Reference
from npufit.runtime.stored_criteria import write_criteria
from npufit.runtime.stored_sample import BUILT, StoredSample, stored_form, write_each, write_steps
from npufit.tensors.spec import Sample
from npufit.verdict.floor import Floor, KnownFloor
from npufit.verdict.judge import USUAL_DRAWS, judge, plain_errors
from npufit.verdict.samples import is_informative

# The loss on one sample strays further than that on all of them.
_LOSS_FACTOR_FOR_ONE = 2.0
_FEWEST_STEPS, _MOST_STEPS, _MOST_STEP_VALUES = 4, 64, 1 << 20


def store_sample(
    folder: Path, reference: Reference, results: Sequence[Sample], precision: str
) -> float:
    """Writes the hardest informative sample that agrees by itself, and returns its tolerance.

    Of a stream it writes the first steps, so that a board shows its drift too.
    """
    whole = reference.criteria(precision, "built")
    errors = [
        max(p.error or 0.0 for p in plain_errors(replace(whole, answers=[answer]), [result]))
        for answer, result in zip(reference.answers, results, strict=True)
    ]
    for chosen in _choices(reference, errors):
        stored = [stored_form(reference.given(index), reference.answers[index]) for index in chosen]
        error, cut = max(errors[index] for index in chosen), any(step.kept for step in stored)
        # Huge outputs that are exact are copies, whose floor would take long and say nothing.
        source = whole.floor if error or not cut else KnownFloor(whole.floor.precision)
        floor = _known_floor(source, dict(zip(chosen, stored, strict=True)))
        criteria = replace(whole, answers=[step.answer for step in stored], floor=floor)
        if cut:  # what is left of a huge output no longer reads as its task does
            criteria = replace(criteria, meanings={}, reader=None)
        got = [step.subset(results[index]) for index, step in zip(chosen, stored, strict=True)]
        if all(output.agrees for output in judge(criteria, got)):
            break
    else:  # then `verify` asks only that the board is about as close as this build
        criteria = criteria.within(2 * error)
    tolerance = criteria.tolerance
    if reference.metric:  # its budget is in the units of a function that the board does not have
        tolerance = max(PRECISIONS[whole.precision].tolerance, 2 * error)
    loss_factor = criteria.loss_factor and _LOSS_FACTOR_FOR_ONE
    folder.mkdir(exist_ok=True)
    write_steps(folder, stored)
    if PRECISIONS[floor.precision].is_coarse:
        write_each(folder / BUILT, got)
    write_criteria(folder, replace(criteria, loss_factor=loss_factor, tolerance=tolerance), floor)
    return tolerance


def _choices(reference: Reference, errors: Sequence[float]) -> list[Sequence[int]]:
    if reference.state:
        first = (*reference.samples[0].values(), *reference.answers[0].outputs.values())
        fitting = max(_MOST_STEP_VALUES // max(sum(a.size for a in first), 1), _FEWEST_STEPS)
        return [range(min(fitting, _MOST_STEPS, len(errors), *reference.starts[1:]))]
    informative = [
        is_informative(*pair) for pair in zip(reference.samples, reference.answers, strict=True)
    ]
    order = sorted(range(len(errors)), key=lambda index: (not informative[index], -errors[index]))
    return [[index] for index in order[: max(sum(informative), 1)]]


def _known_floor(floor: Floor, stored: Mapping[int, StoredSample]) -> KnownFloor:
    draws = (
        [sample.subset(floor.noise(draw, index) or {}) for index, sample in stored.items()]
        for draw in range(USUAL_DRAWS)
    )
    draws_made, all_ties = list(takewhile(all, draws)), []
    for index, sample in stored.items():
        ties = floor.ties(index)
        seen = {name: arrays for name, arrays in ties.seen.items() if name not in sample.kept}
        all_ties.append(replace(ties, seen=seen))
    return KnownFloor(floor.precision, draws_made, all_ties)
