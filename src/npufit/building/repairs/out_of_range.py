"""Where values leave the chip's range, on a sample or at an edge: an equal form, or the CPU."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from npufit import progress
from npufit.analysis.fills import fills_of
from npufit.analysis.range_regions import region_of
from npufit.building.compiler.shrinking import Shrinker
from npufit.building.search.edge_check import EdgeFault
from npufit.building.search.forms import fixing_form
from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search
from npufit.errors import NpufitError
from npufit.graph.lineage import origins
from npufit.graph.work import count_operations
from npufit.reference.rounding.in_fp16 import is_delicate
from npufit.transforms.placement.constraints import MOST_MOVED
from npufit.verdict.comparisons import is_only_imprecise

# A fault that a domain keeps out, and that ordinary data does not meet, is fixed if that is cheap.
_SLOWER_BY_SHARE, _SLOWER_BY_SECONDS = 0.1, 2e-4


def propose(search: Search, trial: Trial) -> Proposals:
    job, made = search.job, trial.judgement
    if job.budget.left <= 0 or not trial.edge_check or (made and not trial.built):
        return
    if job.traits.is_integer and trial.built and is_only_imprecise(trial.built):
        return  # the repairs for int8 see to that, and each new fit would repeat their work
    if made and not trial.agrees:
        worst = job.reference.worst_sample(made.compilation.outputs, job.precision)
        nodes = trial.edge_check.out_of_range(job.reference.samples[worst])
        yield from _in_range(search, trial, nodes)
        # A form that stays in range rounds more often, which the samples may show.
        fixed = {n for r in trial.fitted.rewrites if r.cures == "risk" for n in r.nodes}
        nodes = [node for node in trial.fitted.model.graph if fixed.intersection(origins(node))]
        yield from _on_the_cpu(search, trial, nodes, "values near zero")
        return
    if job.traits.is_integer:  # its faults are those of its scales, which a domain keeps out
        return
    faults = sorted(trial.edge_faults, key=lambda fault: not fault.edge.ordinary)
    yield from _in_range(search, trial, [node for fault in faults for node in fault.nodes])
    if not all(rewrite.exact for rewrite in trial.fitted.rewrites):
        return  # who allows an approximation wants it on the chip, within the range that it covers
    for fault in [fault for fault in faults if fault.edge.ordinary][:1]:
        yield from _in_range(search, trial, fault.nodes)
        yield from _on_the_cpu(search, trial, fault.nodes, fault.edge.words)
        yield from _located(search, trial, fault) if fault.in_the_build else _without_a_rule(trial)


def _in_range(search: Search, trial: Trial, nodes: Sequence[ir.Node]) -> Proposals:
    region = region_of(nodes)
    if not any(is_delicate(node) or fills_of(node).size for node in region):
        return  # no form helps a product, and fitting again takes time
    names = tuple(dict.fromkeys([*trial.plan.out_of_range, *origins(*region)]))
    plan = replace(trial.plan, out_of_range=names)
    if search.builder.fitted(plan).rewrites != trial.fitted.rewrites:
        yield "equal forms that stay in fp16's range", plan


def _on_the_cpu(search: Search, trial: Trial, nodes: Sequence[ir.Node], words: str) -> Proposals:
    job = search.job
    if not job.may_move_to_cpu:
        return
    # A rewrite makes many nodes of one, so the neighbours are those of the user's own graph.
    names = {*origins(*nodes)}
    region = region_of(node for node in job.source.simplified.graph if names & {*origins(node)})
    moved = dict.fromkeys(origins(*region), f"with {words}, the chip goes wrong here")
    most = MOST_MOVED * count_operations(trial.fitted.model.graph)
    if moved and all(count_operations([node]) <= most for node in region):
        yield f"the CPU for the nodes that fail on {words}", trial.plan.with_on_cpu(moved)


def _without_a_rule(trial: Trial) -> Proposals:
    """A rewrite may have been equal on the samples alone."""
    plan, optional = trial.plan, [r for r in trial.fitted.optional if r.cures == "cpu"]
    for code in dict.fromkeys(rewrite.code for rewrite in optional):
        declined = [replace(r, declined="comparison") for r in optional if r.code == code]
        yield f"again without rule {code}", replace(plan, declined=(*plan.declined, *declined))


def _located(search: Search, trial: Trial, fault: EdgeFault) -> Proposals:
    """The imitation does not show this fault, so the compiler is asked where it is."""
    job, model, plan, sample = search.job, trial.fitted.model, trial.plan, fault.edge.sample
    progress.step(f"looking for the layer that goes wrong on {fault.edge.words}")
    shrinker = Shrinker(trial.target, job.reference.noise(job.precision), trial.fitted.requested)
    place: set[str] = set()
    with suppress(NpufitError):  # onnxruntime cannot step through every model
        failures = shrinker.whole(model, sample, trial.target.own_nodes(model))
        if wrong := next((failure for failure in failures if failure.tensor), None):
            place = {*shrinker.shrink(model, sample, wrong).finding.nodes}
    if place and (form := fixing_form(job, model, place, "wrong", shrinker, sample)):
        yield f"the whole model with rule {form.rule}", plan.with_form(form)
    nodes = [node for node in model.graph if place.intersection(origins(node))]
    yield from _on_the_cpu(search, trial, nodes, fault.edge.words)


def keeps(old: Trial, new: Trial) -> bool:
    if not old.agrees or not new.agrees or new.refusals > old.refusals:
        return new.agrees and new.refusals <= old.refusals
    if old.ordinary_faults != new.ordinary_faults:
        return new.ordinary_faults < old.ordinary_faults
    cheap = new.cost - old.cost <= max(_SLOWER_BY_SHARE * old.cost, _SLOWER_BY_SECONDS)
    return cheap and new.cpu_layers <= old.cpu_layers and _reach(new) > _reach(old)


def _reach(trial: Trial) -> tuple[int, float]:
    """More is better: fewer edges of other kinds fail, and the loud ones fail later."""
    loud = [fault.edge.peak for fault in trial.edge_faults if fault.edge.kind == "loud"]
    return len(loud) - len(trial.edge_faults), min(loud, default=float("inf"))


REPAIR = Repair(55, propose, keeps)
