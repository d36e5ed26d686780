"""A build's estimate, beside that of the vendor's compiler alone and the chip's peak."""

from dataclasses import replace

from npufit.building.search.fitting import newest_opset
from npufit.building.search.plan import Plan, Trial
from npufit.building.search.search import Search
from npufit.graph.queries import LAYERS_WITH_WEIGHTS, opset_of
from npufit.graph.work import count_operations
from npufit.job.job import Job
from npufit.timings import Estimate


def compared_estimate(search: Search, best: Trial) -> Estimate | None:
    if best.estimate is None:
        return None
    job, first = search.job, search.trials[0]
    # A search that continues an earlier one starts from that one's best plan.
    is_plain = first.plan == Plan(first.plan.approximate) and first.estimate and not first.refusals
    estimate = replace(best.estimate, peak_share=_peak_share(job, best))
    if not is_plain:
        return estimate
    seconds, rewritten = first.cost * _by_final_options(search, best), _saved_by_rules(job, first)
    alone = None if rewritten is None else seconds + rewritten
    return replace(estimate, first_build_seconds=seconds, vendor_alone_seconds=alone)


def _by_final_options(search: Search, best: Trial) -> float:
    """The compiler's slow settings are the vendor's merit, so both sides get their factor."""
    plan = replace(best.plan, final_options=False)
    quick = [trial.cost for trial in search.trials if trial.plan == plan]
    return best.cost / quick[-1] if best.plan.final_options and quick and quick[-1] else 1.0


def _saved_by_rules(job: Job, first: Trial) -> float | None:
    """By the cost model, which spares a compile. None: the compiler refuses the file as given."""
    source, rewrites = job.source, first.fitted.rewrites
    own, newest = opset_of(source.simplified), newest_opset(job.target)
    refused = own > (newest or own) or any(rewrite.cures == "refused" for rewrite in rewrites)
    in_parts = any(name not in first.target.tail for name in first.target.devices)
    if refused or in_parts or not source.original or source.unpinned_batch:
        return None
    cured = [rewrite for rewrite in rewrites if rewrite.cures == "cpu"]
    return sum(max(r.cost_before.seconds - r.cost_after.seconds, 0) for r in cured)


def _peak_share(job: Job, best: Trial) -> float | None:
    """Only the products of the user's model count, not those that a form adds."""
    per_cycle = job.target.backend.products_per_cycle(job.target.settings)
    layers = [node for node in job.source.simplified.graph if node.op_type in LAYERS_WITH_WEIGHTS]
    if not per_cycle or not layers or not best.cost:
        return None
    peak = 2 * per_cycle * job.target.profile.cost.cycles_per_second
    return count_operations(layers) / (peak * best.cost)
