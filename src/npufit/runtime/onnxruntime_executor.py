"""onnxruntime on the CPU. Every session of npufit's starts here."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npufit.compat import cache, zip
from npufit.errors import NpufitError, summary
from npufit.runtime import saturation
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Part, Settings
from npufit.runtime.unsigned import make_weights_unsigned
from npufit.tensors.spec import Array

if TYPE_CHECKING:
    import onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

VERSION: str = onnxruntime.__version__
CUDA = "CUDAExecutionProvider"
_FATAL_ONLY = 4  # errors reach us as exceptions, and a library prints nothing
# A kernel warns through the process's logger, once for each session of the user's file.
onnxruntime.set_default_logger_severity(_FATAL_ONLY - 1)
# Two ways around int8 sums that saturate. Both would also slow a processor that needs neither.
_UNSIGNED_WEIGHTS = {"session.x64quantprecision": "1"}
_FLOAT_KERNELS = {"session.disable_quant_qdq": "1"}


def has_cuda() -> bool:
    return CUDA in onnxruntime.get_available_providers()


@cache
def _load_cuda_libraries() -> None:
    """Those that pip installed lie where the system's loader does not look."""
    if hasattr(onnxruntime, "preload_dlls"):
        with redirect_stdout(io.StringIO()):  # it prints what it misses; so does the session
            onnxruntime.preload_dlls()


@cache
def saturates() -> bool:
    session = _session(saturation.probe(), optimise=True, threads=1)
    return saturation.is_saturated(session.run(None, {"x": saturation.probe_input()})[0])


def exact_bytes(model: onnx.ModelProto) -> bytes:
    """For a session that is not optimised, where integer operators saturate all the same.

    This may change `model`.
    """
    if saturates():
        make_weights_unsigned(model.graph)
    return model.SerializeToString()


def open_session(
    model: Path | bytes,
    *,
    optimise: bool,
    threads: int | None = None,
    config: Mapping[str, object] | None = None,
    cuda: bool = False,
    profile: Path | None = None,
) -> Any:
    start = partial(_session, model, optimise=optimise, threads=threads, cuda=cuda, profile=profile)
    if not optimise or not saturates() or saturation.has_small_sums(model):
        return start(config=config)
    with suppress(Exception):  # it has no such kernel for signed data, and fails on shared weights
        return start(config={**_UNSIGNED_WEIGHTS, **(config or {})})
    return start(config={**_FLOAT_KERNELS, **(config or {})})


def _session(
    model: Path | bytes,
    *,
    optimise: bool,
    threads: int | None = None,
    config: Mapping[str, object] | None = None,
    cuda: bool = False,
    profile: Path | None = None,
) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # The file's order. The default leaves side branches for last, and holds their inputs.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, str(value))
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    if cuda and has_cuda():
        _load_cuda_libraries()
    # TF32 would round the operands of each product to 10 bits.
    providers = [(CUDA, {"use_tf32": "0"})] * (cuda and has_cuda()) + [("CPUExecutionProvider", {})]
    session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=False)
    if cuda and CUDA not in session.get_providers():  # it would quietly run on the CPU
        raise NpufitError(
            "its CUDA provider is absent or does not start. Install onnxruntime-gpu with its CUDA "
            "and cuDNN libraries, or build for cpu."
        )
    return session


def _fix(error: Exception) -> str:
    if not re.search("IR version|Current official support for domain", str(error)):
        return ""
    return " This onnxruntime is too old for it: upgrade it, or build with a lower --opset."


class OnnxruntimeExecutor(Executor):
    engine = "onnxruntime"
    fills_buffers = True

    def __init__(self, file: Path, part: Part, settings: Settings) -> None:
        self._inputs = [spec.name for spec in part.inputs]
        self._outputs = [spec.name for spec in part.outputs]
        self._open = partial(
            open_session, file, optimise=True, threads=settings.threads, cuda=part.engine == "cuda"
        )
        self._options = settings.engine_options
        try:
            self._session = self._open(config=self._options)
        except Exception as error:  # its errors share no base class
            raise NpufitError(
                f"onnxruntime {VERSION} cannot load the model: {summary(error)}{_fix(error)}"
            ) from error

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        try:
            if into:
                return self._run_into(inputs, into)
            return list(
                self._session.run(self._outputs, dict(zip(self._inputs, inputs, strict=True)))
            )
        except Exception as error:
            # Weights with a scale for each channel and no zero point fail once they are unsigned.
            options = {**_FLOAT_KERNELS, **self._options}
            if "DequantizeLinear" in str(error) and options != self._options and saturates():
                self._session, self._options = self._open(config=options), options
                return self.run(inputs, into)
            raise NpufitError(
                f"onnxruntime cannot run the model on these inputs: {summary(error)}"
            ) from error

    def _run_into(self, inputs: Sequence[Array], into: Sequence[Array]) -> list[Array]:
        binding = self._session.io_binding()
        kept = [given if given.flags.c_contiguous else given.copy() for given in inputs]
        for name, array in zip(self._inputs, kept, strict=True):
            binding.bind_cpu_input(name, array)
        for name, array in zip(self._outputs, into, strict=True):
            binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        self._session.run_with_iobinding(binding)
        return list(into)

    def close(self) -> None:
        self._session = None
