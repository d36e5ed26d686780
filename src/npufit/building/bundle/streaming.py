"""Running a bundle on a reference's samples, as the user's program would."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from npufit import codes, progress
from npufit.applications.application import Application
from npufit.backends.simulating import simulate
from npufit.building.bundle.bundling import manifest_of
from npufit.building.bundle.pieces import Piece
from npufit.building.compiler.judge import difference
from npufit.building.search.builder import Builder
from npufit.building.search.plan import Plan, Trial
from npufit.errors import NpufitError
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


class StreamBuilder(Builder):
    """How precise a state is shows only in the answers after it. So those judge each trial."""

    def __init__(self, application: Application, scratch: Path) -> None:
        super().__init__(application.jobs[0], scratch)
        self._application = application

    def build(self, plan: Plan) -> Trial:
        return _over_many_steps(self._application, super().build(plan))


def _over_many_steps(application: Application, trial: Trial) -> Trial:
    (job,), (stream,) = application.jobs, application.references().values()
    made, calls = trial.judgement, trial.built
    if not made or not calls or is_another_function(calls):
        return trial
    if calls.agrees and not job.traits.is_coarse:  # no repair helps, and the bundle is compared so
        return trial
    progress.step("comparing the build with the original over many steps")
    reference = trial.fitted.held_to(stream)
    piece = Piece(job, trial, made.compilation, made.folder)
    manifest_of(application, [piece], made.folder).write(made.folder)
    try:
        with LoadedModel(made.folder, simulate, None, None) as model:
            results = list(runs(model, reference))
    except NpufitError:  # the last comparison says why
        return trial
    finally:
        (made.folder / MANIFEST).unlink()
    steps = reference.compare(results, calls.engine, job.precision, "built", calls.ran)
    findings = [finding for finding in trial.findings if finding.code != codes.COMPILED_DIFFERS]
    findings += [] if steps.agrees else [difference(steps)]
    return replace(
        trial,
        findings=findings,
        comparisons=[*trial.comparisons[:-1], steps],
        judgement=replace(made, comparisons=[steps], unexplained=False),
    )
