"""`npufit build`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from npufit.backends.onnx_part import ONNX_PART, onnx_part
from npufit.backends.protocol import Compilation
from npufit.files import StrPath, staging
from npufit.model.graph import is_quantized
from npufit.model.shapes import Shapes
from npufit.results import BuildResult, fits
from npufit.rewrites.driver import permissions
from npufit.runtime.manifest import REPORT
from npufit.stages.bundling import complete_bundle, publish, require_replaceable
from npufit.stages.candidates import Candidate, Search
from npufit.stages.evidence import gather_evidence, scale_notices
from npufit.stages.source import open_source
from npufit.stages.taps import errors_by_depth
from npufit.stages.target import choose_target
from npufit.tensors.camera import Numbers, PictureOptions
from npufit.tensors.guard import Metric
from npufit.tensors.samples import Inputs, sample_files


def build(
    model: StrPath,
    target: StrPath,
    output: StrPath,
    *,
    compiler: bool = True,
    strict: bool = False,
    approximate: bool = False,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    toolkit: str | None = None,
    tolerance: float | None = None,
    disable_rules: Iterable[str] = (),
    opset: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channel_order: str | None = None,
    input_format: str | None = None,
    raw_outputs: bool = False,
    repair: bool = True,
    metric: Metric | None = None,
    threads: int | None = None,
    vendor_options: Mapping[str, Any] | None = None,
) -> BuildResult:
    """Fits, compiles and verifies a model, and writes the bundle only if its answers agree.

    A failed build leaves `OUTPUT.report.html` alone. With `strict`, CPU layers fail it too.
    `repair` and `metric` are for int8, as in `quantize`.
    """
    chosen = choose_target(target, toolkit, precision, threads, vendor_options, opset=opset)
    allowed = replace(permissions(disable_rules, approximate=approximate), requests=compiler)
    if compiler:
        chosen.require_compiler()
    pictures = PictureOptions(mean, std, channel_order, input_format)
    source = open_source(model, chosen.profile, shapes, outputs, pictures)
    chosen = chosen.with_edges(source.camera, raw_outputs=raw_outputs, compiler=compiler)
    precision = chosen.settings.precision
    notices = scale_notices(source, inputs) if compiler and precision == "int8" else []
    if compiler and is_quantized(source.simplified.graph):
        chosen.require_takes_scales()
    bundle = Path(output)
    require_replaceable(bundle, [*source.files, *sample_files(inputs)])
    place = bundle.resolve()
    with staging(place) as stage:
        evidence = gather_evidence(source, inputs, tolerance, precision, metric)
        best = Search(source, chosen, evidence, compiler, stage, ONNX_PART, repair).best(allowed)
        folder, built = _built(best)
        refused = compiler and any(each.verdict == "refused" for each in best.findings)
        agrees = all(comparison.agrees for comparison in best.comparisons)
        ok = bool(built.part) and agrees and not refused and (fits(best.findings) or not strict)
        result = BuildResult(
            ok=ok,
            target=chosen.profile.name,
            compiled=compiler,
            findings=tuple(best.findings),
            layers=built.layers,
            comparisons=tuple(best.comparisons),
            notices=(
                *chosen.notices,
                *source.notices,
                *best.fitted.notices,
                *notices,
                *evidence.notices,
            ),
            rewrites=tuple(best.fitted.rewrites),
            declined=tuple(best.fitted.declined),
            bundle=bundle,
            report=bundle / REPORT,
            int8=best.judgement.int8 if best.judgement else None,
        )
        errors = (
            errors_by_depth(source, best.judgement, best.target, evidence) if best.judgement else []
        )
        if folder is None or built.part is None or not ok:
            result = _failed(result, bundle)
            source.write_page(result.report, result, errors)
            return result
        complete_bundle(folder, built, source, best.target, evidence, result)
        source.write_page(folder / REPORT, result, errors)
        publish(folder, place)
    _failure_page(bundle).unlink(missing_ok=True)
    return result


def _built(best: Candidate) -> tuple[Path | None, Compilation]:
    """The folder that holds the part. Without a compiler, the fitted ONNX is the part."""
    if best.judgement:
        return best.judgement.folder, best.judgement.compilation
    if best.files:
        return best.files[-1].parent, Compilation([], onnx_part(best.fitted.model))
    return None, Compilation([])


def _failure_page(bundle: Path) -> Path:
    return bundle.with_name(f"{bundle.name}.{REPORT}")


def _failed(result: BuildResult, bundle: Path) -> BuildResult:
    notices = result.notices
    if bundle.exists() and any(bundle.iterdir()):
        notices += (f"{bundle} still holds an earlier build",)
    return replace(result, bundle=None, report=_failure_page(bundle), notices=notices)
