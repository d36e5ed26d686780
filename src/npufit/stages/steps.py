"""The steps of a build, in order."""

from dataclasses import replace
from pathlib import Path

from npufit.backends.onnx_part import onnx_part
from npufit.backends.protocol import Compilation, Request
from npufit.files import staging
from npufit.results import PLACE_NOT_MET, BuildResult, fits
from npufit.runtime.manifest import REPORT
from npufit.stages.bundles.bundling import publish, require_replaceable
from npufit.stages.bundles.finishing import finish
from npufit.stages.compiler.parts import compile_parts
from npufit.stages.compiler.taps import errors_by_depth
from npufit.stages.job.job import Job
from npufit.stages.job.target import Target
from npufit.stages.search.plan import Trial
from npufit.stages.search.search import Search
from npufit.stages.search.summary import fit_fields, int8_summary
from npufit.stages.speed.speeding import compiles_before_racing, fastest, races, require_tunable
from npufit.timings import Tuning


def run_build(job: Job, bundle: Path) -> BuildResult:
    require_tunable(job)
    if job.compiles:
        job.require_scales()
    require_replaceable(bundle, job.files)
    with staging(bundle.resolve()) as stage:
        truth, search = job.truth, Search(job, stage, compiles=compiles_before_racing(job))
        best = search.best()
        best, tuning = fastest(search, best, stage / "race") if races(job) else (best, None)
        folder, built = _parts(job, best, stage)
        result = _result(search, best, built, tuning, bundle)
        if folder and result.ok:
            result = finish(folder, built, job, best, result, None if search.interrupted else truth)
        if folder and result.ok:
            job.source.write_page(folder / REPORT, result)
            publish(folder, bundle.resolve())
            _failure_page(bundle).unlink(missing_ok=True)
        else:
            result = _failed(result, bundle)
            job.source.write_page(result.report, result)
        search.raise_if_interrupted(result.bundle or result.report)
        if best.judgement and (errors := errors_by_depth(job, best.judgement, best.target)):
            job.source.write_page(result.report, result, errors)
    return result


def _parts(job: Job, best: Trial, stage: Path) -> tuple[Path | None, Compilation]:
    """The folder that holds the parts. Without a compiler, the fitted ONNX is the part."""
    if best.judgement:
        return best.judgement.folder, best.judgement.compilation
    if best.files and best.target.devices:
        (folder := stage / "parts").mkdir()
        request = Request(
            best.fitted.model, best.target.settings, job.reference.samples[:1], folder
        )
        return folder, replace(compile_parts(best.target, request, compiler=False), outputs=())
    if best.files:
        return best.files[-1].parent, Compilation([], onnx_part(best.fitted.model))
    return None, Compilation([])


def _result(
    search: Search, best: Trial, built: Compilation, tuning: Tuning | None, bundle: Path
) -> BuildResult:
    job, unmet = search.job, any(each.code == PLACE_NOT_MET for each in best.findings)
    too_lax = (job.options.strict and not fits(best.findings)) or (
        job.options.strict_placement and unmet
    )
    return BuildResult(
        ok=bool(built.part) and best.works and not too_lax,
        compiled=job.compiles,
        layers=built.layers,
        bundle=bundle,
        report=bundle / REPORT,
        int8=int8_summary(search, best),
        parts=tuple(built.placed),
        tuning=tuning,
        commands=() if job.compiles else _commands(built, job.target),
        **fit_fields(search, best),
    )


def _commands(built: Compilation, target: Target) -> tuple[str, ...]:
    away = {each.file for each in built.placed if each.device != target.default_device}
    parts = [each for each in (*built.earlier, built.part) if each and each.file not in away]
    return tuple(filter(None, (target.backend.command(each, target.settings) for each in parts)))


def _failure_page(bundle: Path) -> Path:
    return bundle.with_name(f"{bundle.name}.{REPORT}")


def _failed(result: BuildResult, bundle: Path) -> BuildResult:
    notices = result.notices
    if bundle.exists() and any(bundle.iterdir()):
        notices += (f"{bundle} still holds an earlier build",)
    return replace(result, bundle=None, report=_failure_page(bundle), notices=notices)
