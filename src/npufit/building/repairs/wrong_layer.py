"""A build that differs is bisected, and the place at fault gets an equal form that builds right."""

from contextlib import suppress
from dataclasses import replace

from npufit import progress
from npufit.building.compiler.shrinking import Shrinker
from npufit.building.search.forms import MOST_PLACES, fixing_form
from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search
from npufit.errors import NpufitError
from npufit.verdict.comparisons import is_another_function

_NO_FORM = "none of npufit's equivalent forms helps; `npufit reduce` writes a case for the vendor"


def propose(search: Search, trial: Trial) -> Proposals:
    made, built, quantizer = trial.judgement, trial.built, search.builder.quantizer(trial)
    if made is None or built is None or not made.unexplained or search.job.budget.left <= 0:
        return
    if quantizer and not (quantizer.by_vendor and is_another_function(built)):
        return
    progress.step("looking for the layer that makes the difference")
    job, model, plan = search.job, trial.fitted.model, trial.plan
    worst = job.reference.worst_sample(made.compilation.outputs, job.precision)
    sample = job.reference.samples[worst]
    shrinker = Shrinker(trial.target, job.reference.noise(job.precision), trial.fitted.requested)
    difference = made.findings[-1]
    rest = [found for found in trial.findings if found != difference]
    with suppress(NpufitError):  # onnxruntime cannot step through every model
        whole = shrinker.wrong_whole(model, sample, trial.target.own_nodes(model), built)
        if whole is None:
            return
        if whole.is_rounding:
            cause = f"rounding each layer to {job.precision} alone does that"
            message = f"{difference.message}; {cause}"
            fix = "give real --inputs, or " * job.reference.seeded
            fix += "see with `npufit diff --target` where the error grows, and --place those on cpu"
            yield replace(trial, findings=[*rest, replace(difference, message=message, fix=fix)])
            return
        finding = shrinker.shrink(model, sample, whole).finding
        message = f"built by themselves, these nodes give wrong answers: {finding.message}"
        yield replace(trial, findings=[*rest, replace(finding, message=message, fix=_NO_FORM)])
        place = {*finding.nodes}
        if len(plan.forms) < MOST_PLACES and (
            form := fixing_form(job, model, place, "wrong", shrinker, sample)
        ):
            names = ", ".join(finding.nodes)
            notice = f"the compiler gave wrong answers for {names}, which rule {form.rule} fixes"
            yield f"the whole model with rule {form.rule}", plan.with_form(form).noted(notice)


REPAIR = Repair(60, propose, keeps=lambda old, new: new.built is not None)
