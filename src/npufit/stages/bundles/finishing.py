"""The last step of a build: the bundle is written, loaded again, and compared as it ships."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from npufit import progress
from npufit.backends.protocol import Compilation
from npufit.errors import NpufitError
from npufit.results import BuildResult, Finding
from npufit.runtime.loaded import LoadedModel
from npufit.stages import codes
from npufit.stages.bundles.bundling import complete_bundle, seal
from npufit.stages.bundles.shipped import open_shipped
from npufit.stages.bundles.simulating import simulate
from npufit.stages.bundles.storing import store_sample
from npufit.stages.compiler.judge import difference, stand_ins
from npufit.stages.job.job import Job
from npufit.stages.job.truth import Truth
from npufit.stages.search.plan import Trial
from npufit.tensors.spec import Sample
from npufit.verdict.samples import is_telling

_PLEASE_REPORT = "the compile itself agreed, so please report this with the model"
# A simulator of a chip's instructions takes seconds a sample.
_SECONDS_FOR_A_BINARY, _FEWEST_SAMPLES = 30.0, 2


def finish(
    folder: Path,
    built: Compilation,
    job: Job,
    best: Trial,
    result: BuildResult,
    truth: Truth | None,
) -> BuildResult:
    target, reference = best.target, best.fitted.held_to(job.reference)
    manifest = complete_bundle(folder, built, job.source, target, result)
    precision = target.settings.precision if result.compiled else "fp32"
    progress.step("comparing the written bundle with the original")
    try:
        with open_shipped(folder, built.recordings) as model:
            results = list(_runs(model, reference.samples))
    except NpufitError as error:
        message = f"the written bundle does not run: {error}"
        failure = Finding(
            codes.COMPILED_DIFFERS, "wrong", (), message, _PLEASE_REPORT, None, "compiler"
        )
        return replace(result, ok=False, findings=(*result.findings, failure))
    if not result.compiled:  # these are for the build in its precision
        reference = replace(reference, metric=None, tolerance=None)
    count, results = len(results), [*results, *built.outputs[len(results) :]]
    last = replace(
        reference.compare(results, model.engine, precision, "built", model.ran), samples=count
    )
    if count < len(results):
        notice = (
            f"the binary is slow on a PC, so it ran {count} of the {len(results)} samples; the "
            "compiler's simulator gave the answers to the others"
        )
        result = replace(result, notices=(*result.notices, notice))
    comparisons = (*(each for each in result.comparisons if each.subject != "built"), last)
    result = replace(result, comparisons=comparisons)
    if not last.agrees:
        failure = replace(difference(last), fix=_PLEASE_REPORT)
        return replace(result, ok=False, findings=(*result.findings, failure))
    seal(folder, manifest, store_sample(folder, reference, results, precision), comparisons)
    if truth:
        with LoadedModel(folder, simulate, None, None) as model:
            metrics = truth.measure(model.run)
        result = replace(result, metrics=metrics, notices=(*result.notices, *truth.notices))
    reasons = stand_ins(built, target)
    if last.ran == "stand-in" and not result.compiled:
        reasons = ["its ONNX agrees with the original, but no compiler has built it"]
    files = [folder / part.file for part in manifest.parts]
    reasons += [f"{each.name} is empty" for each in files if not each.stat().st_size]
    if not any(map(is_telling, reference.samples, reference.answers)):
        reasons.append("on every sample the inputs or the answers are constant; give real --inputs")
    return replace(result, verified=not reasons, unverified_because="; ".join(reasons) or None)


def _runs(model: LoadedModel, samples: Sequence[Sample]) -> Iterator[Sample]:
    slow = model.engine == "simulator" and model.ran == "binary"
    deadline = time.monotonic() + _SECONDS_FOR_A_BINARY
    for number, sample in enumerate(samples):
        if slow and number >= _FEWEST_SAMPLES and time.monotonic() > deadline:
            return
        yield model.run(sample)
