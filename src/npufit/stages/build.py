"""`npufit build`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from npufit.backends.onnx_part import write_onnx_part
from npufit.backends.protocol import Compilation
from npufit.files import StrPath, staging, whole_file
from npufit.model.shapes import Shapes
from npufit.report.page import write_page
from npufit.results import BuildResult, fits
from npufit.rewrites.driver import disabled_codes
from npufit.runtime.manifest import REPORT
from npufit.stages.bundling import complete_bundle, publish, require_replaceable
from npufit.stages.evidence import Evidence, gather_evidence
from npufit.stages.fitting import Fitted, fit, verify_fitted
from npufit.stages.judge import Judgement, judge
from npufit.stages.source import open_source
from npufit.stages.target import Target, choose_target
from npufit.tensors.samples import Inputs, sample_files


def build(
    model: StrPath,
    target: StrPath,
    output: StrPath,
    *,
    compiler: bool = True,
    strict: bool = False,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    toolkit: str | None = None,
    tolerance: float | None = None,
    disable_rules: Iterable[str] = (),
    threads: int | None = None,
    vendor_options: Mapping[str, Any] | None = None,
) -> BuildResult:
    """Fits, compiles and verifies a model, and writes the bundle only if its answers agree.

    A failed build leaves `OUTPUT.report.html` alone. With `strict`, CPU layers fail it too.
    """
    chosen = choose_target(target, toolkit, precision, threads, vendor_options)
    disabled = disabled_codes(disable_rules)
    if compiler:
        chosen.require_compiler()
    source = open_source(model, chosen.profile, shapes, outputs)
    bundle = Path(output)
    require_replaceable(bundle, [*source.files, *sample_files(inputs)])
    place = bundle.resolve()
    with staging(place) as stage:
        evidence = gather_evidence(source, inputs, tolerance)
        fitted = fit(source, chosen, disabled)
        folder = stage / "bundle"
        folder.mkdir()
        judgement = _make_part(fitted, chosen, evidence, folder, compiler=compiler)
        part, findings = judgement.compilation.part, judgement.findings
        refused = compiler and any(each.verdict == "refused" for each in findings)
        agrees = all(comparison.agrees for comparison in judgement.comparisons)
        ok = part is not None and agrees and not refused and (fits(findings) or not strict)
        result = BuildResult(
            ok=ok,
            target=chosen.profile.name,
            compiled=compiler,
            findings=tuple(findings),
            layers=judgement.compilation.layers,
            comparisons=tuple(judgement.comparisons),
            notices=(*chosen.notices, *source.notices, *fitted.notices, *evidence.notices),
            rewrites=tuple(fitted.rewrites),
            bundle=bundle,
            report=bundle / REPORT,
        )
        if part is None or not ok:
            return _failed(result, bundle)
        results = judgement.compilation.outputs
        complete_bundle(folder, part, results, source, chosen, evidence, result)
        write_page(folder / REPORT, result)
        publish(folder, place)
    _failure_page(bundle).unlink(missing_ok=True)
    return result


def _make_part(
    fitted: Fitted, target: Target, evidence: Evidence, folder: Path, *, compiler: bool
) -> Judgement:
    """Holds the fitted graph to fp32's tolerance first, as a coarser one could hide its faults."""
    if compiler and target.settings.precision == "fp32":
        return judge(fitted.model, fitted.findings, target, evidence, folder)
    part = write_onnx_part(fitted.model, folder)
    comparisons, faults = verify_fitted(folder / part.file, evidence)
    if faults:
        return Judgement(Compilation([]), fitted.findings + faults, comparisons)
    if not compiler:
        return Judgement(Compilation([], part), fitted.findings, comparisons)
    for file in folder.iterdir():
        file.unlink()
    judgement = judge(fitted.model, fitted.findings, target, evidence, folder)
    return replace(judgement, comparisons=comparisons + judgement.comparisons)


def _failure_page(bundle: Path) -> Path:
    return bundle.with_name(f"{bundle.name}.{REPORT}")


def _failed(result: BuildResult, bundle: Path) -> BuildResult:
    notices = result.notices
    if bundle.exists() and any(bundle.iterdir()):
        notices += (f"{bundle} still holds an earlier build",)
    result = replace(result, bundle=None, report=_failure_page(bundle), notices=notices)
    with whole_file(result.report) as page:
        write_page(page, result)
    return result
