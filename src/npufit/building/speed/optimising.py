"""The search compiles quickly. What it has settled on is compiled once more, for speed."""

from dataclasses import replace

from npufit import progress
from npufit.building.search.plan import Trial
from npufit.building.search.search import Search


def fully_optimised(search: Search, best: Trial) -> Trial:
    """These options change no answer, and the bundle's last comparison holds them to that."""
    made, budget = best.judgement, search.job.budget
    options = made and best.target.backend.final_options(made.model, best.target.settings)
    if not made or not options or not best.works:
        return best
    words = " ".join(f"{key}={value}" for key, value in options.items())
    if budget.left > 0 and not search.interrupted:
        progress.step(f"compiling once more with {words} ({budget.left:.0f} s left)")
        plan = replace(best.plan, vendor_options={**best.plan.vendor_options, **options})
        try:
            # The limit that the quick compiles have set would take this one for a hang.
            budget.call_seconds = budget.left
            with budget.cutting():
                new = search.builder.build(plan)
            if new.judgement and new.built and not new.refusals:
                judgement = replace(
                    made, compilation=new.judgement.compilation, folder=new.judgement.folder
                )
                return replace(best, plan=plan, target=new.target, judgement=judgement)
        except KeyboardInterrupt:
            search.interrupted = True
        budget.is_ample = budget.is_ample and budget.left > 0
    best.notices.append(
        f"the compile with {words} did not finish, so the model runs more slowly than it could; "
        f"give a larger --budget, or --vendor-option {words}"
    )
    return best
