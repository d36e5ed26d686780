"""What the chip refuses is moved into parts for the CPU."""

from dataclasses import replace

from npufit.building.search.plan import Trial
from npufit.building.search.refusals import traced
from npufit.building.search.search import Proposals, Repair, Search
from npufit.job.target import Target
from npufit.transforms.placement.constraints import CPU

_NOTHING_LEFT = (
    "without the nodes that the chip refuses, copying tensors to it would take longer than it "
    "saves; --target cpu builds the model"
)


def propose(search: Search, trial: Trial) -> Proposals:
    constraints, plan, made = search.job.constraints, trial.plan, trial.judgement
    if constraints is None or made is None or trial.target.default_device == CPU:
        return
    found = list(traced(search.job, trial).findings)
    refused = any(finding.verdict == "refused" for finding in found)
    if not (refused or constraints) or {*found} <= {*plan.unsupported}:
        return
    found += [f for f in trial.fitted.findings if f.verdict == "cpu" and not constraints]
    plan = replace(plan, unsupported=tuple(dict.fromkeys([*plan.unsupported, *found])))
    target, notes = search.builder.placed(trial.fitted, plan.unsupported)
    if not constraints and not target.own_nodes(trial.fitted.model):
        yield trial.noted(_NOTHING_LEFT)
    elif _elsewhere(target) | trial.target.tail == _elsewhere(trial.target):
        yield replace(trial, plan=plan, findings=[*notes, *made.findings])
    else:
        yield "the CPU for what the chip does not run", plan


def _elsewhere(target: Target) -> set[str]:
    return {name for name, device in target.devices.items() if device != target.default_device}


def keeps(old: Trial, new: Trial) -> bool:
    """A CPU layer may be only a Reshape beside a large product, which must not go with it."""
    return not (old.works and new.is_slower_than(old))


REPAIR = Repair(50, propose, keeps)
