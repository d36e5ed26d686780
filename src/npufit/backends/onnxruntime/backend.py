"""onnxruntime as a backend: loading the model is its compilation."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import onnx
import onnx_ir as ir

from npufit.backends.host import HostBackend
from npufit.backends.int8_sums import for_any_processor
from npufit.backends.onnx_part import onnx_part
from npufit.backends.onnxruntime.entries import require_session_entries
from npufit.backends.protocol import Compilation, Request
from npufit.graph.io import OLDEST_OPSET, load_model, save_model, to_proto
from npufit.graph.session import record_all
from npufit.kinds import Engine
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.onnxruntime_executor import VERSION, open_session
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array, Sample
from npufit.timings import LayerTime

_RUNS_TO_PROFILE = 5
_REPRODUCER = """
def build_and_run(model, feeds):
    options = onnxruntime.SessionOptions()
    for key, value in {options!r}.items():
        options.add_session_config_entry(key, str(value))
    return onnxruntime.InferenceSession(model, options).run(None, feeds)
"""


@cache
def _newest_opset() -> int:
    for opset in range(onnx.defs.onnx_opset_version(), OLDEST_OPSET, -1):
        header = f'<ir_version: 8, opset_import: ["": {opset}]>'
        probe = ir.from_onnx_text(f"{header} probe (float[1] x) => (float[1] y) {{y = Relu(x)}}")
        with suppress(Exception):  # it has no other way to say which opsets it takes
            open_session(to_proto(probe).SerializeToString(), optimise=False, threads=1)
            return opset
    return OLDEST_OPSET


def _seconds_a_run(events: Sequence[Any]) -> float:
    """One slow run, such as the first, must not decide it. In a Loop, a node runs many times."""
    return float(median(event["dur"] for event in events)) * len(events) / _RUNS_TO_PROFILE / 1e6


class OnnxruntimeBackend(HostBackend):
    toolchain = "onnxruntime"
    engine: Engine = "onnxruntime"
    part_engine = "onnxruntime"

    def installed_version(self, wanted: str | None) -> str | None:
        return VERSION if wanted in (None, VERSION) else None

    def newest_opset(self) -> int | None:
        return _newest_opset()

    def compile(self, request: Request) -> Compilation:
        require_session_entries(request.settings.engine_options)
        part = replace(onnx_part(request.model), engine=self.part_engine)
        save_model(for_any_processor(request.model), request.folder / part.file)
        return self.run_samples(part, request)

    def profile(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[LayerTime]:
        sample = {spec.name: array for spec, array in zip(part.inputs, inputs, strict=True)}
        runs = self.kernel_runs(folder / part.file, sample, manifest.settings, optimise=True)
        return [
            LayerTime(name, events[0]["args"]["op_name"], _seconds_a_run(events))
            for name, events in runs.items()
        ]

    def kernel_runs(
        self, file: Path, sample: Sample, settings: Settings, *, optimise: bool
    ) -> dict[str, list[Any]]:
        """By node, its events in the profile of a few runs."""
        with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
            session = open_session(
                file,
                optimise=optimise,
                threads=settings.threads,
                config=settings.engine_options,
                cuda=self.part_engine == "cuda",
                profile=Path(scratch) / "run",
            )
            for _ in range(_RUNS_TO_PROFILE):
                session.run(None, sample)
            events = json.loads(Path(session.end_profiling()).read_bytes())
        runs = defaultdict(list)
        for event in events:
            if "provider" in event.get("args", {}):
                runs[event["name"].removesuffix("_kernel_time")].append(event)
        return runs

    def dump(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[Recorded]:
        sample = {spec.name: array for spec, array in zip(part.inputs, inputs, strict=True)}
        return record_all(folder / part.file, load_model(folder / part.file).model.graph, sample)

    def reproducer(self, settings: Settings) -> str:
        return _REPRODUCER.format(options=settings.vendor_options)


BACKEND = OnnxruntimeBackend()
