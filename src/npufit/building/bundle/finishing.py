"""The last step of a build: the bundle is written, loaded again, and compared as it ships."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from npufit import codes, progress
from npufit.applications.application import Application
from npufit.backends.simulating import simulate
from npufit.building.bundle.bundling import complete_bundle, seal
from npufit.building.bundle.decoding import described
from npufit.building.bundle.pieces import Piece
from npufit.building.bundle.shipped import open_shipped
from npufit.building.bundle.storing import store_sample
from npufit.building.bundle.streaming import runs
from npufit.building.compiler.judge import difference, stand_ins
from npufit.building.search.edge_bounds import as_finding
from npufit.errors import NpufitError
from npufit.job.job import Job
from npufit.reference.reference import Reference
from npufit.reference.truth import GroundTruth
from npufit.results import BuildResult, Comparison, Finding
from npufit.runtime.finite import is_finite
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.manifest import Manifest, entry_folder
from npufit.tensors.spec import Sample
from npufit.verdict.comparisons import is_only_imprecise, with_screened
from npufit.verdict.samples import is_informative

_PLEASE_REPORT = "the compile itself agreed, so please report this with the model"
_AGAINST_DRIFT = (
    "each step agrees by itself, but rounding adds up in the state; keep the nodes that update it "
    "in floats with --place NODES=cpu"
)
_SLOW = (
    "the binary is slow on a PC, so it ran {} of the {} samples; the compiler's simulator gave the "
    "answers to the others"
)
# A simulator of a chip's instructions takes seconds a sample.
_SECONDS_FOR_A_BINARY, _FEWEST_SAMPLES = 30.0, 2


def finish(
    folder: Path, application: Application, pieces: Sequence[Piece], result: BuildResult
) -> BuildResult:
    manifest = complete_bundle(folder, application, pieces, result)
    precision = manifest.settings.precision if result.compiled else "fp32"
    references = {name: _held_to(r, pieces) for name, r in application.references().items()}
    progress.step("comparing the written bundle with the original")
    try:
        compared = list(_compare(folder, references, pieces, precision))
    except NpufitError as error:
        message = f"the written bundle does not run: {error}"
        failure = Finding(
            codes.COMPILED_DIFFERS, "wrong", (), message, _PLEASE_REPORT, None, "compiler"
        )
        return replace(result, ok=False, findings=(*result.findings, failure))
    lasts = [last for last, _ in compared]
    notices = [notice for reference in references.values() for notice in reference.notices]
    notices += [
        _SLOW.format(last.samples, len(got)) for last, got in compared if got[last.samples :]
    ]
    notices += [described(manifest.decode)] if manifest.decode and manifest.settings.camera else []
    result = replace(
        result,
        comparisons=(*(c for c in result.comparisons if c.subject != "built"), *lasts),
        notices=tuple(dict.fromkeys([*result.notices, *notices])),
    )
    if bad := next((last for last in lasts if not last.agrees), None):
        finding = _difference(bad, pieces[0].job)
        return replace(result, ok=False, findings=(*result.findings, finding))
    # The bundle has only the first entry's tail.
    stored = [replace(own, decoder=None) if n else own for n, own in enumerate(references.values())]
    tolerances = [
        store_sample(folder / entry_folder(n) if n else folder, reference, got, precision)
        for n, (reference, (_, got)) in enumerate(zip(stored, compared, strict=True))
    ]
    every = [*references.values(), *(piece.job.reference for piece in pieces)]
    manifest = replace(manifest, finite=_kept_finite(manifest, every))
    seal(folder, manifest, tolerances[0], result.comparisons)
    reasons = _doubts(folder, pieces, lasts[0], references.values())
    return replace(result, verified=not reasons, unverified_because="; ".join(reasons) or None)


def with_metrics(folder: Path, truth: GroundTruth, result: BuildResult) -> BuildResult:
    with LoadedModel(folder, simulate, None, None) as model:
        metrics = truth.measure(model.run)
    return replace(result, metrics=metrics, notices=(*result.notices, *truth.notices))


def _kept_finite(manifest: Manifest, references: Sequence[Reference]) -> tuple[str, ...]:
    """In fp32 a NaN is the original's own."""
    if manifest.settings.traits.is_full:
        return ()
    answers = [answer.outputs for reference in references for answer in reference.answers]
    lost = {name for outputs in answers for name in outputs if not is_finite(outputs[name])}
    # A decoder's cache is an output of its entries alone.
    specs = [spec for entry in manifest.entries for spec in entry.outputs] * bool(manifest.cache)
    floats = (spec.name for spec in (*manifest.outputs, *specs) if spec.dtype.startswith("float"))
    return tuple(name for name in dict.fromkeys(floats) if name not in lost)


