"""`npufit build`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from npufit.backends.onnx_part import ONNX_PART, onnx_part
from npufit.backends.protocol import Compilation, Request
from npufit.files import StrPath, staging
from npufit.model.graph import is_quantized
from npufit.model.meanings import Tasks
from npufit.model.shapes import Shapes
from npufit.placement.wishes import Place
from npufit.results import WISH_NOT_MET, BuildResult, fits
from npufit.rewrites.driver import permissions
from npufit.runtime.manifest import REPORT
from npufit.stages.bundles.bundling import publish, require_replaceable
from npufit.stages.bundles.finishing import finish
from npufit.stages.compiler.parts import compile_parts
from npufit.stages.compiler.taps import errors_by_depth
from npufit.stages.given.evidence import Evidence, gather_evidence, scale_notices
from npufit.stages.given.source import Model, open_source
from npufit.stages.given.target import Target, choose_target
from npufit.stages.given.truth import labelled_inputs, read_truth
from npufit.stages.search.candidates import Candidate, Search
from npufit.stages.search.placing import read_wishes
from npufit.stages.speed.speeding import fastest, require_tunable
from npufit.tensors.camera import Numbers, PictureOptions
from npufit.tensors.samples import Inputs, sample_files
from npufit.verdict.judge import Metric


def build(
    model: Model,
    target: StrPath,
    output: StrPath,
    *,
    compiler: bool = True,
    strict: bool = False,
    approximate: bool = False,
    place: Place | None = None,
    colocate: Sequence[Sequence[str]] = (),
    strict_placement: bool = False,
    engine: str | None = None,
    tune: float | None = None,
    inputs: Inputs | None = None,
    expected: Inputs | None = None,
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
    task: Tasks | None = None,
    labels: StrPath | None = None,
    threads: int | None = None,
    vendor_options: Mapping[str, Any] | None = None,
) -> BuildResult:
    """Fits, compiles and verifies a model, and writes the bundle only if its answers agree.

    A failed build leaves `OUTPUT.report.html` alone. With `strict`, CPU layers fail it too.
    What the chip refuses runs in CPU parts. `place` is rules such as "MatMul=cpu", or a function
    from a node to its device.
    `repair`, `metric`, `task` and `labels` are as in `quantize`.
    """
    chosen = choose_target(
        target, toolkit, precision, threads, vendor_options, opset=opset, engine=engine
    )
    require_tunable(chosen, tune, compiler=compiler, placed=bool(place))
    allowed = replace(permissions(disable_rules, approximate=approximate), requests=compiler)
    if compiler:
        chosen.require_compiler()
    inputs = labelled_inputs(inputs, labels)
    pictures = PictureOptions(mean, std, channel_order, input_format)
    source = open_source(model, chosen.profile, shapes, outputs, pictures, inputs)
    chosen = chosen.with_edges(source.camera, raw_outputs=raw_outputs, compiler=compiler)
    precision = chosen.settings.precision
    notices = scale_notices(source, inputs) if compiler and precision == "int8" else []
    if compiler and is_quantized(source.simplified.graph):
        chosen.require_takes_scales()
    bundle = Path(output)
    require_replaceable(bundle, [*source.files, *sample_files(inputs), *sample_files(expected)])
    wishes = read_wishes(source, chosen, place, colocate)
    with staging(bundle.resolve()) as stage:
        evidence = gather_evidence(source, inputs, tolerance, precision, metric, expected, task)
        truth = read_truth(labels, inputs, source, evidence)
        search = Search(source, chosen, evidence, compiler, stage, ONNX_PART, repair, wishes)
        best, tuning = fastest(search, allowed, tune)
        folder, built = _built(best, evidence, stage)
        refused = compiler and any(each.verdict == "refused" for each in best.findings)
        agrees = all(comparison.agrees for comparison in best.comparisons)
        ok = bool(built.part) and agrees and not refused and (fits(best.findings) or not strict)
        ok &= not strict_placement or all(each.code != WISH_NOT_MET for each in best.findings)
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
            parts=tuple(built.placed),
            tuning=tuning,
            commands=() if compiler else _commands(built, chosen),
        )
        errors = (
            errors_by_depth(source, best.judgement, best.target, evidence) if best.judgement else []
        )
        if folder and built.part and ok:
            held = best.fitted.held_to(evidence)
            result = finish(folder, built, source, best.target, held, result, truth)
        if folder is None or not result.ok:
            result = _failed(result, bundle)
            source.write_page(result.report, result, errors)
            return result
        source.write_page(folder / REPORT, result, errors)
        publish(folder, bundle.resolve())
    _failure_page(bundle).unlink(missing_ok=True)
    return result


def _built(best: Candidate, evidence: Evidence, stage: Path) -> tuple[Path | None, Compilation]:
    """The folder that holds the part. Without a compiler, the fitted ONNX is the part."""
    if best.judgement:
        return best.judgement.folder, best.judgement.compilation
    if best.files and best.target.devices:
        (folder := stage / "parts").mkdir()
        request = Request(best.fitted.model, best.target.settings, evidence.samples[:1], folder)
        return folder, replace(compile_parts(best.target, request, compiler=False), outputs=())
    if best.files:
        return best.files[-1].parent, Compilation([], onnx_part(best.fitted.model))
    return None, Compilation([])


def _commands(built: Compilation, target: Target) -> tuple[str, ...]:
    away = {each.file for each in built.placed if each.device != target.home}
    parts = [each for each in (*built.earlier, built.part) if each and each.file not in away]
    return tuple(filter(None, (target.backend.command(each, target.settings) for each in parts)))


def _failure_page(bundle: Path) -> Path:
    return bundle.with_name(f"{bundle.name}.{REPORT}")


def _failed(result: BuildResult, bundle: Path) -> BuildResult:
    notices = result.notices
    if bundle.exists() and any(bundle.iterdir()):
        notices += (f"{bundle} still holds an earlier build",)
    return replace(result, bundle=None, report=_failure_page(bundle), notices=notices)
