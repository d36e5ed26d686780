"""The steps of one compilation, which are the same for every vendor's toolchain."""

import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from npufit import progress
from npufit.backends import cache
from npufit.backends.boundary import NOTHING_TO_COMPILE, fit_boundary
from npufit.backends.protocol import Compilation, Recording, Request
from npufit.backends.sdk import Environment
from npufit.backends.worker import Worker, WorkerDied, WorkerError
from npufit.files import sha256
from npufit.graph.queries import is_quantized
from npufit.kinds import Ran
from npufit.results import Actor
from npufit.runtime.executor import as_raw, part_inputs
from npufit.runtime.manifest import Part
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.spec import Array

# For each sample, the outputs that the simulator gave.
Answers = Sequence[Sequence[Array]]
VendorWorker = TypeVar("VendorWorker", bound=Worker)
_LOG = "log.txt"


class Compiler(ABC, Generic[VendorWorker]):
    """`run` calls the methods below it, in their order. An instance compiles one request."""

    # The compiler's name, and the `engine` and `file` of the part that it makes.
    toolchain: str
    engine: str
    file: str
    # These are there from `write_sources` on. `feeds` has the part's inputs for each sample.
    part: Part
    feeds: Sequence[Sequence[Array]]
    # Two temporary folders. What is written to `results` is cached.
    scratch: Path
    results: Path

    def __init__(self, environment: Environment, request: Request) -> None:
        self.python, self.request, self.settings = environment.python, request, request.settings
        self.conditions = f"{self.toolchain} {environment.version}, {self.settings.precision}"
        self.is_trial = request.trial_seconds is not None
        self._boundary = fit_boundary(request.model)
        # A copy, which the steps may change.
        self.model = self._boundary.model

    def run(self) -> Compilation:
        request = self.request
        if not self.model.graph.outputs:
            return NOTHING_TO_COMPILE
        self.prepare()
        self.part = self._boundary.part(self.file, self.engine, request)
        self.feeds = [part_inputs(self.part, sample) for sample in request.samples]
        with tempfile.TemporaryDirectory(prefix="npufit-") as folder:
            self.scratch, self.results = Path(folder, "scratch"), Path(folder, "results")
            self.scratch.mkdir()
            self.results.mkdir()
            key = cache.key_of([], self.feeds, self.write_sources(), self.conditions, self.settings)
            if self.is_trial or not cache.fetch(key, self.results):
                if early := self._build_and_simulate():
                    return early
                if not self.is_trial:
                    cache.store(key, self.results)
            files = (self.results / f"{number}.npz" for number in range(len(self.feeds)))
            answers = [list(read_npz(file).values()) for file in files]
            built = self.read_results(answers, (self.results / _LOG).read_text(encoding="utf-8"))
            if built.part is None:
                return built
            shutil.move(self.results / self.file, request.folder / self.file)
        arrays = [as_raw(built.part, answer, built.raw_outputs) for answer in answers]
        return replace(built, outputs=self._boundary.results(built.part, request.samples, arrays))

    def prepare(self) -> None:
        """Gives `model` the inputs and outputs that the compiler takes."""
        return

    @abstractmethod
    def write_sources(self) -> object:
        """Writes what the compiler reads. Returns what stands for that in the cache's key."""

    @abstractmethod
    def start_worker(self) -> VendorWorker:
        """With `request.trial_seconds` as its time limit."""

    @abstractmethod
    def build(self, worker: VendorWorker) -> None:
        """Compiles the model into `results / file`."""

    def read_times(self, worker: VendorWorker) -> Compilation | None:
        """The layers and their findings, where they are known without running a sample."""
        return None

    @abstractmethod
    def start_simulator(self, worker: VendorWorker) -> None:
        """After this, `worker.simulate` runs the samples."""

    @abstractmethod
    def read_failure(
        self, worker: VendorWorker, error: WorkerError | WorkerDied, actor: Actor
    ) -> Compilation:
        """Findings that name the nodes at fault, where the error or the worker's log tells."""

    @abstractmethod
    def read_results(self, answers: Answers, log: str) -> Compilation:
        """All but its `outputs`. The worker has ended, or after a hit in the cache never ran."""

    @cached_property
    def calibrates(self) -> bool:
        """Whether the compiler has to find the scales."""
        return self.settings.traits.needs_calibration and not is_quantized(self.model.graph)

    def recording(self, answers: Answers, ran: Ran, sources: Sequence[str] = ()) -> Recording:
        """`sources` are the hashes of the bundle's other files that the answers depend on."""
        runs = list(zip(self.feeds, answers, strict=True))
        return Recording([sha256(self.results / self.file), *sources], runs, ran)

    def _build_and_simulate(self) -> Compilation | None:
        """Fills `results`, or returns the failure, or the times if only those are wanted."""
        progress.step(f"compiling for {self.settings.chip} ({self.conditions})")
        with closing(self.start_worker()) as worker:
            actor: Actor = "compiler"
            try:
                self.build(worker)
                if self.request.times_only and (timed := self.read_times(worker)):
                    return timed
                actor = "simulator"
                self.start_simulator(worker)
                for number, feed in enumerate(self.feeds):
                    progress.step(f"simulating sample {number + 1} of {len(self.feeds)}")
                    outputs = enumerate(worker.simulate(feed))
                    arrays = {str(place): array for place, array in outputs}
                    write_npz(self.results / f"{number}.npz", arrays)
            except (WorkerError, WorkerDied) as error:
                return self.read_failure(worker, error, actor)
            (self.results / _LOG).write_text(worker.log(), encoding="utf-8")
        return None
