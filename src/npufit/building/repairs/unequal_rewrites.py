"""A fitted model that differs loses its approximations, and then the rewrites that it can spare."""

from dataclasses import replace

from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search, always


def propose(search: Search, trial: Trial) -> Proposals:
    plan, fitted = trial.plan, trial.fitted
    if trial.files:
        return
    if plan.approximate and any(not rewrite.exact for rewrite in fitted.rewrites):
        notice = "the approximations added up to too much, so none is used"
        yield "without approximations", replace(plan, approximate=False).noted(notice)
    elif fitted.optional and not plan.declined:
        declined = tuple(replace(rewrite, declined="comparison") for rewrite in fitted.optional)
        yield f"again without {len(declined)} of the rewrites", replace(plan, declined=declined)


REPAIR = Repair(20, propose, always)
