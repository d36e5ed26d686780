"""From the simplified model to one that fits the target, and the proof that it is still equal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from npufit import codes, progress
from npufit.analysis.fills import masks_in_int8
from npufit.analysis.ranges import observe_ranges
from npufit.building.search.integers import WIDER_SAMPLE, domain_of_spans
from npufit.building.search.replaced import replacements
from npufit.errors import NpufitError
from npufit.graph.lineage import origins
from npufit.graph.opsets.convert import WORKING_OPSET, convert
from npufit.graph.queries import is_quantized, name_of, opset_of
from npufit.graph.session import Runner
from npufit.importing.source import Source
from npufit.job.target import Target
from npufit.kinds import Ran
from npufit.profiles.assess import MOVES_AT_OUTPUT
from npufit.profiles.overflow import amplifies
from npufit.reference.reference import Reference
from npufit.results import Comparison, Finding, Rewrite, Verdict
from npufit.runtime.domain import Domain, intersection
from npufit.transforms.quantization.qdq import NEWEST_QDQ_OPSET, OLDEST_QDQ_OPSET, fold_batch_norms
from npufit.transforms.quantization.transformers import Eased, ease_outliers
from npufit.transforms.rewrites.alternatives import force, keep_apart, like
from npufit.transforms.rewrites.driver import Driver, Permissions
from npufit.transforms.rewrites.rules import all_rules
from npufit.transforms.rewrites.rules.curves import power_as_pieces
from npufit.transforms.rewrites.without_floats import (
    for_quiet_signals,
    needs_pieces,
    write_out_norms,
)
from npufit.transforms.stripping.tail import tail_nodes

_MORE_FOR_RANGES = 64
_IF_IMPORTED = (
    "check that the model is in eval mode and keeps no state, and that any --expected and "
    "expansion are right; else the import is at fault: please report it"
)


@dataclass(frozen=True)
class Form:
    """A rule to apply at a node of the fitted model, and at each node in a like setting."""

    rule: str
    node: str
    cures: Verdict = "wrong"
    # If there are any, it is for these nodes alone.
    places: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fitted:
    model: ir.Model
    findings: list[Finding]
    rewrites: list[Rewrite]
    declined: list[Rewrite]
    notices: list[str]
    # Nodes that the compiler is to be asked to put on the NPU.
    requested: list[str]
    # Where the model, on this target, is equal to the original.
    domain: Domain = field(default_factory=dict)
    # The share of work that was added so that it rounds better.
    for_rounding: float = 0.0
    # By name, the nodes whose integers the target may get wrong, each with the reason.
    inexact: Mapping[str, str] = field(default_factory=dict)

    @property
    def optional(self) -> list[Rewrite]:
        """The rewrites without which the model still builds."""
        pieces = power_as_pieces.code  # without it, the nodes go into CPU parts
        return [r for r in self.rewrites if r.cures in ("cpu", "risk") or r.code == pieces]

    @property
    def fast_forms(self) -> list[Rewrite]:
        return [rewrite for rewrite in self.rewrites if rewrite.cures == "slow"]

    def held_to(self, reference: Reference) -> Reference:
        return reference if all(r.exact for r in self.rewrites) else reference.approximated()


def newest_opset(target: Target) -> int | None:
    newest = target.backend.newest_opset()
    if target.takes_qdq:
        newest = min(newest or NEWEST_QDQ_OPSET, NEWEST_QDQ_OPSET)
    return target.opset or target.profile.opset or newest


def _final_opset(model: ir.Model, target: Target) -> int:
    own = opset_of(model)
    if target.opset and target.opset > max(own, WORKING_OPSET):
        raise NpufitError(
            f"--opset is {target.opset}, and npufit raises a model to {WORKING_OPSET} at most. "
            "Give a lower one."
        )
    lowest = OLDEST_QDQ_OPSET if target.takes_qdq else 0
    if target.opset and target.opset < lowest:
        raise NpufitError(
            f"int8 for {target.profile.name} needs opset {lowest}. Leave out --opset."
        )
    own = max(own, lowest)
    return target.opset or target.profile.opset or min(own, newest_opset(target) or own)


@dataclass(frozen=True)
class Conversion:
    """A model on its way to the target's opset. The rules see it at their own, where they can."""

    model: ir.Model
    opset: int
    # Why it cannot come to the rules' opset, or from there go on.
    findings: list[Finding]

    def finish(self) -> tuple[ir.Model, list[Finding]]:
        if self.opset < opset_of(self.model) == WORKING_OPSET:
            return _converted(self.model, self.opset, self.opset)
        return self.model, []


def start_conversion(model: ir.Model, target: Target) -> Conversion:
    final = _final_opset(model, target)
    stays = final == opset_of(model) and not target.profile.opset
    model, findings = _converted(model, final if stays else max(final, WORKING_OPSET), final)
    conversion = Conversion(model, final, findings)
    return replace(conversion, findings=findings or conversion.finish()[1])


def _converted(model: ir.Model, opset: int, final: int) -> tuple[ir.Model, list[Finding]]:
    """The converted model; or `model` itself, and a finding for each node that is in the way."""
    converted, obstacles = convert(model, opset)
    findings = [
        Finding(
            codes.NOT_CONVERTIBLE,
            # An older model is within the compiler's reach, only not within the rules'.
            "refused" if opset_of(model) > final else "unknown",
            obstacle.nodes,
            f"because of it, the model cannot be converted to opset {opset}: {obstacle.reason}",
            f"export the model at opset {final}, or end it before this node with --outputs",
            obstacle.operator,
        )
        for obstacle in obstacles
    ]
    return converted, findings


