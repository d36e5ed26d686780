"""Qualcomm's HTP, through onnxruntime's QNN provider on a PC and on a board."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.plugins import Vendor
from npufit.vendors.qualcomm import board
from npufit.vendors.qualcomm.chips import chip_named, soc_model


class Qualcomm(Vendor):
    engine = "qnn"
    backend = "npufit.vendors.qualcomm.backend:BACKEND"
    profiles = Path(__file__).with_name("profiles")
    c_folder = Path(__file__).with_name("c")
    c_uses_onnxruntime = True
    c_notices = (
        "QNN_ROOT is the folder with libQnnHtp.so and the provider. For Linux and Windows, that is "
        "the Python package onnxruntime-qnn. For Android, unpack the Maven packages "
        "onnxruntime-android-qnn and qnn-runtime of com.qualcomm.qti",
    )
    # An ONNX file that holds the HTP's context binary, and the nodes that stay on the CPU.
    suffixes = (".qnn",)

    def on_board(self, settings: Settings) -> bool:
        return board.on_board()

    def chip_name(self, settings: Settings) -> str:
        return soc_model(settings.chip)

    def systems(self, chip: str) -> tuple[str, ...]:
        return chip_named(chip).systems

    def c_settings(self, settings: Settings) -> Mapping[str, str]:
        # A provider's option is such a session entry (onnxruntime, abi_session_options.cc).
        key = f"ep.qnnexecutionprovider.{board.PERFORMANCE_MODE}"
        return {key: board.performance_mode(settings)}

    def open_on_board(
        self, folder: Path, manifest: Manifest, part: Part, core_mask: str | None
    ) -> Executor:
        return board.QnnExecutor(folder / part.file, manifest, self.tensor_names(part))


VENDOR = Qualcomm()
