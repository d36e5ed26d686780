"""One compilation: the `.rknn` file, the simulator's outputs, and what the log says."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.backends import cache
from npufit.backends.boundary import NOTHING_TO_COMPILE, calibration_feeds, fit_boundary
from npufit.backends.protocol import Compilation, Int8Plan, Recording, Request, refusal
from npufit.backends.sdk import Environment
from npufit.backends.worker import JobDied, JobError
from npufit.codes import NOT_RAW
from npufit.files import sha256
from npufit.graph.declined import Declined
from npufit.graph.io import save_model
from npufit.graph.queries import given, is_constant, is_quantized, name_of, sole_consumer
from npufit.runtime.executor import as_raw, part_inputs
from npufit.runtime.manifest import SIMULATOR_FOLDER, Part, Settings
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.spec import Array
from npufit.vendors.rockchip.findings import LogReader
from npufit.vendors.rockchip.hybrid import METHODS, Hybrid
from npufit.vendors.rockchip.layouts import with_layouts
from npufit.vendors.rockchip.raw import raw_part, scales_in
from npufit.vendors.rockchip.simulator import SIMULATOR_MODEL
from npufit.vendors.rockchip.toolkit import DATASET, JOB_SCRIPT, Toolkit

_BINARY, _SCALES, _LOG = "model.rknn", "scales.json", "log.txt"
_SWALLOWED = ("Add", "BatchNormalization", "Clip", "Flatten", "Mul", "Relu", "Reshape", "Transpose")


def compile_model(environment: Environment, request: Request) -> Compilation:
    settings, samples, folder = request.settings, request.samples, request.folder
    boundary = fit_boundary(request.model)
    graph = boundary.model.graph
    if not graph.outputs:
        return NOTHING_TO_COMPILE
    part = boundary.part(_BINARY, "rknn", request)
    (folder / SIMULATOR_FOLDER).mkdir()
    files = save_model(boundary.model, folder / SIMULATOR_MODEL)
    feeds = [part_inputs(part, sample) for sample in samples]
    calibrates = settings.traits.needs_calibration and not is_quantized(graph)
    dataset = _write_dataset(part, request) if calibrates else []
    if calibrates:
        dataset.append(_hybrid(graph, request.plan).write(files[-1]))
    sources = [sha256(each) for each in (*files, *dataset)]
    key = cache.key_of([JOB_SCRIPT], feeds, sources, environment.version, settings)
    cached = request.trial_seconds is None
    basis = f"rknn-toolkit2 {environment.version}, {settings.precision}"
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        results = Path(scratch)
        if not (cached and cache.fetch(key, results)):
            if failure := _run_toolkit(environment, request, part, feeds, results, basis):
                reader = _read_log(graph, results, basis, died=isinstance(failure[0], JobDied))
                workaround = _without(reader.failed_rule, settings)
                return Compilation([reader.of_failure(*failure)], workaround=workaround)
            if cached:
                cache.store(key, results)
        reader = _read_log(graph, results, basis)
        log = (results / _LOG).read_text(encoding="utf-8")
        raw = [list(read_npz(results / f"{index}.npz").values()) for index in range(len(feeds))]
        shutil.move(results / _BINARY, folder / _BINARY)
        table = json.loads((results / _SCALES).read_bytes()) if (results / _SCALES).exists() else {}
    if len(raw[0]) != len(part.outputs):
        message = f"the compiler keeps {len(raw[0])} of the {len(part.outputs)} outputs ({basis})"
        return refusal(message, "leave out the outputs that repeat another with --outputs")
    if settings.raw_outputs and not calibrates:  # then the file itself has the scales
        table = scales_in(with_layouts(part, folder / _BINARY, log, (), raw))
    try:
        part, scales = raw_part(part, table, raw) if settings.raw_outputs else (part, {})
    except Declined as declined:
        return refusal(f"{declined} ({basis})", "end the model earlier with --outputs", NOT_RAW)
    if cached:
        part = with_layouts(part, folder / _BINARY, log, settings.frame_places(part), raw)
    outputs = boundary.results(part, samples, [as_raw(part, each, scales) for each in raw])
    hashes = [sha256(folder / _BINARY), *sources]
    recording = Recording(hashes, list(zip(feeds, raw, strict=True)))
    findings = list(reader.of_build())
    built = Compilation(findings, part, outputs, reader.counts(), scales, recordings=[recording])
    return replace(built, compiled_layers=reader.compiled_layers())


def _without(rule: str | None, settings: Settings) -> dict[str, object]:
    disabled = settings.vendor_options.get("disable_rules") or []
    disabled = [disabled] if isinstance(disabled, str) else disabled
    return {"disable_rules": [*disabled, rule]} if rule and rule not in disabled else {}


def _write_dataset(part: Part, request: Request) -> list[Path]:
    """The simulator is rebuilt for each run, so the calibration samples stay in the bundle."""
    folder = request.folder / SIMULATOR_FOLDER
    files, lines = [], []
    for index, feed in enumerate(calibration_feeds(part, request)):
        names = [f"calibration-{index}-{place}.npy" for place in range(len(part.inputs))]
        for name, array in zip(names, feed, strict=True):
            np.save(folder / name, array)
            files.append(folder / name)
        lines.append(" ".join(names) + "\n")
    (folder / DATASET).write_text("".join(lines), encoding="utf-8")
    return files


def _hybrid(graph: ir.Graph, plan: Int8Plan) -> Hybrid:
    kept = [each for each in graph if each.name in (*plan.sensitive, *plan.mixing)]
    tensors = [value for node in kept for value in given(node.outputs)]
    for value in tensors:
        # A layer that swallows the nodes after it makes the last one's tensor.
        after = sole_consumer(value)
        if (
            after
            and after.op_type in _SWALLOWED
            and sum(not is_constant(each) for each in after.inputs) == 1
        ):
            tensors.append(after.outputs[0])
    return Hybrid(plan.method or METHODS[0], sorted({*map(name_of, tensors)}))


def _read_log(graph: ir.Graph, results: Path, basis: str, *, died: bool = False) -> LogReader:
    return LogReader(graph, (results / _LOG).read_text(encoding="utf-8"), basis, died=died)


def _run_toolkit(
    environment: Environment,
    request: Request,
    part: Part,
    feeds: Sequence[Sequence[Array]],
    results: Path,
    basis: str,
) -> tuple[JobError | JobDied, str] | None:
    """Fills `results`. Returns the failure, if there is one, and who failed."""
    progress.step(f"compiling for {request.settings.chip} ({basis})")
    start = partial(Toolkit, environment.python, request.settings, part, request.trial_seconds)
    model = request.folder / SIMULATOR_MODEL
    with closing(start()) as toolkit:
        actor = "compiler"
        try:
            toolkit.build(model)
            if request.settings.raw_outputs and Hybrid.beside(model):
                with closing(start()) as second:
                    second.write_scales(model, results / _SCALES)
            toolkit.export(results / _BINARY)
            actor = "simulator"
            toolkit.start_simulator()
            for index, feed in enumerate(feeds):
                progress.step(f"simulating sample {index + 1} of {len(feeds)}")
                outputs = toolkit.simulate(feed)
                write_npz(
                    results / f"{index}.npz", {str(i): each for i, each in enumerate(outputs)}
                )
        except (JobError, JobDied) as failure:
            return failure, actor
        finally:
            (results / _LOG).write_text(toolkit.log(), encoding="utf-8")
    return None
