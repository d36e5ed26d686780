"""From the simplified model to one that fits the target, and the proof that it is still equal."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.errors import NpufitError
from npufit.model.graph import opset_of
from npufit.model.opsets.convert import convert
from npufit.model.ranges import observe_ranges
from npufit.model.reference import Runner
from npufit.profiles.overflow import amplifies
from npufit.results import Comparison, Finding, Rewrite
from npufit.rewrites.driver import Driver, Permissions
from npufit.stages import codes
from npufit.stages.evidence import Evidence
from npufit.stages.source import Source
from npufit.stages.target import Target


@dataclass(frozen=True)
class Fitted:
    model: ir.Model
    findings: list[Finding]
    rewrites: list[Rewrite]
    declined: list[Rewrite]
    notices: list[str]


def newest_opset(target: Target) -> int | None:
    return target.profile.opset or target.backend.newest_opset()


def to_target_opset(model: ir.Model, target: Target) -> tuple[ir.Model, list[Finding]]:
    """The converted model; or `model` itself, and a finding for each node that is in the way."""
    own = opset_of(model)
    opset = target.profile.opset or min(own, newest_opset(target) or own)
    converted, obstacles = convert(model, opset)
    findings = [
        Finding(
            codes.NOT_CONVERTIBLE,
            # An older model is within the compiler's reach, only not within the rules'.
            "refused" if own > opset else "unknown",
            obstacle.nodes,
            f"it keeps the model from going from opset {own} to {opset}: {obstacle.reason}",
            f"export the model at opset {opset}, or end it before this node with --outputs",
            obstacle.operator,
        )
        for obstacle in obstacles
    ]
    return converted, findings


def fit(source: Source, target: Target, allowed: Permissions, evidence: Evidence) -> Fitted:
    progress.step(f"fitting the model to {target.profile.name}")
    model, obstacles = to_target_opset(source.simplified.clone(), target)
    fp16 = target.settings.precision == "fp16"
    ranges = observe_ranges(model, evidence.samples) if fp16 or allowed.approximate else {}
    driver = Driver(model, target.assessor, allowed, ranges, fp16)
    rewrites = driver.rewrite()
    if fp16 and rewrites and any(map(amplifies, model.graph)):
        ranges.update(observe_ranges(model, evidence.samples))  # rules make squares too
    declined = [each for node, each in driver.too_dear.items() if node.graph is not None]
    declined = [each for each in declined if each.exact or allowed.approximate]
    before, after = opset_of(source.simplified), opset_of(model)
    notices = [f"converted from opset {before} to {after}"] if after != before else []
    return Fitted(model, obstacles + driver.foresee(rewritten=True), rewrites, declined, notices)


def verify_fitted(
    file: Path, fitted: Fitted, evidence: Evidence
) -> tuple[list[Comparison], list[Finding]]:
    """Runs the very file that the user gets, at a tolerance finer than the chip's would be."""
    progress.step("comparing the fitted model with the original")
    try:
        runner = Runner(file, list(evidence.answers[0].outputs))
        results = [runner.run(sample) for sample in evidence.samples]
    except NpufitError as error:
        return [], [_unequal(f"the fitted model does not run: {error}")]
    precision = "fp32" if all(each.exact for each in fitted.rewrites) else "fp16"
    comparison = evidence.compare(results, "onnxruntime", precision, "fitted")
    if comparison.agrees:
        return [comparison], []
    return [comparison], [_unequal("the fitted model's answers differ from the original's")]


def _unequal(message: str) -> Finding:
    fix = "unless --tolerance is below rounding, this is npufit's fault: please report it"
    return Finding(codes.FITTED_DIFFERS, "wrong", (), message, fix, source="onnxruntime")
