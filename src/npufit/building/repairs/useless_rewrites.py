"""Rewrites are taken back where the compiler still complains, as they may be what it minds."""

from dataclasses import replace

from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search, no_worse
from npufit.results import Rewrite
from npufit.transforms.rewrites.driver import WRITTEN_OUT


def propose(search: Search, trial: Trial) -> Proposals:
    plan = trial.plan
    if trial.judgement and not (plan.declined or plan.unsupported or plan.forms):
        declined = tuple(replace(r, declined="compiler") for r in _suspects(search, trial))
        yield f"again without {len(declined)} of the rewrites", replace(plan, declined=declined)


def _suspects(search: Search, trial: Trial) -> list[Rewrite]:
    """All optional ones, if the compiler names no node."""
    fitted = trial.fitted
    rewrites = [r for r in fitted.rewrites if r.cures not in ("wrong", "slow")]
    rewrites = [rewrite for rewrite in rewrites if rewrite.code != WRITTEN_OUT]
    findings = [finding for finding in trial.findings if finding.source != "profile"]
    if trial.built and not trial.agrees and search.builder.quantizer(trial):
        # Each of these moves a layer from floats into int8.
        return [rewrite for rewrite in fitted.optional if rewrite.cures != "risk"]
    if any(not finding.nodes and finding.verdict in ("refused", "wrong") for finding in findings):
        return fitted.optional or rewrites
    nodes = {name for finding in findings for name in finding.nodes}
    return [r for r in rewrites if nodes.intersection(r.nodes) and r.cures != "risk"]


def keeps(old: Trial, new: Trial) -> bool:
    """A compiler that builds neither model, and names no node, minds something else."""
    return no_worse(old, new) and not (_fails_nowhere(old) and _fails_nowhere(new))


def _fails_nowhere(trial: Trial) -> bool:
    unnamed = any(finding.verdict == "refused" and not finding.nodes for finding in trial.findings)
    return unnamed and trial.built is None


REPAIR = Repair(40, propose, keeps)
