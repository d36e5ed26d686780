"""A layer that builds wrongly, and has no equal form that builds right, goes to the CPU."""

from dataclasses import replace

from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search
from npufit.codes import OWN_PART
from npufit.graph.lineage import origins
from npufit.graph.work import count_operations
from npufit.results import Finding
from npufit.transforms.placement.constraints import MOST_MOVED, NPU


def propose(search: Search, trial: Trial) -> Proposals:
    job, plan, graph = search.job, trial.plan, trial.fitted.model.graph
    # Who turns a rule off wants to see what the compiler does without a fix.
    if not job.options.search.repair or job.allowed.disabled or trial.built is None or trial.agrees:
        return
    if job.constraints is None or job.constraints.default_device != NPU:
        return
    wrong = {n: e.message for e in trial.findings if e.verdict == "wrong" for n in e.nodes}
    findings = [Finding(OWN_PART, "refused", (name,), why) for name, why in wrong.items()]
    findings = [*dict.fromkeys([*plan.unsupported, *findings])]
    named = {name for each in findings if each.code == OWN_PART for name in each.nodes}
    moved = [node for node in graph if named.intersection(origins(node))]
    if wrong and count_operations(moved) <= MOST_MOVED * count_operations(graph):
        yield "the CPU for the layer that is wrong", replace(plan, unsupported=tuple(findings))


def keeps(old: Trial, new: Trial) -> bool:
    """It may still differ, at a second layer."""
    return new.built is not None and bool(new.target.own_nodes(new.fitted.model))


REPAIR = Repair(62, propose, keeps)
