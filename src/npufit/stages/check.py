"""`npufit check`."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from npufit.files import StrPath
from npufit.model.graph import opset_of
from npufit.model.shapes import Shapes
from npufit.results import CheckResult, Finding, fits
from npufit.rewrites.driver import Driver, disabled_codes
from npufit.stages import codes
from npufit.stages.evidence import gather_evidence
from npufit.stages.fitting import newest_opset, to_target_opset
from npufit.stages.judge import judge
from npufit.stages.source import Source, open_source
from npufit.stages.target import Target, choose_target
from npufit.tensors.samples import Inputs


def check(
    model: StrPath,
    target: StrPath,
    *,
    compiler: bool = False,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    toolkit: str | None = None,
    tolerance: float | None = None,
    disable_rules: Iterable[str] = (),
) -> CheckResult:
    """What the target's compiler does with the file as given: what will not fit, and the fix.

    The profile foretells it. With `compiler`, the real one builds the file and runs the samples.
    """
    chosen = choose_target(target, toolkit, precision)
    disabled = disabled_codes(disable_rules)
    if compiler:
        chosen.require_compiler()
    source = open_source(model, chosen.profile, shapes, outputs)
    notices = [*chosen.notices, *source.notices]
    findings = _foresee(source, chosen, disabled)
    batch = list(_symbolic_batch(source, chosen))
    layers, comparisons = None, []
    if compiler:
        evidence = gather_evidence(source, inputs, tolerance)
        with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
            judgement = judge(source.as_given, findings, chosen, evidence, Path(scratch))
        findings, comparisons = judgement.findings, judgement.comparisons
        layers = judgement.compilation.layers
        notices += evidence.notices if comparisons else []
    elif inputs is not None:
        notices.append("--inputs is used only with --compiler")
    findings = batch + findings
    return CheckResult(
        ok=fits(findings),
        target=chosen.profile.name,
        compiled=compiler,
        findings=tuple(findings),
        layers=layers,
        comparisons=tuple(comparisons),
        notices=tuple(notices),
    )


def _foresee(source: Source, target: Target, disabled: frozenset[str]) -> list[Finding]:
    own, newest = opset_of(source.simplified), newest_opset(target)
    converted, findings = to_target_opset(source.simplified, target)
    if newest and own > newest:
        message = f"the model has opset {own}; {target.profile.name} takes {newest} at most"
        fix = None if findings else f"`npufit fix` converts it to opset {newest}"
        findings.insert(0, Finding(codes.NEWER_OPSET, "refused", (), message, fix))
    return findings + Driver(converted, target.assessor, disabled).foresee()


def _symbolic_batch(source: Source, target: Target) -> Iterator[Finding]:
    if source.unpinned_batch:
        names = ", ".join(map(repr, source.unpinned_batch))
        message = f"the batch of {names} is symbolic; {target.profile.name} takes fixed shapes only"
        fix = "`npufit fix` sets it to 1, or to what --shape says"
        yield Finding(codes.SYMBOLIC_BATCH, "refused", (), message, fix)
