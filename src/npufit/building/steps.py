"""The steps of a build, in order: import, reference, search, bundle."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from npufit import progress
from npufit.applications.application import Application
from npufit.applications.choose import choose_application
from npufit.applications.shapes import sets_of
from npufit.arguments import Model, SeveralShapes
from npufit.building.bundle.bundling import require_replaceable
from npufit.building.bundle.pieces import Piece, piece_of
from npufit.building.bundle.publishing import add_errors_by_depth, write_bundle
from npufit.building.bundle.streaming import StreamBuilder
from npufit.building.repairs import all_repairs
from npufit.building.search.builder import Builder
from npufit.building.search.search import Search
from npufit.building.search.summary import int8_summary
from npufit.building.speed.gain import compared_estimate
from npufit.building.speed.tuning import require_tunable
from npufit.files import StrPath, staging
from npufit.options import Options
from npufit.results import BuildResult


def run_build(
    model: Model, target: StrPath, options: Options, shapes: SeveralShapes, bundle: Path
) -> tuple[BuildResult, Application]:
    with TemporaryDirectory(prefix="npufit-") as scratch:
        application = choose_application(model, target, options, sets_of(shapes), Path(scratch))
        _require_buildable(application, bundle)
        with staging(bundle.resolve()) as stage:
            application.run_original()
            pieces, search = _search(application, stage)
            result = write_bundle(application, pieces, stage, bundle, hurry=search.interrupted)
            search.raise_if_interrupted(result.bundle or result.report)
            add_errors_by_depth(application, pieces[0], result)
    return result, application


def _require_buildable(application: Application, bundle: Path) -> None:
    for job in application.jobs:
        require_tunable(job)
        if job.compiles:
            job.require_scales()
    require_replaceable(bundle, application.files)


def _search(application: Application, stage: Path) -> tuple[list[Piece], Search]:
    """Each job's best build, up to the first that does not work, and the last of the searches."""
    pieces: list[Piece] = []
    for number, (name, job) in enumerate(zip(application.names(), application.jobs, strict=True)):
        if name:
            progress.announce(f"building for {name}")
        scratch, around = stage / f"job-{number}", application.around(job)
        builder = StreamBuilder(around, scratch) if around else Builder(job, scratch)
        search = Search(builder, all_repairs())
        best = search.run()
        int8 = int8_summary(search, best)
        estimate = None if pieces else compared_estimate(search, best)  # only the first is shown
        pieces.append(replace(piece_of(job, best, scratch), int8=int8, estimate=estimate))
        if search.interrupted or not best.works:
            break
    return pieces, search
