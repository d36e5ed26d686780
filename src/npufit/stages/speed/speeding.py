"""From a fitted model to the fastest build of it for this machine."""

import math
from dataclasses import replace
from pathlib import Path

from npufit.backends.copy.backend import copied_nodes
from npufit.errors import NpufitError
from npufit.files import sha256
from npufit.rewrites.driver import Permissions
from npufit.stages.given.target import Target
from npufit.stages.search.candidates import Candidate, Search
from npufit.stages.speed.entries import Entry, by_copy, entries
from npufit.stages.speed.tuning import Tuner
from npufit.timings import Tuning


def require_tunable(target: Target, seconds: float | None, *, compiler: bool, placed: bool) -> None:
    if seconds is not None and not 0 < seconds < math.inf:
        raise NpufitError(f"--tune is {seconds}. Give a number of seconds, such as 120.")
    if seconds and (target.profile.chip != "cpu" or not compiler or placed):
        raise NpufitError(
            "--tune times a whole model on this machine. Give --target cpu, without --no-compiler "
            "and --place."
        )


def fastest(
    search: Search, allowed: Permissions, seconds: float | None
) -> tuple[Candidate, Tuning | None]:
    """Without `seconds` nothing is timed, but large patches are still copied."""
    source, target = search.source, search.target
    int8 = target.settings.precision == "int8"
    plain = (
        target.profile.chip == "cpu" and search.compiler and not (target.engine or search.wishes)
    )
    if not seconds and not (plain and not int8 and copied_nodes(source.simplified.graph)):
        return search.best(allowed), None
    best = replace(search, compiler=int8).best(allowed)
    if not best.files or not all(each.agrees for each in best.comparisons):
        return best, None
    model = best.judgement.model if best.judgement else best.fitted.model
    found: list[Entry]
    if seconds:
        found = [*entries(target, None if int8 else source.as_given, model, allowed.disabled)]
    else:
        found = [*filter(None, [by_copy(target.profile.backend, model)])]
    evidence = best.fitted.held_to(search.evidence)
    tuner = Tuner(target, evidence, search.scratch, seconds or 0, sha256(*best.files))
    if (winner := tuner.best(found)) is None:  # the plain build says why
        return replace(search, scratch=Path(search.scratch, "plain")).best(allowed), None
    own = [] if winner.entry.model is source.as_given and source.original else best.fitted.rewrites
    fitted = replace(best.fitted, rewrites=[*own, *winner.entry.rewrites])
    judgement = replace(winner.judgement, int8=best.judgement.int8 if best.judgement else None)
    comparisons = [*best.comparisons[:1], *judgement.comparisons]
    chosen = winner.entry.target(target)
    return Candidate(
        chosen, fitted, best.files, best.findings, comparisons, judgement
    ), winner.tuning
