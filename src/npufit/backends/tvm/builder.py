"""One model in TVM, with the search for its kernels' schedules. This runs in a worker."""

import logging
import math
import os
import shutil
import sys
import tempfile
import types
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from npufit.backends.tvm import lowering
from npufit.backends.tvm.kernels.chains import cut_out_chains
from npufit.backends.tvm.kernels.compiling import compile_kernels
from npufit.backends.tvm.machine import Machine
from npufit.backends.tvm.schedules import Tile, scheduled, tiles
from npufit.graph.io import load_model
from npufit.graph.simplifying.simplify import simplify

# MetaSchedule would load every GPU's intrinsics, which takes half a minute.
sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("tensor_intrin"))

_FAILED = 1e9
_RUNS, _SECONDS_A_KERNEL, _LARGER_THAN_L2 = 40, 0.1, 4 << 20
_MOST_TILES, _SEARCHED_KERNELS, _SEARCH_ROUNDS, _TRIALS_A_ROUND = 36, 4, 3, 8


@dataclass
class _Kernel:
    module: Any
    calls: int
    tiles: list[Tile]
    # Of each schedule measured, in this run or an earlier one.
    seconds: list[float]
    # The fastest of them, compiled.
    fastest: Any = None

    @property
    def total(self) -> float:
        return self.calls * min(self.seconds, default=math.inf)

    @property
    def searched(self) -> int:
        """MetaSchedule's trials so far. It is negative while tiles are left to try."""
        return len(self.seconds) - len(self.tiles)


