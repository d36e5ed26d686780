"""`npufit diff --target`: the model built as it stands, cut where it is wrong, and tapped."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

from npufit.building.compiler.judge import judge
from npufit.building.compiler.shrinking import Failure, Shrinker
from npufit.building.compiler.taps import exact_values, tappable, tapped_run
from npufit.building.search.unfixed import loadable, smallest
from npufit.diagnose.counterparts import Counterpart
from npufit.diagnose.layerwise import compare_layers
from npufit.errors import NpufitError
from npufit.graph.ending import findings_with_ends
from npufit.graph.queries import name_of
from npufit.job.job import Job
from npufit.reference.reference import scale_notices
from npufit.results import DiffResult, Fault, Layer
from npufit.tensors.dump import Dump, Recorded

_BY_CALIBRATION = (
    "the build is right if it is calibrated on this sample, so the other samples' ranges are too "
    "small for it; calibrate on more samples"
)
_FEWER_TAPS = (24, 4)
_BY_THE_COMPILER = (
    "cut out and built by themselves, these nodes give wrong answers; `npufit reduce` writes "
    "them as a model, and `npufit build` looks for a fix"
)


def against_target(job: Job) -> DiffResult:
    """A tap can switch off the very fusion at fault, so the untapped builds decide."""
    source, target = job.source, job.target
    precision, label = target.settings.precision, target.profile.name
    if target.takes_qdq:
        raise NpufitError(
            f"{label} has no quantizer of its own. Compare the model with the file from "
            "`npufit quantize`."
        )
    notices = (
        scale_notices(source, job.options.reference.inputs) if job.traits.needs_calibration else []
    )
    job.run_original()
    reference = job.reference
    model, converted = loadable(source, target)
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        judgement = judge(model, [], target, reference, Path(scratch))
    refused = (finding for finding in judgement.findings if finding.verdict == "refused")
    refusals = findings_with_ends(refused, source.as_given.graph)
    notices += [*target.notices, *converted]
    if not judgement.comparisons:
        notices.append("`npufit reduce` finds the nodes that the compiler refuses")
        return DiffResult(False, label, precision, None, (), (), (), refusals, (), tuple(notices))
    results = judgement.compilation.outputs
    index = reference.worst_sample(results, precision)
    sample, agrees = reference.samples[index], judgement.comparisons[0].agrees
    shrinker = Shrinker(target, reference.noise(precision))
    whole = None if agrees else shrinker.wrong_whole(model, sample, (), *judgement.comparisons)
    genuine = whole and not whole.is_rounding
    failure = smallest(source, model, sample, shrinker, whole) if whole and genuine else None
    taps = [value for value in tappable(source, model) if value.name not in _inner_tensors(failure)]
    if job.budget.left <= 0:
        notices.append("the time ran out, so the place may be wider; give a larger --budget")
    exact = exact_values(source, taps, sample) if job.budget.left > 0 else {}
    tapped = tapped_run(judgement, target, reference, sample, exact) if exact else {}
    for most in _FEWER_TAPS if exact else ():
        fewer = {*map(name_of, tappable(source, model, most))} & exact.keys()
        if not tapped and 0 < len(fewer) < len(exact):
            exact = {name: array for name, array in exact.items() if name in fewer}
            tapped = tapped_run(judgement, target, reference, sample, exact)
    if exact and not tapped:
        notices.append(
            "the compiler refuses the model with inner tensors as outputs; a diff against its "
            "bundle reads the layers without that"
        )
    records = [Recorded.named(*item) for item in (tapped or results[index]).items()]
    run = Counterpart(
        target.backend.engine,
        judgement.comparisons[0].ran,
        Dump(records),
        index,
        results,
        notices,
        verbatim=True,
    )
    result = replace(
        compare_layers(source, reference, run, label, precision, fault_is_known=bool(failure)),
        ok=agrees and not refusals,
        findings=refusals,
        comparisons=tuple(judgement.comparisons),
    )
    if agrees and result.first:
        notice = (
            f"with inner tensors as extra outputs, {result.first.node!r} differs; the real "
            "build's outputs do not"
        )
        return replace(result, first=None, notices=(*result.notices, notice))
    if failure:
        return _confirmed(result, failure)
    if result.first and job.traits.needs_calibration and not whole and not result.first.cause:
        first = replace(result.first, cause="saturation", explanation=_BY_CALIBRATION)
        result = replace(result, first=first)
    return replace(result, first=None) if taps and not tapped else result


def _inner_tensors(failure: Failure | None) -> set[str]:
    nodes = failure.section.model.graph if failure else ()
    made = (value for node in nodes for value in node.outputs)
    return {name_of(value) for value in made if not value.is_graph_output()}


def _confirmed(tapped: DiffResult, failure: Failure) -> DiffResult:
    finding, tensor = failure.finding, str(failure.tensor)
    error = failure.error if failure.error < math.inf else None
    first = Fault(
        finding.nodes[-1],
        tensor,
        str(finding.operator),
        finding.nodes,
        error,
        "compiler",
        _BY_THE_COMPILER,
    )
    if (seen := tapped.first) and seen.node in finding.nodes:
        first = replace(first, node=seen.node, operator=seen.operator)
        if seen.cause:
            first = replace(first, cause=seen.cause, explanation=seen.explanation)
        return replace(tapped, first=first)
    tensors = [layer.tensor for layer in tapped.layers]
    before = tapped.layers[: tensors.index(tensor) if tensor in tensors else 0]
    layers = (*before, Layer(first.node, tensor, first.operator, "fault", error, error, tensor))
    notice = "reading inner tensors hides this fault, so the layers after it are left out"
    return replace(tapped, first=first, layers=layers, notices=(*tapped.notices, notice))
