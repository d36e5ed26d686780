"""Choosing the one sample that a bundle keeps, so that `verify` on a board can show a fault."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from npufit.runtime.stored_sample import stored_form, write_sample
from npufit.runtime.stored_standard import write_standard
from npufit.stages.job.reference import Reference
from npufit.tensors.compare import TOLERANCES
from npufit.tensors.spec import Sample
from npufit.verdict.floor import KnownFloor
from npufit.verdict.judge import USUAL_DRAWS, Standard, judge, plain_errors
from npufit.verdict.samples import is_telling

# The loss on one sample strays further than that on all of them.
_PATIENCE_FOR_ONE = 2.0


def store_sample(
    folder: Path, reference: Reference, results: Sequence[Sample], precision: str
) -> float:
    """Writes the hardest telling sample that agrees by itself, and returns its tolerance."""
    whole = reference.standard(precision, "built")
    errors = [
        max(each.error or 0.0 for each in plain_errors(replace(whole, answers=[answer]), [result]))
        for answer, result in zip(reference.answers, results, strict=True)
    ]
    telling = [is_telling(*each) for each in zip(reference.samples, reference.answers, strict=True)]
    order = sorted(range(len(errors)), key=lambda index: (not telling[index], -errors[index]))
    for index in order[: max(sum(telling), 1)]:
        stored = stored_form(reference.samples[index], reference.answers[index])
        # Huge outputs that are exact are copies, whose floor would take long and say nothing.
        source = (
            whole.floor if errors[index] or not stored.kept else KnownFloor(whole.floor.precision)
        )
        noises = takewhile(bool, (source.noise(draw, index) for draw in range(USUAL_DRAWS)))
        draws = [[stored.subset(each or {})] for each in noises]
        leeway = source.leeway(index)
        leeway = replace(
            leeway, seen={n: a for n, a in leeway.seen.items() if n not in stored.kept}
        )
        floor = KnownFloor(whole.floor.precision, draws, [leeway])
        standard = replace(whole, answers=[stored.answer], floor=floor)
        if stored.kept:  # what is left of a huge output no longer reads as its task does
            standard = replace(standard, meanings={})
        if agrees := _agrees(standard, stored.subset(results[index])):
            break
    if not agrees:  # then `verify` asks only that the board is about as close as this build
        standard = standard.within(2 * errors[index])
    write_sample(folder, stored)
    write_standard(
        folder, replace(standard, patience=standard.patience and _PATIENCE_FOR_ONE), floor
    )
    if reference.metric:  # its budget is in the units of a function that the board does not have
        return max(TOLERANCES[whole.precision], 2 * errors[index])
    return standard.tolerance


def _agrees(standard: Standard, result: Sample) -> bool:
    return all(each.agrees for each in judge(standard, [result]))
