"""From a fitted model to the fastest build of it for this machine."""

import math
from dataclasses import replace
from pathlib import Path

from npufit.backends.copy.backend import copied_nodes
from npufit.building.search.integers import exact_integers
from npufit.building.search.plan import Trial
from npufit.building.search.search import Search
from npufit.building.speed.entries import Entry, by_copy, entries, in_other_forms
from npufit.building.speed.tuning import Tuner
from npufit.errors import NpufitError
from npufit.job.job import Job
from npufit.runtime.domain import Domain, intersection
from npufit.timings import Tuning


def require_tunable(job: Job) -> None:
    seconds = job.options.tune
    if seconds is not None and not 0 < seconds < math.inf:
        raise NpufitError(f"--tune is {seconds}. Give a number of seconds, such as 120.")
    if seconds and (job.target.profile.chip != "cpu" or not job.compiles or job.options.place):
        raise NpufitError(
            "--tune times a whole model on this machine. Give --target cpu, without --no-compiler "
            "and --place."
        )


def races(job: Job) -> bool:
    """Without --tune nothing is timed, but large patches are still copied."""
    target = job.target
    plain = target.profile.chip == "cpu" and job.compiles and not (target.engine or job.constraints)
    copies = plain and not job.traits.is_integer and copied_nodes(job.source.simplified.graph)
    return bool(job.options.tune or copies)


def compiles_before_racing(job: Job) -> bool:
    """A race builds its own entries, and needs a compile only to choose the int8 model."""
    return job.compiles and (job.traits.needs_calibration or not races(job))


def fastest(search: Search, best: Trial, scratch: Path) -> tuple[Trial, Tuning | None]:
    job, seconds = search.job, None if search.interrupted else search.job.options.tune
    if not best.agrees or (search.interrupted and best.judgement):
        return best, None
    source, model = job.source, best.judgement.model if best.judgement else best.fitted.model
    found: list[Entry] = [*filter(None, [by_copy(job.target.profile.backend, model)])]
    if seconds:
        untouched = None if best.judgement else source.as_given
        try:
            found = [*entries(job.target, untouched, model, job.allowed.disabled)]
            if quantizer := search.builder.quantizer(best):
                found = [*in_other_forms(found, quantizer, best.plan.int8)]
        except KeyboardInterrupt:
            search.interrupted = True
            return fastest(search, best, scratch)
    known = source.indices.domain()
    found = [*filter(None, (_with_exact_integers(job, entry, best, known) for entry in found))]
    reference = best.fitted.held_to(job.reference)
    tuner = Tuner(job.target, reference, scratch, seconds or 0)
    winner = tuner.best(found)
    search.interrupted |= tuner.interrupted
    if winner is None:  # the plain build says why
        return best if best.judgement else Search(job, scratch).best(), None
    own = [] if winner.entry.model is source.as_given and source.original else best.fitted.rewrites
    return replace(
        best,
        plan=replace(best.plan, int8=winner.entry.int8 or best.plan.int8),
        target=winner.entry.target(job.target),
        fitted=replace(best.fitted, rewrites=[*own, *winner.entry.rewrites]),
        comparisons=[*best.comparisons[:1], *winner.judgement.comparisons],
        judgement=winner.judgement,
        domain=intersection(best.domain, winner.entry.integers.domain),
    ), winner.tuning


def _with_exact_integers(job: Job, entry: Entry, best: Trial, known: Domain) -> Entry | None:
    """The untouched model lacks the shapes for this, so it races only if it can stay whole."""
    untouched = entry.model is job.source.as_given
    model = best.fitted.model if untouched else entry.model
    integers = exact_integers(job, replace(entry.target(job.target), engine=None), model, known)
    return None if untouched and integers.moved else replace(entry, integers=integers)
