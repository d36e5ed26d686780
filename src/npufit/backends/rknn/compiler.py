"""One compilation: the `.rknn` file, the simulator's outputs, and what the log says."""

import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import onnx_ir as ir

from npufit import progress
from npufit.backends import cache
from npufit.backends.protocol import REFUSAL, Compilation
from npufit.backends.rknn.boundary import fit_boundary
from npufit.backends.rknn.findings import LogReader
from npufit.backends.rknn.simulator import SIMULATOR_MODEL
from npufit.backends.rknn.toolkit import JOB_SCRIPT, Toolkit
from npufit.backends.sdk import Environment
from npufit.backends.worker import JobDied, JobError
from npufit.model.graph import specs_of
from npufit.model.io import save_model
from npufit.results import Finding
from npufit.runtime.executor import part_inputs, with_part_outputs
from npufit.runtime.manifest import SIMULATOR_FOLDER, Part, Settings
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.spec import Array, Sample

_BINARY, _CONSTANTS, _LOG = "model.rknn", "constants.npz", "log.txt"


def compile_model(
    environment: Environment,
    model: ir.Model,
    settings: Settings,
    samples: Sequence[Sample],
    folder: Path,
) -> Compilation:
    boundary = fit_boundary(model)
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
    key = cache.key_of([*files, JOB_SCRIPT], feeds, environment.version, settings)
    basis = f"rknn-toolkit2 {environment.version}, {settings.precision}"
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        results = Path(scratch)
        if not cache.fetch(key, results):
            if failure := _run_toolkit(environment, files[-1], settings, feeds, results, basis):
                return Compilation([_read_log(graph, results, basis).of_failure(*failure)])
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


def _read_log(graph: ir.Graph, results: Path, basis: str) -> LogReader:
    return LogReader(graph, (results / _LOG).read_text(encoding="utf-8"), basis)


def _run_toolkit(
    environment: Environment,
    model: Path,
    settings: Settings,
    feeds: Sequence[Sequence[Array]],
    results: Path,
    basis: str,
) -> tuple[JobError | JobDied, str] | None:
    """Fills `results`. Returns the failure, if there is one, and who failed."""
    progress.step(f"compiling for {settings.chip} ({basis})")
    with closing(Toolkit(environment.python)) as toolkit:
        actor = "compiler"
        try:
            toolkit.build(model, settings)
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
