"""A backend whose toolchain executes its own binary on a PC, so that nothing else is simulated.

Its job script has `build`, which writes the file and REPORT; `open`, which writes TENSORS; and
`simulate`. The two JSON files are in the job's folder.
"""

import json
import shutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from npufit import progress
from npufit.backends import sdk
from npufit.backends.boundary import (
    LARGEST_INT32,
    calibration_feeds,
    narrow_inputs,
    narrow_outputs,
)
from npufit.backends.compiler import Answers, Compiler
from npufit.backends.findings import failed, on_cpu
from npufit.backends.kept_ranges import changed_ranges
from npufit.backends.logs import one_line
from npufit.backends.numbering import Numbering
from npufit.backends.protocol import Backend, Compilation, Request, refusal
from npufit.backends.simulator import Simulator
from npufit.backends.worker import Worker, WorkerDied, WorkerError
from npufit.codes import NOT_RAW
from npufit.files import sha256
from npufit.graph.given_ranges import given_ranges, layer_edges
from npufit.graph.io import save_model
from npufit.graph.queries import name_of
from npufit.kinds import Engine
from npufit.results import Actor, Finding, Layers
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.program import plain_layout
from npufit.tensors.archive import write_npz
from npufit.tensors.raw import Quantization
from npufit.tensors.spec import TensorSpec

# {"layers": [{"name", "operator", "on_cpu", "reason"}], "seconds": the compiler's estimate,
#  "ranges": {tensor: [lowest, highest] as the compiler has them, or null if not in int8}}
REPORT = "report.json"
# The inputs and then the outputs, in our order: [{"name", "index", "dtype", "shape", "scale", ...}]
TENSORS = "tensors.json"


class BinaryBackend(Backend):
    engine: Engine = "simulator"
    recipe: sdk.Recipe
    largest_integer = LARGEST_INT32
    # The `engine` of its parts, and the script that defines its `JOB`.
    name: str
    script: Path

    @abstractmethod
    def file_name(self, chip: str) -> str: ...

    @abstractmethod
    def build_arguments(self, settings: Settings) -> dict[str, object]:
        """For the job's `build`, beside those that each has. It checks the user's options."""

    @abstractmethod
    def reason(self, error: WorkerError | WorkerDied, log: str) -> str:
        """The compiler's own words for a failure."""

    def chip_for_job(self, chip: str) -> str:
        """As the job's `open` takes it."""
        return chip

    def nodes_at_fault(self, reason: str, numbering: Numbering) -> list[ir.Node]:
        return numbering.find(reason)

    def compile(self, request: Request) -> Compilation:
        return _BinaryCompiler(self, request).run()

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        environment = sdk.preferring(self.recipe, manifest.toolkit)
        progress.step(f"opening {part.file} in {self.toolchain}")
        file = manifest.checked_file(folder, part.file)
        name = f"simulator of {self.toolchain} {environment.version}"
        worker = Worker(environment.python, self.script)
        simulator = Simulator(worker, f"The {name}")
        simulator.ran = "binary"
        simulator.notices = (f"this ran {file.name} on this PC, in the {name}",)
        chip = self.chip_for_job(manifest.settings.chip)
        with simulator.reporting():
            worker.call("open", file=str(file.absolute()), chip=chip)
        return simulator


