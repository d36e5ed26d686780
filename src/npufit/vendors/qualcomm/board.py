"""A `.qnn` file on a Snapdragon, through onnxruntime-qnn. Untested on hardware."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npufit.compat import cache, zip
from npufit.errors import NpufitError, require_known, summary
from npufit.runtime.board import BoardExecutor, version_notices
from npufit.runtime.manifest import Manifest, Settings
from npufit.runtime.processor import architecture
from npufit.tensors.spec import Array
from npufit.vendors.qualcomm.chips import soc_model

# It sets the HTP's clocks as a session opens. The modes are in the provider's manual
# (onnxruntime-qnn, docs/execution_providers/QNN-ExecutionProvider.md).
PERFORMANCE_MODE = "htp_performance_mode"
_MODES = (
    *("sustained_high_performance", "burst", "high_performance", "balanced", "low_balanced"),
    *("high_power_saver", "power_saver", "low_power_saver", "extreme_power_saver", "default"),
)
_DEVICES = (Path("/dev/fastrpc-cdsp"), Path("/dev/fastrpc-cdsp-secure"), Path("/dev/adsprpc-smd"))
_FATAL_ONLY = 4


def performance_mode(settings: Settings) -> str:
    mode = str(settings.vendor_options.get(PERFORMANCE_MODE, _MODES[0]))
    require_known(mode, _MODES, f"there is no {PERFORMANCE_MODE}")  # the provider would only warn
    return mode


def on_board() -> bool:
    # Not the package: on a PC it simulates.
    on_windows = sys.platform == "win32" and architecture() == "aarch64"
    return on_windows or any(path.exists() for path in _DEVICES)


@cache
def _libraries() -> tuple[Any, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
        import onnxruntime_qnn as qnn
    except ImportError as error:
        raise NpufitError(
            "this board lacks Qualcomm's runtime. Run: pip install onnxruntime-qnn"
        ) from error
    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return onnxruntime, qnn


class QnnExecutor(BoardExecutor):
    def __init__(self, file: Path, manifest: Manifest, names: Sequence[str]) -> None:
        """`names` are the file's own, of the inputs and then of the outputs."""
        onnxruntime, qnn = _libraries()
        self._file, self._manifest, self._names = file, manifest, names
        self.notices += version_notices(qnn.__version__, manifest.toolkit, "onnxruntime-qnn")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        devices = [
            device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME
        ]
        npus = [device for device in devices if device.device.type.name == "NPU"]
        own = {
            "backend_path": qnn.get_qnn_htp_path(),
            "soc_model": soc_model(manifest.settings.chip),
            PERFORMANCE_MODE: performance_mode(manifest.settings),
        }
        try:
            options.add_provider_for_devices((npus or devices)[:1], own)
            self._session = onnxruntime.InferenceSession(str(file), options)
        except Exception as error:  # its errors share no base class
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> NpufitError:
        return NpufitError(
            f"the board's runtime fails on {self._file.name}: {summary(error)}. Check that the "
            f"chip is an {self._manifest.settings.chip}, and that onnxruntime-qnn is "
            f"{self._manifest.toolkit} or newer."
        )

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        taken, given = self._names[: len(inputs)], self._names[len(inputs) :]
        try:
            return list(self._session.run(given, dict(zip(taken, inputs, strict=True))))
        except Exception as error:
            raise self._failure(error) from error

    def close(self) -> None:
        self._session = None
