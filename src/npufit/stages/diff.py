"""`npufit diff`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from npufit import progress
from npufit.backends.dumps import read_dump
from npufit.errors import NpufitError
from npufit.files import StrPath, require_file_output
from npufit.model.graph import name_of
from npufit.model.meanings import Tasks
from npufit.model.shapes import Shapes
from npufit.profiles.load import load_profile
from npufit.results import DiffResult
from npufit.runtime.manifest import MANIFEST, read_manifest
from npufit.runtime.stored_sample import read_sample
from npufit.stages.given.evidence import Evidence, gather_evidence
from npufit.stages.given.source import Model, Source, open_source
from npufit.stages.given.target import choose_target
from npufit.stages.given.truth import labelled_inputs, read_truth
from npufit.stages.layers import counterparts
from npufit.stages.layers.counterparts import Counterpart
from npufit.stages.layers.diff_target import against_target
from npufit.stages.layers.layerwise import compare_layers
from npufit.tensors.camera import Numbers, PictureOptions
from npufit.tensors.compare import TOLERANCES
from npufit.tensors.samples import Inputs, sample_files


def diff(
    model: Model,
    other: StrPath | None = None,
    *,
    target: StrPath | None = None,
    report: StrPath | None = None,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    precision: str | None = None,
    toolkit: str | None = None,
    tolerance: float | None = None,
    opset: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    channel_order: str | None = None,
    vendor_options: Mapping[str, Any] | None = None,
    task: Tasks | None = None,
    labels: StrPath | None = None,
) -> DiffResult:
    """The first layer at which `other` leaves the model: another model, a bundle or a dump folder.

    With `target` in its place, the model is built as it stands and run in the simulator.
    """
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
    inputs = labelled_inputs(inputs, labels)
    pictures, page = PictureOptions(mean, std, channel_order), Path(report) if report else None
    if page:
        others = [Path(each) for each in (other, target) if each]
        require_file_output(page, [*others, *sample_files(inputs)], "--report")
    if target is not None:
        chosen = choose_target(target, toolkit, precision, None, vendor_options, opset=opset)
        chosen.require_simulator()
        source = open_source(model, chosen.profile, shapes, outputs, pictures, inputs)
        result = against_target(source, chosen, inputs, tolerance, task)
    else:
        path, precision = Path(other or ""), precision and precision.lower()
        if precision not in (None, *TOLERANCES):
            raise NpufitError(f"--precision is {precision!r}. Give {' or '.join(TOLERANCES)}.")
        if not path.exists():
            raise NpufitError(f"{path} does not exist. Give a model, a bundle or a dump folder.")
        source = open_source(model, load_profile("cpu"), shapes, outputs, pictures, inputs)
        evidence, counterpart = _open(source, path, inputs, tolerance, task)
        result = compare_layers(source, evidence, counterpart, path.name or str(path), precision)
        if truth := read_truth(labels, inputs, source, evidence):
            with counterparts.running(source, evidence, path) as run:
                metrics = truth.measure(run)
            result = replace(result, metrics=metrics, notices=(*result.notices, *truth.notices))
    if page:
        require_file_output(page, source.files, "--report")
        result = replace(result, report=page)
        source.write_page(page, result)
    return result


def _runs(other: Path) -> bool:
    return not other.is_dir() or (other / MANIFEST).exists()


def _open(
    source: Source, path: Path, inputs: Inputs | None, tolerance: float | None, task: Tasks | None
) -> tuple[Evidence, Counterpart]:
    if path.is_file():
        evidence = gather_evidence(source, inputs, tolerance, "fp32", task=task)
        return evidence, counterparts.of_model(source, evidence, path)
    if (path / MANIFEST).exists():
        theirs = sorted(spec.name for spec in read_manifest(path).inputs)
        if theirs != sorted(map(name_of, source.as_given.graph.inputs)):
            raise NpufitError(f"{path} takes {', '.join(theirs)}. Give the model that it is of.")
        samples = read_sample(path).inputs if inputs is None else inputs
        evidence = gather_evidence(source, samples, tolerance, "fp32", task=task)
        return evidence, counterparts.of_bundle(evidence, path)
    progress.step("reading the dump")
    dump = read_dump(path)
    samples = counterparts.dumped_inputs(source, dump.records, path) if inputs is None else inputs
    evidence = gather_evidence(source, samples, tolerance, "fp32", task=task)
    notices = ["the dump is taken to be of the first sample"] * (len(evidence.samples) > 1)
    return replace(evidence, notices=[]), Counterpart("dump", "none", dump, notices=notices)
