"""onnxruntime on an NVIDIA GPU. Untested on hardware."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from npufit.backends.onnxruntime.backend import OnnxruntimeBackend
from npufit.backends.protocol import CPU_LAYER, Compilation, Request
from npufit.model.graph import name_of
from npufit.model.lineage import origins
from npufit.results import Finding, Layers
from npufit.runtime import onnxruntime_executor as runtime


class CudaBackend(OnnxruntimeBackend):
    toolchain = "onnxruntime's CUDA provider"
    part_engine = "cuda"
    how_to_install = "On a machine with an NVIDIA GPU, replace onnxruntime with onnxruntime-gpu"

    def installed_version(self, wanted: str | None) -> str | None:
        return super().installed_version(wanted) if runtime.has_cuda() else None

    def compile(self, request: Request) -> Compilation:
        built = super().compile(request)
        if built.part is None:
            return built
        providers = _providers(request.folder / built.part.file, request)
        nodes = {name_of(node): node for node in request.model.graph}
        on_cpu = [name for name, provider in providers.items() if provider != runtime.CUDA]
        message = f"onnxruntime {runtime.VERSION} runs it on the CPU, not on the GPU"
        findings = [
            Finding(CPU_LAYER, "cpu", origins(node), message, None, node.op_type, "onnxruntime")
            for node in filter(None, map(nodes.get, on_cpu))
        ]
        return replace(
            built, findings=findings, layers=Layers(len(providers) - len(on_cpu), len(on_cpu))
        )


def _providers(file: Path, request: Request) -> dict[str, str]:
    """The provider that ran each node, from the profile of a real run. Unoptimised, so that the
    nodes keep their names."""
    with tempfile.TemporaryDirectory(prefix="npufit-") as scratch:
        session = runtime.open_session(
            file, optimise=False, cuda=True, profile=Path(scratch) / "run"
        )
        session.run(None, request.samples[0])
        events = json.loads(Path(session.end_profiling()).read_bytes())
    return {
        each["name"].removesuffix("_kernel_time"): each["args"]["provider"]
        for each in events
        if "provider" in each.get("args", {}) and not each["args"]["op_name"].startswith("Memcpy")
    }


BACKEND = CudaBackend()
