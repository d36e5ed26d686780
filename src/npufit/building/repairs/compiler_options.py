"""A compiler that fails in an optional step of its own is told to leave that step out."""

from dataclasses import replace

from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search, always

_MOST_TRIES = 4
_FAILED = "the compiler failed in a step of its own"


def propose(search: Search, trial: Trial) -> Proposals:
    plan, wanted = trial.plan, trial.judgement and trial.judgement.compilation.workaround
    tries = {repr(tried.vendor_options) for tried in search.tried}
    if wanted and search.job.allowed.requests and len(tries) <= _MOST_TRIES:
        said = (f"{_FAILED}, so it got {key}={value}" for key, value in wanted.items())
        plan = replace(plan, vendor_options={**plan.vendor_options, **wanted})
        yield "without the compiler's step that failed", plan.noted(*said)


REPAIR = Repair(10, propose, always)
