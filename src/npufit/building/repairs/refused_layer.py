"""A layer that the compiler refuses, against the profile's word, gets an equal form."""

from contextlib import suppress

from npufit.building.compiler.shrinking import Shrinker
from npufit.building.search.forms import MOST_PLACES, fixing_form
from npufit.building.search.plan import Trial
from npufit.building.search.refusals import traced
from npufit.building.search.search import Proposals, Repair, Search
from npufit.codes import CRASH
from npufit.errors import NpufitError
from npufit.transforms.placement.constraints import CPU


def propose(search: Search, trial: Trial) -> Proposals:
    job, plan = search.job, trial.plan
    if not trial.refusals or trial.target.default_device == CPU or len(plan.forms) >= MOST_PLACES:
        return
    # Where the profile predicted it, the rules have had their turn.
    predicted = any(found.nodes for found in trial.fitted.findings if found.verdict == "refused")
    if predicted or (job.constraints is None and any(f.code == CRASH for f in trial.findings)):
        return  # without a split to fall back on, tracing a hang is not worth its time
    shrinker = Shrinker(trial.target, job.reference.noise(job.precision), trial.fitted.requested)
    with suppress(NpufitError):  # onnxruntime cannot step through every model
        model, place = trial.fitted.model, {*traced(job, trial).place}
        if form := fixing_form(job, model, place, "refused", shrinker, job.reference.samples[0]):
            yield f"rule {form.rule} for a refused layer", plan.with_form(form)


REPAIR = Repair(45, propose)
