"""A backend whose toolchain executes its own binary on a PC, so that nothing else is simulated.

Its job script has `build`, which writes the file and REPORT; `open`, which writes TENSORS; and
`run`. The two JSON files are in the job's folder.
"""

import json
import shutil
import tempfile
import threading
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.backends import cache, sdk
from npufit.backends.boundary import (
    LARGEST_INT32,
    NOTHING_TO_COMPILE,
    calibration_feeds,
    fit_boundary,
    narrow_inputs,
    narrow_outputs,
)
from npufit.backends.numbering import Numbering
from npufit.backends.protocol import Backend, Compilation, Recording, Request, refusal
from npufit.backends.worker import Job, JobDied, JobError, reporting
from npufit.codes import CPU_LAYER, CRASH, NOT_RAW, REFUSAL
from npufit.files import sha256
from npufit.graph.io import save_model
from npufit.graph.lineage import origins
from npufit.graph.queries import is_quantized, name_of
from npufit.results import Engine, Finding, Layers, Ran
from npufit.runtime.executor import Executor, part_inputs
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.program import plain_layout
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import Array, TensorSpec

# {"layers": [{"name", "operator", "on_cpu", "reason"}], "seconds": the compiler's estimate}
REPORT = "report.json"
# The inputs and then the outputs, in our order: [{"name", "index", "dtype", "shape", "scale", ...}]
TENSORS = "tensors.json"


class BinaryBackend(Backend):
    engine: Engine = "simulator"
    recipe: sdk.Recipe
    largest_integer = LARGEST_INT32
    # The `engine` of its parts, and the script that defines its `Job`.
    name: str
    script: Path

    @abstractmethod
    def file_name(self, chip: str) -> str: ...

    @abstractmethod
    def build_arguments(self, settings: Settings) -> dict[str, object]:
        """For the job's `build`, beside those that each has. It checks the user's options."""

    @abstractmethod
    def reason(self, error: JobError | JobDied, log: str) -> str:
        """The compiler's own words for a failure."""

    def chip_for_job(self, chip: str) -> str:
        """As the job's `open` takes it."""
        return chip

    def culprits(self, reason: str, log: str, numbering: Numbering) -> list[ir.Node]:
        return numbering.find(reason)

    def installed_version(self, wanted: str | None) -> str | None:
        environment = sdk.find(self.recipe, wanted)
        return environment.version if environment else None

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        environment = sdk.preferring(self.recipe, manifest.toolkit)
        progress.step(f"opening {part.file} in {self.toolchain}")
        job, file = Job(environment.python, self.script), manifest.checked_file(folder, part.file)
        chip = self.chip_for_job(manifest.settings.chip)
        return _Binary(job, file, chip, f"{self.toolchain} {environment.version}")

    def compile(self, request: Request) -> Compilation:
        settings, environment = request.settings, sdk.require(self.recipe, request.settings.toolkit)
        boundary = fit_boundary(request.model)
        if not boundary.model.graph.outputs:
            return NOTHING_TO_COMPILE
        narrow_inputs(boundary.model)
        narrow_outputs(boundary.model)
        part = boundary.part(self.file_name(settings.chip), self.name, request)
        basis = f"{self.toolchain} {environment.version}, {settings.precision}"
        feeds = [part_inputs(part, sample) for sample in request.samples]
        numbering = Numbering(boundary.model)
        with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
            given, results = Path(scratch, "given"), Path(scratch, "results")
            arguments = self._write_sources(given, boundary.model, numbering, part, request)
            files = [*sorted(given.iterdir()), self.script]
            key, cached = cache.key_of(files, feeds, basis, arguments), not request.trial_seconds
            results.mkdir()
            if not (cached and cache.fetch(key, results)):
                progress.step(f"compiling for {settings.chip} ({basis})")
                with closing(Job(environment.python, self.script, request.trial_seconds)) as job:
                    actor = "compiler"
                    try:
                        job.call("build", folder=str(given), file=part.file, **arguments)
                        actor = "simulator"
                        _run_samples(job, part, self.chip_for_job(settings.chip), feeds, results)
                    except (JobError, JobDied) as error:
                        return Compilation(
                            [self._failure(error, job.log(), numbering, actor, basis)]
                        )
                if cached:
                    cache.store(key, results)
            shutil.move(results / part.file, request.folder / part.file)
            report, tensors = (json.loads((results / e).read_bytes()) for e in (REPORT, TENSORS))
            arrays = [[*read_npz(results / f"{n}.npz").values()] for n in range(len(feeds))]
        part, raw = _as_in_the_file(part, tensors)
        if settings.raw_outputs and not raw:
            message = f"the compiler keeps the outputs in floats ({basis})"
            return refusal(message, "end the model earlier with --outputs", NOT_RAW)
        on_cpu = [each for each in report["layers"] if each["on_cpu"]]
        layers = Layers(len(report["layers"]) - len(on_cpu), len(on_cpu), report.get("seconds"))
        runs = list(zip(feeds, arrays, strict=True))
        recording = Recording([sha256(request.folder / part.file)], runs, "binary")
        outputs = boundary.results(part, request.samples, arrays)
        findings = list(dict.fromkeys(_cpu_layers(on_cpu, numbering, basis)))
        return Compilation(findings, part, outputs, layers, raw, recordings=[recording])

    def _write_sources(
        self, folder: Path, model: ir.Model, numbering: Numbering, part: Part, request: Request
    ) -> dict[str, object]:
        """The model, and its calibration samples as NUMBER.npz. Returns the job's arguments."""
        settings, plan = request.settings, request.plan
        folder.mkdir()
        save_model(model, folder / "model.onnx")
        calibrates = settings.traits.needs_calibration and not is_quantized(model.graph)
        for number, feed in enumerate(calibration_feeds(part, request) if calibrates else ()):
            write_npz(folder / f"{number:03}.npz", {f"in{n}": each for n, each in enumerate(feed)})
        kept = numbering.named(plan.kept)
        return {
            **self.build_arguments(settings),
            "method": (plan.method or self.methods[0]) if calibrates else None,
            "kept": [name_of(value) for node in kept for value in node.outputs],
            "raw_outputs": settings.raw_outputs,
        }

    def _failure(
        self, error: JobError | JobDied, log: str, numbering: Numbering, actor: str, basis: str
    ) -> Finding:
        reason = " ".join(self.reason(error, log).split())[:500].rstrip(" .")
        nodes = self.culprits(reason, log, numbering)
        operator = nodes[0].op_type if nodes else None
        if isinstance(error, JobDied):
            after = f', after "{reason}"' * bool(reason)
            message, code, fix = f"the {actor} {error}{after} ({basis})", CRASH, error.fix
        else:
            message, code, fix = f'the {actor} stops with "{reason}" ({basis})', REFUSAL, None
        return Finding(code, "refused", origins(*nodes), message, fix, operator, "compiler")


