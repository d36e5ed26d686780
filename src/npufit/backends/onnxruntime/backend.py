"""onnxruntime as a backend: loading the model is its compilation."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx
import onnx_ir as ir

from npufit.backends.onnx_part import onnx_part
from npufit.backends.protocol import REFUSAL, Backend, Compilation, Request
from npufit.errors import NpufitError
from npufit.model.io import OLDEST_OPSET, load_model, save_model, to_proto
from npufit.model.lineage import origins
from npufit.model.reference import record_all
from npufit.results import Engine, Finding
from npufit.runtime.executor import Executor, part_inputs, with_part_outputs
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.onnxruntime_executor import VERSION, OnnxruntimeExecutor, open_session
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array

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


class OnnxruntimeBackend(Backend):
    toolchain = "onnxruntime"
    engine: Engine = "onnxruntime"
    part_engine = "onnxruntime"

    def installed_version(self, wanted: str | None) -> str | None:
        return VERSION if wanted in (None, VERSION) else None

    def newest_opset(self) -> int | None:
        return _newest_opset()

    def compile(self, request: Request) -> Compilation:
        model, settings, folder = request.model, request.settings, request.folder
        part = replace(onnx_part(model), engine=self.part_engine)
        save_model(model, folder / part.file)
        try:
            with closing(OnnxruntimeExecutor(folder / part.file, part, settings)) as executor:
                outputs = [
                    with_part_outputs(part, {}, executor.run(part_inputs(part, sample)), {})
                    for sample in request.samples
                ]
        except NpufitError as error:
            named = [node for node in model.graph if f"'{node.name}'" in str(error)]
            refusal = Finding(REFUSAL, "refused", origins(*named), str(error), source="onnxruntime")
            return Compilation([refusal])
        return Compilation([], part, outputs)

    def simulate(self, folder: Path, manifest: Manifest, part: Part) -> Executor:
        return OnnxruntimeExecutor(folder / part.file, part, manifest.settings)

    def dump(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[Recorded]:
        sample = {spec.name: array for spec, array in zip(part.inputs, inputs, strict=True)}
        return record_all(folder / part.file, load_model(folder / part.file).model.graph, sample)

    def reproducer(self, settings: Settings) -> str:
        return _REPRODUCER.format(options=settings.vendor_options)


BACKEND = OnnxruntimeBackend()
