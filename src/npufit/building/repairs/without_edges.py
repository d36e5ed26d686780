"""An engine that stops on an edge sample must not cost the model its bundle."""

from dataclasses import replace

from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search
from npufit.codes import CRASH


def propose(search: Search, trial: Trial) -> Proposals:
    check, failures = trial.edge_check, [f for f in trial.findings if f.verdict == "refused"]
    if not trial.judgement or trial.built or not check or not check.for_the_build:
        return
    if not any(failure.nodes or failure.code == CRASH for failure in failures):
        notice = "the engine stopped on an edge sample, so none was built"
        yield "without edge samples", replace(trial.plan, builds_edges=False).noted(notice)


REPAIR = Repair(80, propose, keeps=lambda old, new: new.built is not None)
