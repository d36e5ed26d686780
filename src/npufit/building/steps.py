"""The steps of a build, in order."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npufit import progress
from npufit.applications.application import Application
from npufit.building.bundle.bundling import publish, require_replaceable
from npufit.building.bundle.finishing import finish, with_metrics
from npufit.building.bundle.outcome import outcome
from npufit.building.bundle.pieces import Piece, gathered, piece_of
from npufit.building.bundle.streaming import over_many_steps
from npufit.building.compiler.taps import errors_by_depth
from npufit.building.search.search import Search
from npufit.building.search.summary import int8_summary
from npufit.building.speed.optimising import fully_optimised
from npufit.building.speed.speeding import compiles_before_racing, fastest, races, require_tunable
from npufit.files import staging
from npufit.report.page import write_page
from npufit.results import BuildResult
from npufit.runtime.manifest import REPORT


def run_build(application: Application, bundle: Path) -> BuildResult:
    source, jobs = application.source, application.jobs
    for job in jobs:
        require_tunable(job)
        if job.compiles:
            job.require_scales()
    require_replaceable(bundle, application.files)
    with staging(bundle.resolve()) as stage:
        truth = jobs[0].truth
        search, pieces, result = _search(application, stage, bundle)
        folder, best = pieces[0].folder, pieces[0].best
        if folder and result.ok:
            result = finish(folder, application, pieces, result)
        if folder and result.ok:
            result = (
                with_metrics(folder, truth, result) if truth and not search.interrupted else result
            )
            write_page(folder / REPORT, result, source)
            publish(folder, bundle.resolve())
            _failure_page(bundle).unlink(missing_ok=True)
        else:
            result = _failed(result, bundle)
            write_page(result.report, result, source)
        search.raise_if_interrupted(result.bundle or result.report)
        plots = best.judgement if jobs[0].source is source else None
        if plots and (errors := errors_by_depth(jobs[0], plots, best.target)):
            write_page(result.report, result, source, errors)
    return result


def _search(
    application: Application, stage: Path, bundle: Path
) -> tuple[Search, Sequence[Piece], BuildResult]:
    """Each job's best build, up to the first that does not work, and the last of the searches."""
    pieces, int8 = list[Piece](), None
    for number, (name, job) in enumerate(zip(application.names(), application.jobs, strict=True)):
        if name:
            progress.announce(f"building for {name}")
        scratch = stage / f"job-{number}"
        search = Search(job, scratch, compiles=compiles_before_racing(job), review=over_many_steps)
        best = fully_optimised(search, search.best())
        best, tuning = fastest(search, best, scratch / "race") if races(job) else (best, None)
        pieces.append(piece_of(job, best, scratch))
        int8 = int8 or int8_summary(search, best)
        if search.interrupted or not best.works:
            break
    whole = gathered(pieces, stage / "bundle") if application.jobs[1:] else pieces
    return search, whole, outcome(application, whole, bundle, int8, tuning)


def _failure_page(bundle: Path) -> Path:
    return bundle.with_name(f"{bundle.name}.{REPORT}")


def _failed(result: BuildResult, bundle: Path) -> BuildResult:
    notices = result.notices
    if bundle.exists() and any(bundle.iterdir()):
        notices += (f"{bundle} still holds an earlier build",)
    return replace(result, bundle=None, report=_failure_page(bundle), notices=notices)
