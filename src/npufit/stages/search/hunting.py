"""After a build that differs: where the compiler errs, and an equal form that it gets right."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import onnx_ir as ir

from npufit import progress
from npufit.errors import NpufitError
from npufit.model.graph import name_of, opset_of
from npufit.model.lineage import origins
from npufit.model.opsets.convert import WORKING_OPSET, convert
from npufit.model.section import live_nodes
from npufit.results import Finding
from npufit.rewrites.alternatives import alternatives, force, like
from npufit.stages.compiler.judge import Judgement
from npufit.stages.compiler.shrinking import Failure, Shrinker, cut
from npufit.stages.given.evidence import Evidence
from npufit.stages.given.target import Target
from npufit.stages.search.fitting import Fitted
from npufit.stages.search.placing import at_home
from npufit.tensors.spec import Sample

_MOST_FORMS = 16


@dataclass(frozen=True)
class Catch:
    finding: Finding
    # With a form that the compiler builds right at that place.
    cured: Fitted | None = None


def hunt(
    fitted: Fitted,
    judgement: Judgement,
    difference: Finding,
    target: Target,
    evidence: Evidence,
    disabled: Collection[str],
) -> Catch:
    """`difference` is the finding that the build differs. It comes back with its place."""
    progress.step("looking for the layer that makes the difference")
    precision = target.settings.precision
    sample = evidence.samples[evidence.worst_sample(judgement.compilation.outputs, precision)]
    shrinker = Shrinker(target, evidence.noise(precision), fitted.requested)
    try:
        home = at_home(fitted.model, target)
        whole = shrinker.wrong_whole(fitted.model, sample, home, *judgement.comparisons)
        if whole is None:
            return Catch(difference)
        if shrinker.is_rounding(whole):
            message = f"{difference.message}; rounding each layer to {precision} alone does that"
            fix = "try real --inputs, or end the model before the error grows, with --outputs"
            return Catch(replace(difference, message=message, fix=fix))
        failure = shrinker.shrink(fitted.model, sample, whole)
        cured = _cure(fitted, failure, shrinker, sample, disabled)
    except NpufitError:  # onnxruntime cannot step through this model
        return Catch(difference)
    message = f"built by themselves, these nodes give wrong answers: {failure.finding.message}"
    fix = "none of npufit's equal forms helps; `npufit reduce` writes a case for the vendor"
    return Catch(replace(failure.finding, message=message, fix=fix), cured)


def _cure(
    fitted: Fitted, failure: Failure, shrinker: Shrinker, sample: Sample, disabled: Collection[str]
) -> Fitted | None:
    base, obstacles = convert(fitted.model, WORKING_OPSET)
    place, tried = set(failure.finding.nodes), 0
    for rule, node in () if obstacles else alternatives(_at(base, place), disabled):
        model = base.clone()
        rewrites = force(model, rule, like(node))
        model, obstacles = convert(model, opset_of(fitted.model))
        if obstacles or not any(place.intersection(each.nodes) for each in rewrites):
            continue
        if (tried := tried + 1) > _MOST_FORMS:
            break
        progress.step(f"trying rule {rule.code} at {name_of(node)}")
        section = cut(model, _at(model, place), sample)
        if section and all(each.finding.verdict == "cpu" for each in shrinker.failures(section)):
            names = ", ".join(failure.finding.nodes)
            notice = f"the compiler gave wrong answers for {names}, which rule {rule.code} cures"
            return replace(
                fitted,
                model=model,
                rewrites=[*fitted.rewrites, *rewrites],
                notices=[*fitted.notices, notice],
            )
    return None


def _at(model: ir.Model, place: set[str]) -> list[ir.Node]:
    return [node for node in live_nodes(model.graph) if place.intersection(origins(node))]
