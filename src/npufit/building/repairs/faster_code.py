"""The search compiles quickly. What it has settled on is compiled once more, for speed."""

from dataclasses import replace

from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search


def propose(search: Search, trial: Trial) -> Proposals:
    budget = search.job.budget
    if (words := _options_left(search, trial)) and budget.left > 0:
        # The limit that the quick compiles have set would take this one for a hang.
        budget.call_seconds = budget.left
        with budget.cutting():
            yield f"{words} ({budget.left:.0f} s left)", replace(trial.plan, final_options=True)
        budget.is_ample = budget.is_ample and budget.left > 0


def conclude(search: Search, trial: Trial) -> Trial:
    if not (words := _options_left(search, trial)):
        return trial
    return trial.noted(
        f"the compile with {words} did not finish, so the model runs more slowly than it could; "
        f"give a larger --budget, or --vendor-option {words}"
    )


def _options_left(search: Search, trial: Trial) -> str:
    made, target = trial.judgement, trial.target
    if not made or not trial.works or not search.job.bundles:
        return ""
    options = target.backend.final_options(made.model, target.settings)
    return " ".join(f"{key}={value}" for key, value in options.items())


REPAIR = Repair(90, propose, lambda old, new: new.works, conclude, last=True)