class _BinaryCompiler(Compiler[Worker]):
    def __init__(self, backend: BinaryBackend, request: Request) -> None:
        self._backend, self.toolchain, self.engine = backend, backend.toolchain, backend.name
        self.file = backend.file_name(request.settings.chip)
        super().__init__(sdk.require(backend.recipe, request.settings.toolkit), request)

    def prepare(self) -> None:
        narrow_inputs(self.model)
        narrow_outputs(self.model)

    def write_sources(self) -> object:
        """The model, and its calibration samples as NUMBER.npz."""
        plan, self._numbering = self.request.plan, Numbering(self.model)
        save_model(self.model, self.scratch / "model.onnx")
        feeds = calibration_feeds(self.part, self.request) if self.calibrates else ()
        for number, feed in enumerate(feeds):
            arrays = {f"in{place}": array for place, array in enumerate(feed)}
            write_npz(self.scratch / f"{number:03}.npz", arrays)
        kept, edges = self._numbering.named(plan.kept), layer_edges(self.model.graph)
        self._arguments = self._backend.build_arguments(self.settings) | {
            "calibrates": self.calibrates,
            "ranges": given_ranges(self.model.graph),
            "wide_ranges": {name_of(value): [own.low, own.high] for value, own in edges.items()},
            "kept": [name_of(value) for node in kept for value in node.outputs],
            "raw_outputs": self.settings.raw_outputs,
        }
        return sha256(*sorted(self.scratch.iterdir())), self._arguments

    def start_worker(self) -> Worker:
        return Worker(self.python, self._backend.script, self.request.trial_seconds)

    def build(self, worker: Worker) -> None:
        worker.call("build", folder=str(self.scratch), file=self.file, **self._arguments)

    def read_times(self, worker: Worker) -> Compilation:
        return self._layers_in(json.loads((worker.folder / REPORT).read_bytes()))

    def start_simulator(self, worker: Worker) -> None:
        worker.call("open", file=self.file, chip=self._backend.chip_for_job(self.settings.chip))
        for name in (self.file, REPORT, TENSORS):
            shutil.copyfile(worker.folder / name, self.results / name)

    def read_failure(
        self, worker: Worker, error: WorkerError | WorkerDied, actor: Actor
    ) -> Compilation:
        reason = one_line(self._backend.reason(error, worker.log()))
        nodes = self._backend.nodes_at_fault(reason, self._numbering)
        return Compilation([failed(error, actor, reason, nodes, self.conditions)])

    def read_results(self, answers: Answers, log: str) -> Compilation:
        part, raw = _as_in_the_file(self.part, json.loads((self.results / TENSORS).read_bytes()))
        if self.settings.raw_outputs and not raw:
            message = f"the compiler keeps the outputs in floats ({self.conditions})"
            return refusal(message, "leave out --raw-outputs", NOT_RAW)
        report = json.loads((self.results / REPORT).read_bytes())
        recordings = [self.recording(answers, "binary")]
        notices = changed_ranges(self.model.graph, report["ranges"], self.conditions)
        built = replace(self._layers_in(report), part=part, raw_outputs=raw)
        return replace(built, recordings=recordings, notices=notices)

    def _layers_in(self, report: Mapping[str, Any]) -> Compilation:
        findings = [self._on_cpu(layer) for layer in report["layers"] if layer["on_cpu"]]
        layers = Layers(len(report["layers"]) - len(findings), len(findings), report.get("seconds"))
        return Compilation([*dict.fromkeys(findings)], self.part, (), layers)

    def _on_cpu(self, layer: Mapping[str, Any]) -> Finding:
        name, why = layer["name"], f', as "{layer["reason"]}"' if layer.get("reason") else ""
        return on_cpu(self._numbering.find(name), layer["operator"], name, self.conditions, why)


def _as_in_the_file(
    part: Part, tensors: Sequence[Mapping[str, Any]]
) -> tuple[Part, dict[str, Quantization]]:
    """With its layouts. An output that has a scale stays in integers."""
    raw, outputs, layouts = dict[str, Quantization](), [], []
    for spec, tensor in zip((*part.inputs, *part.outputs), tensors, strict=True):
        stored = TensorSpec(tensor["name"], tensor["dtype"], tuple(tensor["shape"]))
        scales = Quantization(tensor["scale"], tensor["zero_point"], stored.dtype, spec.shape)
        is_raw = tensor["scale"] is not None and np.dtype(spec.dtype).kind == "f"
        layouts.append(
            (spec.name, plain_layout(stored, tensor["index"], scales if is_raw else None))
        )
        if len(layouts) > len(part.inputs):
            raw |= {spec.name: scales} if is_raw else {}
            outputs.append(replace(spec, dtype=stored.dtype) if is_raw else spec)
    taken, given = dict(layouts[: len(part.inputs)]), dict(layouts[len(part.inputs) :])
    return replace(part, outputs=tuple(outputs), input_layouts=taken, output_layouts=given), raw
