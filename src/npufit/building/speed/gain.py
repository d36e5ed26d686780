"""A build's estimate, beside that of the vendor's compiler alone and the chip's peak."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from npufit import progress
from npufit.backends.protocol import Request
from npufit.building.compiler.estimating import estimate_of
from npufit.building.search.fitting import newest_opset
from npufit.building.search.plan import Plan, Trial
from npufit.building.search.search import Search
from npufit.building.speed.layer_clock import plainly
from npufit.errors import NpufitError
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
    job, first = search.job, search.trials[0]
    # A search that continues an earlier one starts from that one's best plan.
    is_plain = first.plan == Plan(first.plan.approximate) and first.estimate and not first.refusals
    estimate = replace(best.estimate, peak_share=_peak_share(job, best))
    if not is_plain:
        return estimate
    factor, alone = _by_final_options(search, best), _vendor_alone(search, first)
    return replace(
        estimate,
        first_build_seconds=first.cost * factor,
        vendor_alone_seconds=alone and alone * factor,
    )


def _by_final_options(search: Search, best: Trial) -> float:
    """The compiler's slow settings are the vendor's merit, so both sides get their factor."""
    plan = replace(best.plan, final_options=False)
    quick = [trial.cost for trial in search.trials if trial.plan == plan]
    return best.cost / quick[-1] if best.plan.final_options and quick and quick[-1] else 1.0


def _vendor_alone(search: Search, first: Trial) -> float | None:
    """None: the compiler refuses the file as given, or it is not worth a compile to know."""
    job, rewrites = search.job, first.fitted.rewrites
    source, newest = job.source, newest_opset(job.target)
    own = opset_of(source.simplified)
    refused = own > (newest or own) or any(rewrite.cures == "refused" for rewrite in rewrites)
    if refused or not source.original or source.unpinned_batch:
        return None
    if not rewrites and not first.target.devices:
        return first.cost
    # The rules' own prices would not do: a compiler may know a better cure than theirs.
    has_time = job.budget.left > _TIMES_AS_LONG * job.budget.longest_call
    tells = first.has_compiler_times and count_operations(source.simplified.graph) >= _SMALL
    if search.interrupted or not has_time or not tells:
        return None
    try:
        return _compiled_as_given(job)
    except KeyboardInterrupt:  # the bundle is still written
        search.interrupted = True
        return None


def _compiled_as_given(job: Job) -> float | None:
    progress.step("compiling the file as given, for its estimate")
    model, target, samples = job.source.as_given, plainly(job.target), job.reference.samples[:1]
    limit = max(_TIMES_AS_LONG * job.budget.longest_call, _LEAST_SECONDS)
    with TemporaryDirectory(prefix="npufit-") as folder, progress.muted():
        request = Request(model, target.settings, samples, Path(folder), samples)
        with job.budget.cutting(limit), suppress(NpufitError):
            estimate = estimate_of(model, target.backend.compile(request), target)
            return estimate.seconds if estimate else None
    return None


def _peak_share(job: Job, best: Trial) -> float | None:
    """Only the products of the user's model count, not those that a form adds."""
    per_cycle = job.target.backend.products_per_cycle(job.target.settings)
    layers = [node for node in job.source.simplified.graph if node.op_type in LAYERS_WITH_WEIGHTS]
    if not per_cycle or not layers or not best.cost:
        return None
    peak = 2 * per_cycle * job.target.profile.cost.cycles_per_second
    return count_operations(layers) / (peak * best.cost)
