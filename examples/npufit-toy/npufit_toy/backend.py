"""A compiler that only saves the ONNX model, and a simulator that runs it in onnxruntime."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import onnx_ir as ir
import onnxruntime

from npufit.backends.protocol import Backend, Compilation, Request
from npufit.codes import REFUSAL
from npufit.graph.lineage import origins
from npufit.graph.queries import specs_of
from npufit.results import Finding, Layers
from npufit.runtime.executor import Executor, part_inputs, with_part_outputs
from npufit.runtime.manifest import Manifest, Part
from npufit.tensors.spec import Array

VERSION = "1.0"


class ToySimulator(Executor):
    engine = "toysim"

    def __init__(self, file: Path, part: Part) -> None:
        self._session, self._part = onnxruntime.InferenceSession(file.read_bytes()), part

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        feeds = {spec.name: array for spec, array in zip(self._part.inputs, inputs, strict=True)}
        return list(self._session.run([spec.name for spec in self._part.outputs], feeds))

    def close(self) -> None:
        del self._session


class ToyBackend(Backend):
    toolchain = "toycc"
    engine = ToySimulator.engine

    def installed_version(self, wanted: str | None) -> str | None:
        return VERSION if wanted in (None, VERSION) else None

    def compile(self, request: Request) -> Compilation:
        graph = request.model.graph
        # A real backend reads this from its compiler's log. `origins` gives the user's names.
        if refused := [node for node in graph if node.op_type == "Atan"]:
            return Compilation([_refusal(node) for node in refused])
        part = Part("model.toy", "toy", specs_of(graph.inputs), specs_of(graph.outputs))
        file = request.folder / part.file
        file.write_bytes(ir.to_proto(request.model).SerializeToString())
        with closing(ToySimulator(file, part)) as simulator:
            outputs = [
                with_part_outputs(part, {}, simulator.run(part_inputs(part, sample)), {})
                for sample in request.samples
            ]
        return Compilation([], part, outputs, Layers(npu=len(graph), cpu=0))

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        return ToySimulator(manifest.checked_file(folder, part.file), part)


def _refusal(node: ir.Node) -> Finding:
    message = f"toycc has no kernel for {node.op_type}"
    return Finding(REFUSAL, "refused", origins(node), message, None, node.op_type, "compiler")


BACKEND = ToyBackend()