class Builder:
    def __init__(
        self, file: str, target: dict[str, Any], machine: dict[str, Any], linker: str
    ) -> None:
        os.environ.update(TVM_NUM_THREADS=str(target["num-cores"]), TVM_BIND_THREADS="0")
        self._target, self._machine = tvm.target.Target(target), Machine(**machine)
        model = load_model(Path(file)).model
        simplify(model)
        chains = cut_out_chains(model, self._machine, target["num-cores"])
        self._linker = linker
        self._objects = compile_kernels(chains, self._machine, Path("kernels").absolute())
        self._module = lowering.fused(model, chains, self._target)
        self._kernels: dict[str, _Kernel] = {}
        self._other_data = np.ones(_LARGER_THAN_L2 // 4, np.int32)

    def open_records(self, folder: str) -> int:
        """Returns how many measurements they hold."""
        try:
            self._records = ms.database.JSONDatabase(work_dir=folder)
        except Exception:  # a run was killed in the middle of a line
            shutil.rmtree(folder)
            Path(folder).mkdir()
            self._records = ms.database.JSONDatabase(work_dir=folder)
        for name, (function, calls) in lowering.kernels(self._module).items():
            with suppress(Exception):  # one with a symbolic size
                if choices := tiles(function, self._machine)[:_MOST_TILES]:
                    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
                    self._kernels[name] = _Kernel(module, calls, choices, self._measured(module))
        return len(self._records)

    def _measured(self, module: Any) -> list[float]:
        workload = self._records.commit_workload(module)
        records = self._records.get_all_tuning_records()
        runs = (record.run_secs for record in records if record.workload.same_as(workload))
        return [float(seconds[0]) if seconds else _FAILED for seconds in runs]

    def step(self, *, search: bool) -> float | None:
        """Tries a little more. Returns the kernels' time so far, or None if nothing is left.

        Our tiles come first, and then MetaSchedule's own `search` for the slowest kernels.
        """
        kernels = sorted(self._kernels.values(), key=lambda kernel: -kernel.total)
        with_tiles = [kernel for kernel in kernels if kernel.searched < 0]
        most = _SEARCH_ROUNDS * _TRIALS_A_ROUND
        slowest = [kernel for kernel in kernels[:_SEARCHED_KERNELS] if kernel.searched < most]
        if with_tiles:
            self._try_tile(
                max(with_tiles, key=lambda kernel: kernel.total / (1 + len(kernel.seconds)))
            )
        elif slowest and search:
            self._search(min(slowest, key=lambda kernel: kernel.searched))
        else:
            return None
        return sum(kernel.total for kernel in kernels if kernel.total < _FAILED)

    def _try_tile(self, kernel: _Kernel) -> None:
        schedule, seconds = tvm.s_tir.Schedule(kernel.module), _FAILED
        with suppress(Exception):  # the tile does not apply
            schedule = scheduled(kernel.module, self._machine, kernel.tiles[len(kernel.seconds)])
            seconds = self.time(kernel, schedule.mod)
        self._commit(kernel, schedule.trace, seconds)

    def _commit(self, kernel: _Kernel, trace: Any, seconds: float) -> None:
        workload = self._records.commit_workload(kernel.module)
        arguments = ms.arg_info.ArgInfo.from_entry_func(kernel.module)
        self._records.commit_tuning_record(
            ms.database.TuningRecord(trace, workload, [seconds], self._target, arguments)
        )
        kernel.seconds.append(seconds)

    def time(self, kernel: _Kernel, module: Any) -> float:
        """By its ratio to the best so far, in turns, as a machine's speed drifts by the second."""
        random, best = np.random.default_rng(0), min(kernel.seconds, default=_FAILED)
        arguments = [
            tvm.runtime.tensor(random.random([*map(int, spec.shape)]).astype(str(spec.dtype)))
            for spec in ms.arg_info.ArgInfo.from_entry_func(module)
        ]
        if best < _FAILED and kernel.fastest is None:
            kernel.fastest = self._built(self._best_schedule(kernel).mod)
        new, times = self._built(module), list[list[float]]()
        while len(times) < _RUNS and np.sum(times) < _SECONDS_A_KERNEL:
            times.append([self._once(built, arguments) for built in (new, kernel.fastest or new)])
        newest, fastest = np.transpose(times)
        seconds = float(best * np.median(newest / fastest) if kernel.fastest else np.median(newest))
        kernel.fastest = new if seconds < best else kernel.fastest
        return seconds

    def _built(self, module: Any) -> Any:
        return tvm.tirx.build(module, target=self._target)["main"]

    def _best_schedule(self, kernel: _Kernel) -> Any:
        return self._records.query_schedule(kernel.module, self._target, "main")

    def _once(self, function: Any, arguments: Sequence[Any]) -> float:
        """As within a model: its input is in the core's cache, and its weights are not."""
        self._other_data.max()
        np.from_dlpack(arguments[0]).max()
        start = perf_counter()
        function(*arguments)
        return perf_counter() - start

    def _search(self, kernel: _Kernel) -> None:
        logging.disable(logging.WARNING)
        bench, wanted = _Bench(self, kernel), len(kernel.seconds) + _TRIALS_A_ROUND
        with suppress(Exception), tempfile.TemporaryDirectory() as scratch:
            task = ms.TuneContext(
                kernel.module,
                target=self._target,
                space_generator=ms.space_generator.PostOrderApply(
                    sch_rules="llvm", postprocs="llvm", mutator_probs="llvm"
                ),
                search_strategy=ms.search_strategy.ReplayTrace(),
                task_name="main",
                num_threads=1,
            )
            ms.tune_tasks(
                tasks=[task],
                task_weights=[1.0],
                work_dir=scratch,
                max_trials_global=_TRIALS_A_ROUND,
                num_trials_per_iter=_TRIALS_A_ROUND,
                builder=bench,
                runner=_Runner(bench.seconds),
                database=self._records,
                cost_model="random",
            )
        kernel.seconds = self._measured(kernel.module)
        while len(kernel.seconds) < wanted:  # so that a search that fails is not made for ever
            self._commit(kernel, tvm.s_tir.Schedule(kernel.module).trace, _FAILED)

    def export(self, file: str) -> None:
        tuned = {
            name: self._best_schedule(kernel).mod["main"]
            for name, kernel in self._kernels.items()
            if kernel.total < _FAILED
        }
        built = lowering.compiled(self._module, tuned, self._machine, self._target)
        built.export_library(file, cc=self._linker, addons=[*map(str, self._objects)])


@derived_object
class _Bench(ms.builder.PyBuilder):  # type: ignore[misc]
    """Builds and times in this process. The stock builder's workers take a minute to start."""

    def __init__(self, builder: Builder, kernel: _Kernel) -> None:
        super().__init__()
        self._builder, self._kernel = builder, kernel
        self.seconds: list[float] = []

    def build(self, inputs: Sequence[Any]) -> list[Any]:
        for candidate in inputs:
            self.seconds.append(_FAILED)
            with suppress(Exception):
                self.seconds[-1] = self._builder.time(self._kernel, candidate.mod)
            self._kernel.seconds.append(self.seconds[-1])
        return [ms.builder.BuilderResult(tempfile.mkdtemp() + "/timed", None) for _ in inputs]


@derived_object
class _Runner(ms.runner.PyRunner):  # type: ignore[misc]
    def __init__(self, seconds: list[float]) -> None:
        super().__init__()
        self._seconds = seconds

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        future = ms.runner.LocalRunnerFuture
        return [future(res=[self._seconds.pop(0)], error_message=None) for _ in inputs]