def _run_samples(
    job: Job, part: Part, chip: str, feeds: Sequence[Sequence[Array]], results: Path
) -> None:
    job.call("open", file=part.file, chip=chip)
    for name in (part.file, REPORT, TENSORS):
        shutil.copyfile(job.folder / name, results / name)
    for number, feed in enumerate(feeds):
        progress.step(f"executing the binary on sample {number + 1} of {len(feeds)}")
        arrays = _run(job, feed)
        write_npz(results / f"{number}.npz", {str(n): each for n, each in enumerate(arrays)})


def _run(job: Job, inputs: Sequence[Array]) -> list[Array]:
    write_npz(job.folder / "in.npz", {f"in{n}": each for n, each in enumerate(inputs)})
    job.call("run", inputs="in.npz", outputs="out.npz")
    return list(read_npz(job.folder / "out.npz").values())


def _as_in_the_file(
    part: Part, tensors: Sequence[Mapping[str, Any]]
) -> tuple[Part, dict[str, Quantization]]:
    """With its layouts. An output that has a scale stays in integers."""
    raw, outputs, layouts = dict[str, Quantization](), [], []
    for spec, each in zip((*part.inputs, *part.outputs), tensors, strict=True):
        stored = TensorSpec(each["name"], each["dtype"], tuple(each["shape"]))
        scales = Quantization(each["scale"], each["zero_point"], stored.dtype, spec.shape)
        is_raw = each["scale"] is not None and np.dtype(spec.dtype).kind == "f"
        layouts.append((spec.name, plain_layout(stored, each["index"], scales if is_raw else None)))
        if len(layouts) > len(part.inputs):
            raw |= {spec.name: scales} if is_raw else {}
            outputs.append(replace(spec, dtype=stored.dtype) if is_raw else spec)
    taken, given = dict(layouts[: len(part.inputs)]), dict(layouts[len(part.inputs) :])
    return replace(part, outputs=tuple(outputs), input_layouts=taken, output_layouts=given), raw


def _cpu_layers(
    layers: Sequence[Mapping[str, Any]], numbering: Numbering, basis: str
) -> Iterator[Finding]:
    for layer in layers:
        nodes, operator = numbering.find(layer["name"]), layer["operator"]
        what = "it" if nodes and nodes[0].op_type == operator else f"its own {operator} layer"
        why = f', as "{layer["reason"]}"' if layer.get("reason") else ""
        message = f"the compiler puts {what} on the CPU{why} ({basis})"
        operator = nodes[0].op_type if nodes else operator
        yield Finding(CPU_LAYER, "cpu", origins(*nodes), message, None, operator, "compiler")


class _Binary(Executor):
    engine: Engine = "simulator"
    ran: Ran = "binary"

    def __init__(self, job: Job, file: Path, chip: str, toolchain: str) -> None:
        self._job, self._lock, self._name = job, threading.Lock(), f"The simulator of {toolchain}"
        self._close = weakref.finalize(self, job.close)
        self.notices = (f"this ran {file.name} on this PC, in the simulator of {toolchain}",)
        with reporting(self._name):
            job.call("open", file=str(file.absolute()), chip=chip)

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        with self._lock, reporting(self._name):
            return _run(self._job, inputs)

    def close(self) -> None:
        self._close()
