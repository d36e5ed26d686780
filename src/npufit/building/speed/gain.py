"""A build's estimate, beside that of the vendor's compiler alone and the chip's peak."""

from contextlib import suppress
from dataclasses import replace

import onnx_ir as ir

from npufit import progress
from npufit.building.search.fitting import newest_opset
from npufit.building.search.layer_clock import outline
from npufit.building.search.plan import Plan, Trial
from npufit.building.search.search import Search
from npufit.errors import NpufitError
from npufit.graph.opsets.convert import convert
from npufit.graph.queries import LAYERS_WITH_WEIGHTS, opset_of
from npufit.graph.work import count_operations
from npufit.job.job import Job
from npufit.timings import Estimate

# With fewer operations, a call's own overhead on a board hides any difference.
_SMALL = 5e7
# The file as given may take this many times the longest compile so far, and at least this long.
_TIMES_AS_LONG, _LEAST_SECONDS = 3.0, 60.0


def compared_estimate(search: Search, best: Trial) -> Estimate | None:
    if best.estimate is None or not best.works:
        return None
    estimate = replace(best.estimate, peak_share=_peak_share(search.job, best))
    try:
        seconds = unchanged_seconds(search)
    except KeyboardInterrupt:  # the bundle is still written
        search.interrupted, seconds = True, None
    seconds = seconds and seconds * _by_final_options(search, best)
    if _takes_the_opset(search.job):
        return replace(estimate, vendor_alone_seconds=seconds)
    return replace(estimate, converted_seconds=seconds)


def _by_final_options(search: Search, best: Trial) -> float:
    """The compiler's slow settings are the vendor's merit, so both sides get their factor."""
    plan = replace(best.plan, final_options=False)
    quick = [trial.cost for trial in search.trials if trial.plan == plan]
    return best.cost / quick[-1] if best.plan.final_options and quick and quick[-1] else 1.0


def unchanged_seconds(search: Search) -> float | None:
    """Of `unchanged`. None: the compiler refuses it, or it is not worth a compile to know."""
    job, first = search.job, search.trials[0]
    source, rewrites = job.source, first.fitted.rewrites
    # A search that continues an earlier one starts from that one's best plan.
    is_usual = first.plan == Plan(first.plan.approximate) and first.estimate and not first.refusals
    refused = any(rewrite.cures == "refused" for rewrite in rewrites)
    if not is_usual or refused or not source.original or source.unpinned_batch:
        return None
    if not rewrites and not first.target.devices:
        return first.cost
    # The rules' own prices would not do: a compiler may know a better cure than theirs.
    is_large = count_operations(source.simplified.graph) >= _SMALL
    tells = first.fitted.fast_forms or (is_large and _takes_the_opset(job))
    if not tells or not search.builder.forms.has_times:
        return None

    def in_time() -> ir.Model | None:
        if search.interrupted or job.budget.left < _TIMES_AS_LONG * job.budget.longest_call:
            return None
        progress.step("compiling the file as given, for its estimate")
        return unchanged(job)

    limit = max(_TIMES_AS_LONG * job.budget.longest_call, _LEAST_SECONDS)
    what, clock = ("as given", outline(source.as_given)), search.builder.forms.clock
    with job.budget.cutting(limit), suppress(NpufitError):
        reading = clock.read(what, in_time, samples=job.reference.samples[:1])
        return reading.seconds if reading else None
    return None


def unchanged(job: Job) -> ir.Model | None:
    """The file as given; or, if its opset is too new for the compiler, only converted."""
    if _takes_the_opset(job):
        return job.source.as_given
    model, obstacles = convert(job.source.simplified.clone(), newest_opset(job.target) or 0)
    return None if obstacles else model


def _takes_the_opset(job: Job) -> bool:
    own = opset_of(job.source.simplified)
    return own <= (newest_opset(job.target) or own)


def _peak_share(job: Job, best: Trial) -> float | None:
    """Only the products of the user's model count, not those that a form adds."""
    per_cycle = job.target.backend.products_per_cycle(job.target.settings)
    layers = [node for node in job.source.simplified.graph if node.op_type in LAYERS_WITH_WEIGHTS]
    if not per_cycle or not layers or not best.cost:
        return None
    peak = 2 * per_cycle * job.target.profile.cost.cycles_per_second
    return count_operations(layers) / (peak * best.cost)