def fit(
    source: Source,
    target: Target,
    allowed: Permissions,
    reference: Reference,
    forms: Sequence[Form] = (),
) -> Fitted:
    progress.step(f"fitting the model to {target.profile.name}")
    conversion = start_conversion(source.simplified.clone(), target)
    model, fp16 = conversion.model, target.settings.traits.has_fp16_range
    samples = list(reference.samples)
    # This comes first, as a chip's own form of a normalisation lets no rotation pass.
    eases = allowed.eases_outliers and opset_of(model) >= WORKING_OPSET
    eased = ease_outliers(model, samples) if eases else Eased()
    has_floats = target.higher_precision != "int16"
    rewrites = [] if has_floats else for_quiet_signals(model, target.profile.cost, allowed)
    rewrites += write_out_norms(model, target.assessor, allowed, conversion.opset)
    for_int8 = _needs_int8_ranges(model, target, allowed)
    needs_peaks = for_int8 or (fp16 and any(map(amplifies, model.graph)))
    if needs_peaks and len(reference.calibration) > len(samples):
        samples += reference.calibration.spread(_MORE_FOR_RANGES)  # one loud sample is enough
    ranges = observe_ranges(model, samples) if fp16 or for_int8 or allowed.approximate else {}
    if target.settings.raw_outputs:  # the compiler never sees the tail, and drops its own Reshape
        unseen = allowed.taken_back | {*origins(*tail_nodes(model))}
        allowed = replace(allowed, taken_back=unseen, disabled=allowed.disabled | {MOVES_AT_OUTPUT})
    driver = Driver(model, target.assessor, allowed, ranges, fp16, conversion.findings)
    rewrites += driver.rewrite()
    if for_int8 and rewrites and _needs_int8_ranges(model, target, allowed):
        ranges.update(observe_ranges(model, samples))  # of the tensors that rules have made
        rewrites += driver.rewrite()
    if fp16 and rewrites and any(map(amplifies, model.graph)):
        ranges.update(observe_ranges(model, samples))  # rules make squares too
    declined = [rewrite for node, rewrite in driver.too_slow.items() if node.graph is not None]
    declined = [rewrite for rewrite in declined if rewrite.exact or allowed.approximate]
    findings = driver.predict_findings(rewritten=True)
    if target.takes_qdq and not is_quantized(model.graph):
        fold_batch_norms(model)
    model, obstacles = conversion.finish()
    for form in forms:
        model, more = in_form(model, form, target)
        rewrites += more
    asked = {(node.op_type, origins(node)) for node in driver.requested}
    requested = [name_of(node) for node in model.graph if (node.op_type, origins(node)) in asked]
    before, after = opset_of(source.simplified), opset_of(model)
    notices = [*eased.notices, *[f"converted from opset {before} to {after}"] * (after != before)]
    findings = list(dict.fromkeys([*findings, *obstacles]))
    rewrites = [*replacements(source, allowed, target.profile.cost), *rewrites]
    flags = domain_of_spans(driver.assumed, f"this mask is computed in floats; {WIDER_SAMPLE}")
    domain = intersection(source.indices.domain(), flags)
    return Fitted(model, findings, rewrites, declined, notices, requested, domain, eased.more_work)


def _needs_int8_ranges(model: ir.Model, target: Target, allowed: Permissions) -> bool:
    return allowed.calibrated and any(
        masks_in_int8(node) or needs_pieces(node, target.assessor) for node in model.graph
    )


def in_form(model: ir.Model, form: Form, target: Target) -> tuple[ir.Model, list[Rewrite]]:
    """The model itself and no rewrites, if the form does not apply."""
    base, obstacles = convert(model.clone(), WORKING_OPSET)
    nodes = [] if obstacles else [node for node in base.graph if node.name == form.node]
    cost = target.profile.cost
    rules = [rule for rule in (*all_rules(), keep_apart) if rule.code == form.rule]
    if not nodes:
        return model, []
    where = (lambda node: node.name in form.places) if form.places else like(nodes[0])
    rewrites = force(base, rules[0], where, cost, form.cures)
    changed, obstacles = convert(base, opset_of(model))
    return (changed, rewrites) if rewrites and not obstacles else (model, [])


def count_findings(model: ir.Model, target: Target, but: Verdict = "unknown") -> int:
    """Those that the profile predicts."""
    graph = convert(model.clone(), WORKING_OPSET)[0].graph
    verdicts = (finding.verdict for node in graph for finding in target.assessor.findings(node))
    return sum(verdict not in ("unknown", but) for verdict in verdicts)


def verify_fitted(
    file: Path, fitted: Fitted, reference: Reference, ran: Ran, *, int8: bool
) -> tuple[list[Comparison], list[Finding]]:
    """Runs the very file that the user gets, and holds it to the original's own precision."""
    progress.step("comparing the fitted model with the original")
    try:
        runner = Runner(file, list(reference.answers[0].outputs))
        results = [runner.run(sample) for sample in reference.samples]
    except NpufitError as error:
        return [], [_unequal(f"the fitted model does not run: {error}")]
    if int8:  # its tolerance is a budget for the rounding, and none of it is for the rewrites
        reference = replace(reference, tolerance=None)
    comparison = fitted.held_to(reference).compare(results, "onnxruntime", "fp32", "fitted", ran)
    if comparison.agrees:
        reference.note_reproduced(results)
        return [comparison], []
    finding = _unequal("the fitted model's answers differ from the original's")
    return [comparison], [replace(finding, fix=_IF_IMPORTED) if reference.foreign else finding]


def _unequal(message: str) -> Finding:
    fix = "unless --tolerance is below rounding, this is npufit's fault: please report it"
    return Finding(codes.FITTED_DIFFERS, "wrong", (), message, fix, source="onnxruntime")
