"""From the pieces of a build to the bundle in its place, or to the report of a failure."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npufit.applications.application import Application
from npufit.building.bundle.bundling import publish
from npufit.building.bundle.finishing import finish, with_metrics
from npufit.building.bundle.outcome import outcome
from npufit.building.bundle.pieces import Piece, gathered
from npufit.building.compiler.taps import errors_by_depth
from npufit.report.page import write_page
from npufit.report.pictures import side_by_side
from npufit.results import BuildResult
from npufit.runtime.manifest import REPORT


def write_bundle(
    application: Application, pieces: Sequence[Piece], stage: Path, bundle: Path, *, hurry: bool
) -> BuildResult:
    """In a `hurry`, the labelled samples are not run."""
    pieces = gathered(pieces, stage / "bundle") if application.jobs[1:] else pieces
    result, folder = outcome(application, pieces, bundle), pieces[0].folder
    if folder and result.ok:
        result = finish(folder, application, pieces, result)
    failure_page = bundle.with_name(f"{bundle.name}.{REPORT}")
    if not folder or not result.ok:
        if bundle.exists() and any(bundle.iterdir()):
            notices = (*result.notices, f"{bundle} still holds an earlier build")
            result = replace(result, notices=notices)
        result = replace(result, bundle=None, report=failure_page)
        _write_page(failure_page, result, application, pieces[0])
        return result
    if (truth := pieces[0].job.truth) and not hurry:
        result = with_metrics(folder, truth, result)
    _write_page(folder / REPORT, result, application, pieces[0])
    publish(folder, bundle.resolve())
    failure_page.unlink(missing_ok=True)
    return result


def add_errors_by_depth(application: Application, main: Piece, result: BuildResult) -> None:
    """The report's plot needs one more compile, so it comes when the bundle is in its place."""
    made = main.best.judgement if main.job.source is application.source else None
    if made and (errors := errors_by_depth(main.job, made, main.best.target)):
        _write_page(result.report, result, application, main, errors)


def _write_page(
    path: Path,
    result: BuildResult,
    application: Application,
    main: Piece,
    errors: Sequence[tuple[str, float]] = (),
) -> None:
    pictures = side_by_side(main.job.reference, main.job.source.camera, main.built.outputs)
    write_page(path, result, application.source, errors, pictures)
