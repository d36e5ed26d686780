"""Rockchip: rknn-toolkit2 on a PC, and rknn-toolkit-lite2 on a board."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.plugins import Vendor
from npufit.tensors.dump import Recorded
from npufit.tensors.spec import Array
from npufit.vendors.rockchip import board, board_dump, dumps
from npufit.vendors.rockchip.chips import CHIPS, Chip


class Rockchip(Vendor):
    engine = "rknn"
    backend = "npufit.vendors.rockchip.backend:BACKEND"
    profiles = Path(__file__).with_name("profiles")
    c_folder = Path(__file__).with_name("c")
    suffixes = (".rknn",)
    dump_source = "RKNN_DUMP_DIR or accuracy_analysis"

    def on_board(self, settings: Settings) -> bool:
        return board.on_board()

    def core_masks(self, chip: str) -> tuple[str, ...]:
        return board.core_masks(chip)

    def cores(self, chip: str) -> Sequence[str | None]:
        return [*map(str, range(CHIPS[chip].cores))] if chip in CHIPS else [None]

    def has_onnxruntime(self, chip: str) -> bool:
        return not CHIPS.get(chip, Chip()).small

    def systems(self, chip: str) -> tuple[str, ...]:
        return CHIPS.get(chip, Chip()).systems

    def c_switches(self, chip: str) -> tuple[str, ...]:
        facts = CHIPS.get(chip, Chip())
        return ("RKNN_SMALL",) * facts.small + ("RKNN_BLOCKED_OUTPUTS",) * facts.blocked_outputs

    def open_on_board(
        self, folder: Path, manifest: Manifest, part: Part, core_mask: str | None
    ) -> Executor:
        chip, frames = manifest.settings.chip, manifest.settings.frame_places(part)
        return board.RknnExecutor(folder / part.file, chip, manifest.toolkit, core_mask, frames)

    def dump_on_board(
        self, folder: Path, manifest: Manifest, part: Part, inputs: Sequence[Array]
    ) -> list[Recorded]:
        return board_dump.dump_layers(folder, manifest, part, inputs)

    def notices(self) -> list[str]:
        return board_dump.notices()

    def read_dump_folder(self, folder: Path) -> list[Recorded] | None:
        return dumps.read_snapshot(folder)

    def read_dump_file(self, file: Path) -> Recorded | None:
        return dumps.read_file(file)


VENDOR = Rockchip()
