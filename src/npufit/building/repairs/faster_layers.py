"""Slow layers get the equal forms that the compiler's figures favour."""

from dataclasses import replace

from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search, no_worse
from npufit.building.speed.form_search import FormSearch
from npufit.verdict.comparisons import is_only_imprecise

# A build that does not agree yet needs its time for that, unless this many times as much is left.
_TIME_TO_SPARE = 4.0
# In int8 an equal form rounds the same tensors, but may break a few ties the other way.
_SAME_ERROR = 1.5


def propose(search: Search, trial: Trial) -> Proposals:
    job = search.job
    if not trial.has_compiler_times or any(plan.fast_forms for plan in search.tried):
        return
    # In int8 this comes before the repairs of accuracy, as they start anew for each fitted model.
    early = job.traits.is_integer and job.budget.left > _TIME_TO_SPARE * job.budget.spent
    if not trial.works and not (early and _only_rounds(trial)):
        return
    if forms := FormSearch(job, trial).forms():
        words = f"faster forms for {len(forms)} of the layers"
        yield words, replace(trial.plan, fast_forms=tuple(forms))


def keeps(old: Trial, new: Trial) -> bool:
    as_right = new.works or (
        not old.works and _only_rounds(new) and new.error <= _SAME_ERROR * old.error
    )
    fits = new.cpu_layers <= old.cpu_layers and new.ordinary_faults <= old.ordinary_faults
    return as_right and fits and no_worse(old, new) and new.cost < old.cost


def conclude(search: Search, trial: Trial) -> Trial:
    if search.job.options.search.tune and trial.estimate and not trial.has_compiler_times:
        return trial.noted("--tune changed nothing, as the compiler gives no times for this model")
    return trial


def _only_rounds(trial: Trial) -> bool:
    return trial.built is not None and not trial.refusals and is_only_imprecise(trial.built)


REPAIR = Repair(28, propose, keeps, conclude)
