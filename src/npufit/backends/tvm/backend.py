"""TVM as a backend: a shared library for this processor, or for an Arm board."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import filelock

from npufit import progress
from npufit.backends import cache
from npufit.backends.boundary import NOTHING_TO_COMPILE, fit_boundary
from npufit.backends.host import HostBackend
from npufit.backends.onnx_part import ONNX_PART
from npufit.backends.protocol import Compilation, Request, get_backend, refusal
from npufit.backends.remote import Remote
from npufit.backends.tvm.machine import Machine, machine_for
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.codes import CRASH
from npufit.errors import NpufitError, summary
from npufit.graph.io import save_model
from npufit.graph.lineage import origins
from npufit.graph.queries import given, is_quantized, static_shape
from npufit.graph.simplifying.simplify import simplify
from npufit.kinds import Engine
from npufit.runtime.executor import Executor, open_on_host, part_inputs
from npufit.runtime.manifest import SIMULATOR_FOLDER, Manifest, Part
from npufit.runtime.onnxruntime_executor import OnnxruntimeExecutor
from npufit.tensors.spec import Array
from npufit.timings import LayerTime

_LIBRARY, _STAND_IN = "model.so", f"{SIMULATOR_FOLDER}/{ONNX_PART}"
_FIX = "use another --engine"
_SECONDS_BETWEEN_MESSAGES, _SECONDS_A_SEARCH, _RUNS_TO_PROFILE = 10, 30, 5


class TvmBackend(HostBackend):
    toolchain, distribution = "TVM", "apache-tvm"
    engine: Engine = "tvm"
    how_to_install = "Install the extra npufit[tvm]: in npufit's clone, pip install '.[tvm]'"
    needs_static_shapes = True

    def compile(self, request: Request) -> Compilation:
        if request.settings.engine_options:
            raise NpufitError("TVM takes no --vendor-option. Leave it out.")
        model, quantized = request.model.clone(), is_quantized(request.model.graph)
        simplify(model)  # a quantizer leaves its new tensors without shapes
        boundary = fit_boundary(model)
        machine = machine_for(request.settings.chip, quantized=quantized)
        if not boundary.model.graph.outputs:
            return NOTHING_TO_COMPILE
        folder = request.folder
        part = replace(boundary.part(_LIBRARY, "tvm", request), needs=machine.needs)
        fix = "use --target cpu, whose ONNX runs on Arm too" if machine.is_foreign else _FIX
        for node in boundary.model.graph:
            if any(static_shape(value) is None for value in given(node.outputs)):
                message = "a size depends on the data, and npufit's TVM parts have fixed shapes"
                (finding,) = refusal(message, fix).findings
                return Compilation([replace(finding, nodes=origins(node))])
        (folder / SIMULATOR_FOLDER).mkdir()
        files = save_model(boundary.model, folder / _STAND_IN)
        try:
            _build(files, machine, request, folder / _LIBRARY)
            # A library for another processor cannot run here, so its twin for this one does.
            twin = files[-1].with_name(_LIBRARY) if machine.is_foreign else folder / _LIBRARY
            if machine.is_foreign:
                _build(files, machine_for("cpu", quantized=quantized), request, twin)
        except WorkerError as error:
            return refusal(f'TVM stops with "{summary(error)}"', fix)
        except WorkerDied as error:
            return refusal(f"TVM {error}", error.fix or fix, CRASH)
        try:
            with closing(open_on_host(twin, part, request.settings)) as engine:
                arrays = [engine.run(part_inputs(part, sample)) for sample in request.samples]
        except NpufitError as error:
            reason = summary(error.__cause__ or error)
            return refusal(f'TVM\'s runtime stops with "{reason}"', fix)
        if machine.is_foreign:
            twin.unlink()
        else:
            shutil.rmtree(folder / SIMULATOR_FOLDER)
        return Compilation([], part, boundary.results(part, request.samples, arrays))

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        file = manifest.checked_file(folder, part.beside(_STAND_IN))
        executor = OnnxruntimeExecutor(file, part, manifest.settings)
        executor.ran = "stand-in"
        executor.notices = (f"{part.file} is for {part.needs[0]}, so its ONNX ran in onnxruntime",)
        return executor

    def profile(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[LayerTime]:
        from npufit.runtime.tvm_executor import TvmExecutor

        times: list[LayerTime] = []
        started = 0.0

        def record(function: object, name: str, before: bool, *_: object) -> int:
            nonlocal started
            if not before and not name.startswith("vm."):
                times.append(LayerTime(name, "kernel", time.perf_counter() - started))
            started = time.perf_counter()
            return 0

        with closing(TvmExecutor(folder / part.file, part, manifest.settings)) as executor:
            executor.run(inputs)
            executor.machine["set_instrument"](record)
            for _ in range(_RUNS_TO_PROFILE):
                executor.run(inputs)
        count = len(times) // _RUNS_TO_PROFILE
        best = (min(times[place::count], key=lambda run: run.seconds) for place in range(count))
        return [replace(run, name=f"{place}: {run.name}") for place, run in enumerate(best)]


def _build(files: Sequence[Path], machine: Machine, request: Request, library: Path) -> None:
    linker, start = machine.linker(), time.monotonic()
    threads = request.settings.threads or os.cpu_count()
    target = {"kind": "llvm", "num-cores": threads, **machine.llvm}
    fields, file = asdict(replace(machine, parallel=threads != 1)), str(files[-1].absolute())
    progress.step("compiling with TVM")
    settings = {"file": file, "target": target, "machine": fields, "linker": linker}
    builder = Remote(f"{__package__}.builder", "Builder", request.trial_seconds, **settings)
    with closing(builder):
        if request.tune_seconds:
            key = cache.key_of(files, [], target, get_backend("tvm").installed_version(None))
            records = cache.folder_for("tuning") / f"tvm-{key}"
            records.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(records.with_suffix(".lock")):
                # Writing the library takes no longer than reading the model did.
                reserve = 2 * (time.monotonic() - start)
                _tune(builder, records, start + request.tune_seconds - reserve)
        builder.ask("export", file=str(library.absolute()))


def _tune(builder: Remote, records: Path, deadline: float) -> None:
    if earlier := builder.ask("open_records", folder=str(records)):
        progress.step(f"going on from {earlier:,} saved measurements of TVM's kernels")
    reported = time.monotonic()
    while (now := time.monotonic()) < deadline:
        seconds = builder.ask("step", search=deadline - now > _SECONDS_A_SEARCH)
        if seconds is None:
            break
        if now - reported > _SECONDS_BETWEEN_MESSAGES:
            reported = now
            progress.step(
                f"tuning TVM's kernels: {seconds * 1e3:.3g} ms, {deadline - now:.0f} s left"
            )


BACKEND = TvmBackend()
