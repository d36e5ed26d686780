"""The nodes that a compiler refuses, also where its message names none."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from npufit.building.compiler.shrinking import Shrinker
from npufit.building.search.plan import Trial
from npufit.graph.lineage import origins
from npufit.job.job import Job
from npufit.results import Finding


@dataclass(frozen=True)
class Refusals:
    """The compiler's refusals and CPU layers, each with its nodes."""

    findings: list[Finding]
    # The fewest nodes that show the first refusal.
    place: tuple[str, ...]


_TRACED = WeakKeyDictionary[Trial, Refusals]()


def traced(job: Job, trial: Trial) -> Refusals:
    """Tracing takes compiles, so it is done once for a trial."""
    if trial not in _TRACED:
        _TRACED[trial] = _trace(job, trial, trial.judgement.findings if trial.judgement else [])
    return _TRACED[trial]


def _trace(job: Job, trial: Trial, findings: list[Finding]) -> Refusals:
    named = [f for f in findings if f.nodes and f.verdict in ("cpu", "refused")]
    unnamed = [f for f in findings if not f.nodes and f.verdict == "refused"]
    first = next((finding.nodes for finding in named if finding.verdict == "refused"), ())
    if first or not unnamed:
        return Refusals(named, first)
    model, reference = trial.fitted.model, job.reference
    shrinker = Shrinker(trial.target, reference.noise(job.precision))
    sample, nodes = reference.samples[0], trial.target.own_nodes(model)
    for whole in shrinker.whole(model, sample, nodes):
        if whole.finding.verdict == "refused":
            *_, last = fewest = shrinker.shrink(model, sample, whole).section.nodes
            twins = [
                n for n in nodes if (n.op_type, n.attributes) == (last.op_type, last.attributes)
            ]
            twins = twins if last.attributes else [last]
            named += [replace(unnamed[0], nodes=origins(n), operator=n.op_type) for n in twins]
            return Refusals(named, origins(*fewest))
    return Refusals(named, ())
