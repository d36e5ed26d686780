"""Sophgo: tpu_mlir on a PC, and libbmrt or libcviruntime on a board."""

from __future__ import annotations

from pathlib import Path

from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.plugins import Vendor
from npufit.vendors.sophgo import board
from npufit.vendors.sophgo.chips import chip_named


class Sophgo(Vendor):
    engine = "sophgo"
    backend = "npufit.vendors.sophgo.backend:BACKEND"
    profiles = Path(__file__).with_name("profiles")
    c_folder = Path(__file__).with_name("c")
    suffixes = (".bmodel", ".cvimodel")

    def on_board(self, settings: Settings) -> bool:
        return board.on_board(settings.chip)

    def c_cores(self, chip: str) -> int:
        return chip_named(chip).cores

    def has_onnxruntime(self, chip: str) -> bool:
        return not chip_named(chip).small

    def systems(self, chip: str) -> tuple[str, ...]:
        return chip_named(chip).systems

    def c_switches(self, chip: str) -> tuple[str, ...]:
        return ("SOPHGO_SMALL",) * chip_named(chip).small

    def open_on_board(
        self, folder: Path, manifest: Manifest, part: Part, core_mask: str | None
    ) -> Executor:
        small = chip_named(manifest.settings.chip).small
        executor = board.CviExecutor if small else board.BmrtExecutor
        return executor(folder / part.file, manifest, part)


VENDOR = Sophgo()
