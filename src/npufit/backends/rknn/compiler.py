"""One compilation: the `.rknn` file, the simulator's outputs, and what the log says."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.backends import cache
from npufit.backends.protocol import REFUSAL, Compilation, Request
from npufit.backends.rknn.boundary import fit_boundary
from npufit.backends.rknn.findings import LogReader
from npufit.backends.rknn.simulator import SIMULATOR_MODEL
from npufit.backends.rknn.toolkit import DATASET, JOB_SCRIPT, Toolkit
from npufit.backends.sdk import Environment
from npufit.backends.worker import JobDied, JobError
from npufit.model.graph import specs_of
from npufit.model.io import save_model
from npufit.results import Finding
from npufit.runtime.executor import part_inputs, with_part_outputs
from npufit.runtime.manifest import SIMULATOR_FOLDER, Part
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.spec import Array

_BINARY, _CONSTANTS, _LOG = "model.rknn", "constants.npz", "log.txt"


def compile_model(environment: Environment, request: Request) -> Compilation:
    settings, samples, folder = request.settings, request.samples, request.folder
    boundary = fit_boundary(request.model)
    graph = boundary.model.graph
    if not graph.outputs:
        message = "no output is computed from an input, so there is nothing to compile"
        return Compilation([Finding(REFUSAL, "refused", (), message, source="compiler")])
    constants = _CONSTANTS if boundary.constants else None
    part = Part(
        _BINARY, "rknn", specs_of(graph.inputs), specs_of(graph.outputs), boundary.copies, constants
    )
    (folder / SIMULATOR_FOLDER).mkdir()
    files = save_model(boundary.model, folder / SIMULATOR_MODEL)
    feeds = [part_inputs(part, sample) for sample in samples]
    dataset = _write_dataset(part, request) if settings.precision == "int8" else []
    key = cache.key_of([*files, *dataset, JOB_SCRIPT], feeds, environment.version, settings)
    cached = request.trial_seconds is None
    basis = f"rknn-toolkit2 {environment.version}, {settings.precision}"
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        results = Path(scratch)
        if not (cached and cache.fetch(key, results)):
            if failure := _run_toolkit(environment, request, feeds, results, basis):
                return Compilation([_read_log(graph, results, basis).of_failure(*failure)])
            if cached:
                cache.store(key, results)
        reader = _read_log(graph, results, basis)
        raw = [list(read_npz(results / f"{index}.npz").values()) for index in range(len(feeds))]
        shutil.move(results / _BINARY, folder / _BINARY)
    if len(raw[0]) != len(part.outputs):
        message = f"the compiler keeps {len(raw[0])} of the {len(part.outputs)} outputs ({basis})"
        fix = "leave out the outputs that repeat another with --outputs"
        return Compilation([Finding(REFUSAL, "refused", (), message, fix, source="compiler")])
    if constants:
        write_npz(folder / constants, boundary.constants)
    outputs = [
        with_part_outputs(part, sample, arrays, boundary.constants)
        for sample, arrays in zip(samples, raw, strict=True)
    ]
    return Compilation(list(reader.of_build()), part, outputs, reader.counts())


def _write_dataset(part: Part, request: Request) -> list[Path]:
    """The simulator is rebuilt for each run, so the calibration samples stay in the bundle."""
    folder = request.folder / SIMULATOR_FOLDER
    files, lines = [], []
    for index, sample in enumerate(request.calibration):
        names = [f"calibration-{index}-{place}.npy" for place in range(len(part.inputs))]
        for name, array in zip(names, part_inputs(part, sample), strict=True):
            np.save(folder / name, array)
            files.append(folder / name)
        lines.append(" ".join(names) + "\n")
    (folder / DATASET).write_text("".join(lines), encoding="utf-8")
    return files


def _read_log(graph: ir.Graph, results: Path, basis: str) -> LogReader:
    return LogReader(graph, (results / _LOG).read_text(encoding="utf-8"), basis)


def _run_toolkit(
    environment: Environment,
    request: Request,
    feeds: Sequence[Sequence[Array]],
    results: Path,
    basis: str,
) -> tuple[JobError | JobDied, str] | None:
    """Fills `results`. Returns the failure, if there is one, and who failed."""
    progress.step(f"compiling for {request.settings.chip} ({basis})")
    with closing(Toolkit(environment.python, request.trial_seconds)) as toolkit:
        actor = "compiler"
        try:
            toolkit.build(request.folder / SIMULATOR_MODEL, request.settings)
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
