"""The toy's toolchain as a backend. `Compiler` has the steps that all vendors share."""

import sys
from pathlib import Path

from npufit.backends.compiler import Answers, Compiler
from npufit.backends.findings import failed
from npufit.backends.protocol import Backend, Compilation, Request
from npufit.backends.sdk import Environment
from npufit.backends.simulator import Simulator
from npufit.backends.worker import Worker, WorkerDied, WorkerError
from npufit.files import sha256
from npufit.graph.io import save_model
from npufit.results import Actor, Layers
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part

# A real vendor has a `recipe`, for which `sdk.require` gives the environment.
ENVIRONMENT = Environment(Path(sys.executable), "1.0")
SCRIPT = Path(__file__).with_name("job.py")


class ToyCompiler(Compiler[Worker]):
    toolchain, engine, file = "toycc", "toy", "model.toy"

    def write_sources(self) -> object:
        return sha256(*save_model(self.model, self.scratch / "model.onnx"))

    def start_worker(self) -> Worker:
        return Worker(self.python, SCRIPT, self.request.trial_seconds)

    def build(self, worker: Worker) -> None:
        model, file = self.scratch / "model.onnx", self.results / self.file
        worker.call("build", model=str(model), file=str(file))

    def start_simulator(self, worker: Worker) -> None:
        worker.call("open", file=str(self.results / self.file))

    def read_failure(
        self, worker: Worker, error: WorkerError | WorkerDied, actor: Actor
    ) -> Compilation:
        nodes = [node for node in self.model.graph if repr(node.name) in str(error)]
        return Compilation([failed(error, actor, str(error), nodes, self.conditions)])

    def read_results(self, answers: Answers, log: str) -> Compilation:
        return Compilation([], self.part, layers=Layers(npu=len(self.model.graph), cpu=0))


class ToyBackend(Backend):
    toolchain, engine = ToyCompiler.toolchain, "toysim"

    def installed_version(self, wanted: str | None) -> str | None:
        return ENVIRONMENT.version if wanted in (None, ENVIRONMENT.version) else None

    def compile(self, request: Request) -> Compilation:
        return ToyCompiler(ENVIRONMENT, request).run()

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        file, worker = manifest.checked_file(folder, part.file), Worker(ENVIRONMENT.python, SCRIPT)
        simulator = Simulator(worker, "The toy's simulator")
        simulator.engine, simulator.ran = self.engine, "binary"
        with simulator.reporting():
            worker.call("open", file=str(file.absolute()))
        return simulator


BACKEND = ToyBackend()
