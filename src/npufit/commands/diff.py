"""`npufit diff`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from npufit import progress
from npufit.analysis.flags import unvaried
from npufit.arguments import Constants, Model, Shapes, Tasks
from npufit.backends.dumps import read_dump
from npufit.diagnose import counterparts
from npufit.diagnose.counterparts import Counterpart
from npufit.diagnose.diff_target import against_target
from npufit.diagnose.layerwise import compare_layers
from npufit.errors import NpufitError
from npufit.files import StrPath, require_file_output
from npufit.graph.queries import name_of
from npufit.job.job import Job
from npufit.options import Options
from npufit.precisions import PRECISIONS
from npufit.report.page import write_page
from npufit.results import DiffResult
from npufit.runtime.manifest import MANIFEST, read_manifest
from npufit.runtime.stored_sample import read_sample
from npufit.tensors.camera import Numbers
from npufit.tensors.samples import Inputs, sample_files


def diff(
    model: Model,
    other: StrPath | None = None,
    *,
    target: StrPath | None = None,
    report: StrPath | None = None,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    constants: Constants | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    toolkit: str | None = None,
    tolerance: float | None = None,
    opset: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channel_order: str | None = None,
    resize: str | None = None,
    decode: StrPath | None = None,
    threshold: float | None = None,
    overlap: float | None = None,
    anchors: StrPath | Sequence[float] | None = None,
    vendor_options: Mapping[str, Any] | None = None,
    task: Tasks | None = None,
    labels: StrPath | None = None,
    budget: float | None = None,
) -> DiffResult:
    """The first layer at which `other` leaves the model: another model, a bundle or a dump folder.

    With `target` in its place, the model is built as it stands and run in the simulator.
    """
    options = Options.of(locals()).updated(compiler=False)
    if (other is None) == (target is None):
        raise NpufitError("diff takes either OTHER (a model, a bundle or a dump) or --target.")
    if other is not None and (toolkit or opset or vendor_options):
        raise NpufitError(
            "--toolkit, --opset and --vendor-option go with --target. Leave them out."
        )
    if labels is not None and (other is None or not _runs(Path(other))):
        raise NpufitError(
            "--labels needs a model or a bundle as OTHER. Build one, or leave it out."
        )
    page = Path(report) if report else None
    if page:
        others = [Path(given) for given in (other, target) if given]
        require_file_output(page, [*others, *sample_files(inputs)], "--report")
    if target is not None:
        job = Job(model, target, options)
        job.target.require_simulator()
        with job.budget.running():
            result = against_target(job)
    else:
        path, precision = Path(other or ""), precision and precision.lower()
        if precision not in (None, *PRECISIONS):
            raise NpufitError(f"--precision is {precision!r}. Give one of {', '.join(PRECISIONS)}.")
        if not path.exists():
            raise NpufitError(f"{path} does not exist. Give a model, a bundle or a dump folder.")
        job = Job(model, "cpu", options.updated(precision=None))
        counterpart = _open(job, path)
        result = compare_layers(
            job.source, job.reference, counterpart, path.name or str(path), precision
        )
        unseen = unvaried(job.source.simplified.graph, job.reference.samples)
        notices = [
            f"input {name!r} is the same in every sample; give others too" for name in unseen
        ]
        result = replace(result, notices=(*result.notices, *notices))
        if job.truth:
            with counterparts.running(job.source, job.reference, path) as run:
                metrics = job.truth.measure(run)
            result = replace(result, metrics=metrics, notices=(*result.notices, *job.truth.notices))
    if page:
        require_file_output(page, job.files, "--report")
        result = replace(result, report=page)
        write_page(page, result, job.source)
    return result


def _runs(other: Path) -> bool:
    return not other.is_dir() or (other / MANIFEST).exists()


def _open(job: Job, path: Path) -> Counterpart:
    """It runs the original. A bundle or a dump brings its own sample, for a job that has none."""
    if path.is_file():
        job.run_original()
        return counterparts.of_model(job.source, job.reference, path)
    if (path / MANIFEST).exists():
        if (manifest := read_manifest(path)).cache:
            raise NpufitError(
                f"{path} is a decoder, and diff compares single calls. Use `npufit verify`, or "
                "build one step with --shape in place of --max-length."
            )
        theirs = sorted(spec.name for spec in manifest.inputs)
        if theirs != sorted(map(name_of, job.source.as_given.graph.inputs)):
            raise NpufitError(
                f"{path} takes {', '.join(theirs)}. Give the model that it was built from."
            )
        if job.options.reference.inputs is None:
            job.options = job.options.updated(inputs=read_sample(path).inputs)
        job.run_original()
        return counterparts.of_bundle(job.reference, path)
    progress.step("reading the dump")
    dump = read_dump(path)
    if job.options.reference.inputs is None:
        sample = counterparts.dumped_inputs(job.source, dump.records, path)
        job.options = job.options.updated(inputs=sample)
    job.run_original()
    assumed = "npufit assumes that the dump was made from the first sample"
    notices = [assumed] if job.reference.samples[1:] else []
    job.reference = replace(job.reference, notices=[])
    return Counterpart("dump", "none", dump, notices=notices)
