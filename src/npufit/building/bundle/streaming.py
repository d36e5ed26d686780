"""Running a bundle on a reference's samples, as the user's program would."""

from collections.abc import Iterator
from dataclasses import replace

from npufit import codes, progress
from npufit.applications.application import Application
from npufit.building.bundle.bundling import manifest_of
from npufit.building.bundle.pieces import Piece
from npufit.building.bundle.simulating import simulate
from npufit.building.compiler.judge import difference
from npufit.building.search.plan import Trial
from npufit.errors import NpufitError
from npufit.job.job import Job
from npufit.reference.reference import Reference
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.manifest import MANIFEST
from npufit.tensors.spec import Sample
from npufit.verdict.comparisons import is_another_function


def runs(model: LoadedModel, reference: Reference) -> Iterator[Sample]:
    stream = model.stream()
    for index in range(len(reference.samples)):
        if index in reference.starts:
            stream.reset()
        yield stream.run(reference.given(index))


def over_many_steps(job: Job, trial: Trial) -> Trial:
    """How precise a state is shows only in the answers after it. So those judge the trial."""
    made, calls = trial.judgement, trial.built
    if not job.options.state or not made or not calls or is_another_function(calls):
        return trial
    if calls.agrees and not job.traits.is_coarse:  # no repair helps, and the bundle is compared so
        return trial
    progress.step("comparing the build with the original over many steps")
    reference, piece = (
        trial.fitted.held_to(job.whole_reference),
        Piece(job, trial, made.compilation, made.folder),
    )
    manifest_of(Application([job]), [piece], made.folder).write(made.folder)
    try:
        with LoadedModel(made.folder, simulate, None, None) as model:
            results = list(runs(model, reference))
    except NpufitError:  # the last comparison says why
        return trial
    finally:
        (made.folder / MANIFEST).unlink()
    steps = reference.compare(results, calls.engine, job.precision, "built", calls.ran)
    findings = [each for each in trial.findings if each.code != codes.COMPILED_DIFFERS]
    findings += [] if steps.agrees else [difference(steps)]
    return replace(
        trial,
        findings=findings,
        comparisons=[*trial.comparisons[:-1], steps],
        judgement=replace(made, comparisons=[steps], unexplained=False),
    )
