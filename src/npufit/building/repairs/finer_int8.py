"""A vendor's int8 build that keeps its budget gets npufit's own ranges when all else is settled."""

from npufit.building.repairs import int8
from npufit.building.search.plan import Trial
from npufit.building.search.search import Proposals, Repair, Search


def propose(search: Search, trial: Trial) -> Proposals:
    quantizer = search.builder.quantizer(trial)
    if quantizer and quantizer.by_vendor and trial.works and search.job.options.search.repair:
        yield from int8.by_effect(search, quantizer, trial)


REPAIR = Repair(85, propose, int8.keeps)
