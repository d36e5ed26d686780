"""Rewrites are taken back where the compiler still complains, as they may be what it minds."""

from dataclasses import replace

from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search, no_worse
from npufit.results import Rewrite
from npufit.transforms.rewrites.driver import WRITTEN_OUT


def propose(search: Search, trial: Trial) -> Proposals:
    plan = trial.plan
    if trial.judgement and not (plan.declined or plan.unsupported or plan.forms):
        declined = tuple(replace(each, declined="compiler") for each in _suspects(search, trial))
        yield f"again without {len(declined)} of the rewrites", replace(plan, declined=declined)


def _suspects(search: Search, trial: Trial) -> list[Rewrite]:
    """All optional ones, if the compiler names no node."""
    fitted = trial.fitted
    rewrites = [
        each for each in fitted.rewrites if each.cures != "wrong" and each.code != WRITTEN_OUT
    ]
    findings = [each for each in trial.findings if each.source != "profile"]
    if trial.built and not trial.agrees and search.builder.quantizer(trial):
        return fitted.optional  # each moves a layer from floats into int8
    if any(not each.nodes and each.verdict in ("refused", "wrong") for each in findings):
        return fitted.optional or rewrites
    nodes = {name for each in findings for name in each.nodes}
    return [each for each in rewrites if nodes.intersection(each.nodes) and each.cures != "risk"]


def keeps(old: Trial, new: Trial) -> bool:
    """A compiler that builds neither model, and names no node, minds something else."""
    return no_worse(old, new) and not (_fails_nowhere(old) and _fails_nowhere(new))


def _fails_nowhere(trial: Trial) -> bool:
    unnamed = any(each.verdict == "refused" and not each.nodes for each in trial.findings)
    return unnamed and trial.built is None


REPAIR = Repair(40, propose, keeps)