def _held_to(reference: Reference, pieces: Sequence[Piece]) -> Reference:
    for piece in pieces:
        reference = piece.best.fitted.held_to(reference)
    # These two are for the build in its precision.
    return reference if pieces[0].job.compiles else replace(reference, metric=None, tolerance=None)


def _compare(
    folder: Path, references: Mapping[str, Reference], pieces: Sequence[Piece], precision: str
) -> Iterator[tuple[Comparison, list[Sample]]]:
    """Where the binary is too slow for all samples, the simulator answers the others."""
    recordings = [recording for piece in pieces for recording in piece.built.recordings]
    budget = pieces[0].job.budget
    seconds = min(_SECONDS_FOR_A_BINARY, budget.left if budget.given else math.inf)
    with open_shipped(folder, recordings) as model:
        slow = any(part.executor.has_faster_simulator for part in model._parts)
        for name, reference in references.items():
            deadline, results = time.monotonic() + seconds / len(references), []
            for outputs in runs(model, reference):
                results.append(outputs)
                if slow and len(results) >= _FEWEST_SAMPLES and time.monotonic() > deadline:
                    break
            if (count := len(results)) < len(reference.samples):
                with LoadedModel(folder, simulate, None, None) as simulator:
                    results += islice(runs(simulator, reference), count, None)
            last = reference.compare(results, model.engine, precision, "built", model.ran)
            last = with_screened(last, _widened(reference, pieces))
            yield replace(last, samples=count, entry=name or None), results


def _widened(reference: Reference, pieces: Sequence[Piece]) -> Comparison | None:
    """What the search saw of this build on the samples that calibrated it."""
    own = (p.best.judgement for p in pieces if p.job.reference.calibrated is reference.calibrated)
    return next((judgement.widened for judgement in own if judgement), None)


def _difference(last: Comparison, job: Job) -> Finding:
    finding = difference(last)
    if is_only_imprecise(last) and job.rounds_weights_only:
        return replace(finding, fix="even int8 weights lose too much; use --precision fp32")
    if last.streamed and is_only_imprecise(last):
        return replace(finding, message=f"{finding.message}; it drifts", fix=_AGAINST_DRIFT)
    return finding if is_only_imprecise(last) else replace(finding, fix=_PLEASE_REPORT)


def _doubts(
    folder: Path, pieces: Sequence[Piece], last: Comparison, references: Iterable[Reference]
) -> list[str]:
    """Why a bundle that agrees is still not verified."""
    reasons = [reason for piece in pieces for reason in stand_ins(piece.built, piece.best.target)]
    if last.ran == "stand-in" and not pieces[0].job.compiles:
        reasons = ["its ONNX agrees with the original, but no compiler has built it"]
    files = [folder / part.file for piece in pieces for part in piece.built.parts]
    reasons += [f"{file.name} is empty" for file in files if not file.stat().st_size]
    silent = [
        as_finding(fault, piece.job.precision)
        for piece in pieces
        for fault in piece.best.edge_faults
        if not fault.is_caught
    ]
    reasons += [f.message for piece in pieces for f in piece.best.findings if f in silent][:1]
    if not all(any(map(is_informative, r.samples, r.answers)) for r in references):
        reasons.append("on every sample the inputs or the answers are constant; give real --inputs")
    return list(dict.fromkeys(reasons))
