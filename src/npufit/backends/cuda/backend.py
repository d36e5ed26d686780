"""onnxruntime on an NVIDIA GPU. Untested on hardware."""

from dataclasses import replace

from npufit.backends.onnxruntime.backend import OnnxruntimeBackend
from npufit.backends.protocol import Compilation, Request
from npufit.codes import CPU_LAYER
from npufit.graph.lineage import origins
from npufit.graph.queries import name_of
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
        # Unoptimised, so that the nodes keep their names.
        file, sample = request.folder / built.part.file, request.samples[0]
        runs = self.kernel_runs(file, sample, request.settings, optimise=False)
        providers = {
            name: events[-1]["args"]["provider"]
            for name, events in runs.items()
            if not events[-1]["args"]["op_name"].startswith("Memcpy")
        }
        nodes = {name_of(node): node for node in request.model.graph}
        on_cpu = [name for name, provider in providers.items() if provider != runtime.CUDA]
        message = f"onnxruntime {runtime.VERSION} runs it on the CPU, not on the GPU"
        findings = [
            Finding(CPU_LAYER, "cpu", origins(node), message, None, node.op_type, "onnxruntime")
            for node in filter(None, map(nodes.get, on_cpu))
        ]
        layers = Layers(len(providers) - len(on_cpu), len(on_cpu))
        return replace(built, findings=findings, layers=layers)


BACKEND = CudaBackend()
