"""A layer that builds wrongly, and has no equal form that builds right, goes to the CPU."""

from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search
from npufit.codes import OWN_PART
from npufit.graph.lineage import origins
from npufit.graph.work import count_operations
from npufit.transforms.placement.constraints import MOST_MOVED


def propose(search: Search, trial: Trial) -> Proposals:
    job, graph = search.job, trial.fitted.model.graph
    # Who turns a rule off wants to see what the compiler does without a fix.
    if not job.may_move_to_cpu or job.allowed.disabled or trial.built is None or trial.agrees:
        return
    wrong = {n: f.message for f in trial.findings if f.verdict == "wrong" for n in f.nodes}
    plan = trial.plan.with_on_cpu(wrong)
    named = {name for f in plan.unsupported if f.code == OWN_PART for name in f.nodes}
    moved = [node for node in graph if named.intersection(origins(node))]
    if wrong and count_operations(moved) <= MOST_MOVED * count_operations(graph):
        yield "the CPU for the layer that is wrong", plan


def keeps(old: Trial, new: Trial) -> bool:
    """It may still differ, at a second layer."""
    return new.built is not None and bool(new.target.own_nodes(new.fitted.model))


REPAIR = Repair(62, propose, keeps)
