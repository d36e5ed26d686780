"""OpenVINO as a backend. Its part is ONNX, as its own compiled form holds for one version only."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from npufit.backends.boundary import LARGEST_INT32
from npufit.backends.host import HostBackend
from npufit.backends.int8_sums import for_any_processor
from npufit.backends.onnx_part import onnx_part
from npufit.backends.protocol import Compilation, Request
from npufit.errors import NpufitError
from npufit.graph.io import save_model
from npufit.kinds import Engine
from npufit.results import Finding
from npufit.runtime.manifest import Manifest, Part
from npufit.tensors.spec import Array
from npufit.timings import LayerTime


class OpenvinoBackend(HostBackend):
    toolchain = distribution = "openvino"
    engine: Engine = "openvino"
    largest_integer = LARGEST_INT32
    how_to_install = (
        "Install the extra npufit[openvino]: in npufit's clone, pip install '.[openvino]'"
    )

    def compile(self, request: Request) -> Compilation:
        part = replace(onnx_part(request.model), engine="openvino")
        save_model(for_any_processor(request.model), request.folder / part.file)
        return self.run_samples(part, request)

    def read_failure(self, said: str, request: Request) -> Finding:
        for name in request.settings.engine_options:
            if name in said:
                raise NpufitError(
                    f"--vendor-option: OpenVINO rejects {name}. Correct it, or leave it out."
                )
        return super().read_failure(said, request)

    def profile(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[LayerTime]:
        from npufit.runtime.openvino_executor import OpenvinoExecutor

        counted = OpenvinoExecutor(
            folder / part.file, part, manifest.settings, {"PERF_COUNT": True}
        )
        with closing(counted):
            for _ in range(5):
                counted.run(inputs)
            rows = counted.request.profiling_info
            return [
                LayerTime(row.node_name, row.node_type, row.real_time.total_seconds())
                for row in rows
            ]


BACKEND = OpenvinoBackend()
