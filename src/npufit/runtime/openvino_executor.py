"""OpenVINO on the CPU."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npufit.compat import cache, zip
from npufit.errors import NpufitError, summary
from npufit.runtime import saturation
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Part, Settings
from npufit.tensors.spec import Array

# Importing OpenVINO sends an event unless this package is absent. Up to 2025.2 it has no switch.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]

import openvino  # noqa: E402

# Its one way around int8 sums that saturate: it rounds as the model says, and computes in floats.
_FLOAT_KERNELS = {"LP_TRANSFORMS_MODE": "NO"}


@cache
def saturates() -> bool:
    core = openvino.Core()
    model = core.read_model(saturation.probe())
    probe = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1})
    return saturation.is_saturated(probe(saturation.probe_input())[0])


def _has_bytes(model: Any) -> bool:
    types = (openvino.Type.i8, openvino.Type.u8)
    return any(port.element_type in types for node in model.get_ops() for port in node.outputs())


class OpenvinoExecutor(Executor):
    engine = "openvino"
    fills_buffers = True

    def __init__(
        self, file: Path, part: Part, settings: Settings, more: Mapping[str, object] | None = None
    ) -> None:
        # By itself it would pick bf16 or fp16 where the processor has them, and round activations.
        config: dict[str, object] = {
            "INFERENCE_PRECISION_HINT": "bf16" if settings.precision == "bf16" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": settings.threads or 0,
        }
        try:
            core = openvino.Core()
            model = core.read_model(file)
            if _has_bytes(model) and not saturation.has_small_sums(file) and saturates():
                config.update(_FLOAT_KERNELS)
            compiled = core.compile_model(
                model, "CPU", {**config, **settings.engine_options, **(more or {})}
            )
            taken = {name for port in compiled.inputs for name in port.names}
            self._inputs = [
                compiled.input(spec.name) if spec.name in taken else None for spec in part.inputs
            ]
            self._outputs = [compiled.output(spec.name) for spec in part.outputs]
            self.request = compiled.create_infer_request()
        except RuntimeError as error:
            raise NpufitError(
                f"OpenVINO cannot load the model ({_reason(error)}). Build the bundle with "
                "--engine onnxruntime."
            ) from error
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        # The request only borrows their memory, so the list must outlive the run.
        request, inputs = self.request, [np.require(g, requirements=["C", "W"]) for g in inputs]
        for array in inputs:
            wide = array.dtype.kind in "iu" and array.itemsize == 8
            if wide and not np.array_equal(array, array.astype(np.int32)):
                raise NpufitError(
                    "OpenVINO cuts these integers to 32 bits. Build the bundle with --engine "
                    "onnxruntime."
                )
        try:
            with self._lock:
                for port, array in zip(self._inputs, inputs, strict=True):
                    if port is not None:
                        request.set_tensor(port, _shared(array))
                for port, array in zip(self._outputs, into):
                    request.set_tensor(port, _shared(array))
                request.infer(share_outputs=True)
                return list(into) or [
                    request.get_tensor(output).data.copy() for output in self._outputs
                ]
        except RuntimeError as error:
            raise NpufitError(
                f"OpenVINO cannot run the model on these inputs: {_reason(error)}"
            ) from error

    def close(self) -> None:
        self.request = None


def _shared(array: Array) -> object:
    # NumPy has two int64 types, and OpenVINO knows one.
    return openvino.Tensor(array.view(array.dtype.name), shared_memory=True)


def _reason(error: RuntimeError) -> str:
    lines = [
        line
        for line in str(error).splitlines()
        if not line.startswith(("Exception from", "Check "))
    ]
    return summary(RuntimeError(" ".join(lines) or error))
