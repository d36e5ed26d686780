"""onnxruntime-qnn as a backend."""

import re
from pathlib import Path

from npufit.backends.binaries import BinaryBackend
from npufit.backends.logs import without_colours
from npufit.backends.worker import WorkerDied, WorkerError
from npufit.errors import NpufitError, choices
from npufit.runtime.manifest import Settings
from npufit.vendors.qualcomm.board import PERFORMANCE_MODE, performance_mode
from npufit.vendors.qualcomm.chips import soc_model
from npufit.vendors.qualcomm.recipe import RECIPE

# The provider ignores an option that it does not know. Its qnn_execution_provider.cc reads these.
_SHAPE_THE_BINARY = ("htp_graph_finalization_optimization_mode", "vtcm_mb")
_OPTIONS = (*_SHAPE_THE_BINARY, PERFORMANCE_MODE)
# Measured for sm8450: a product of two 16-bit operands falls to the CPU. The others are older.
_WITHOUT_16_BY_16 = ("35", "36", "93")
_ERROR = re.compile(r"(?:\[ *ERROR *\]|<E>|:ERROR:) *(.+)")
_STATUS = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(?:cc|h):\d+ ")

_REPRODUCER = """
def build_and_run(model, feeds):
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    if {int8!r} and not quantized:
        from onnxruntime.quantization import quantize
        from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

        samples = iter([feeds])
        reader = type("Reader", (), {{"get_next": lambda self: next(samples, None)}})()
        quantize(model, "qdq.onnx", get_qnn_qdq_config(model, reader, per_channel=True))
        model = "qdq.onnx"
    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    options.add_provider_for_devices(devices, {{"backend_path": qnn.get_qnn_htp_path(), **{own!r}}})
    return ort.InferenceSession(model, options).run(None, feeds)
"""


class QnnBackend(BinaryBackend):
    name, toolchain, recipe = "qnn", RECIPE.distribution, RECIPE
    script = Path(__file__).with_name("job.py")
    method = "minmax"

    def file_name(self, chip: str) -> str:
        return "model.qnn"

    def higher_precision(self, chip: str, *, mixing: bool) -> str:
        return "int16"

    def build_arguments(self, settings: Settings) -> dict[str, object]:
        wide_operands = soc_model(settings.chip) not in _WITHOUT_16_BY_16
        return {"options": _provider_options(settings), "wide_operands": wide_operands}

    def chip_for_job(self, chip: str) -> str:
        return soc_model(chip)

    def reason(self, error: WorkerError | WorkerDied, log: str) -> str:
        errors = _ERROR.findall(without_colours(log))[:1]
        return "; ".join([*errors, *[_STATUS.sub("", str(error))] * isinstance(error, WorkerError)])

    def reproducer(self, settings: Settings) -> str:
        return _REPRODUCER.format(
            int8=settings.precision == "int8", own=_provider_options(settings)
        )


def _provider_options(settings: Settings) -> dict[str, str]:
    for key in settings.vendor_options.keys() - _OPTIONS:
        raise NpufitError(f"--vendor-option cannot set {key!r}. {choices(key, _OPTIONS)}")
    performance_mode(settings)  # it is for the board, but a mistake in it shows now
    given = {}
    for key, value in settings.vendor_options.items():
        if key not in _SHAPE_THE_BINARY:
            continue
        given[key] = str(int(value) if isinstance(value, bool) else value)
        if not given[key].isdecimal():  # the provider would ignore it
            raise NpufitError(f"--vendor-option {key} is {value!r}. Give a whole number.")
    own = {"soc_model": soc_model(settings.chip), "offload_graph_io_quantization": "0"}
    return own | given


BACKEND = QnnBackend()
