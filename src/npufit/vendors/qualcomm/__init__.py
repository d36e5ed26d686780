"""Qualcomm's HTP, through onnxruntime's QNN provider on a PC and on a board."""

from __future__ import annotations

from pathlib import Path

from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.plugins import Vendor
from npufit.vendors.qualcomm import board


class Qualcomm(Vendor):
    engine = "qnn"
    backend = "npufit.vendors.qualcomm.backend:BACKEND"
    profiles = Path(__file__).with_name("profiles")
    c_folder = Path(__file__).with_name("c")
    c_uses_onnxruntime = True
    c_notices = (
        "when the program runs, LD_LIBRARY_PATH must hold the folder with libQnnHtp.so; on the "
        "board, `pip show --files onnxruntime-qnn` says where that is",
    )
    # An ONNX file that holds the HTP's context binary, and the nodes that stay on the CPU.
    suffixes = (".qnn",)

    def on_board(self, settings: Settings) -> bool:
        return board.on_board()

    def chip_name(self, settings: Settings) -> str:
        return board.soc_model(settings.chip)

    def open_on_board(
        self, folder: Path, manifest: Manifest, part: Part, core_mask: str | None
    ) -> Executor:
        return board.QnnExecutor(folder / part.file, manifest, self.tensor_names(part))


VENDOR = Qualcomm()
