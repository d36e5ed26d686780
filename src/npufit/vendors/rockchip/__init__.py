"""Rockchip: rknn-toolkit2 on a PC, and rknn-toolkit-lite2 on a board."""

from pathlib import Path
from typing import TYPE_CHECKING

from npufit.plugins import Vendor
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part
from npufit.tensors.dump import Recorded
from npufit.vendors.rockchip import board, dumps

if TYPE_CHECKING:
    from npufit.backends.protocol import Backend


class Rockchip(Vendor):
    engine = "rknn"
    profiles = Path(__file__).with_name("profiles")
    suffixes = (".rknn",)
    core_masks = ("auto", "0", "1", "2", "0_1", "0_1_2", "all")
    dump_source = "RKNN_DUMP_DIR or accuracy_analysis"

    def backend(self) -> "Backend":
        from npufit.vendors.rockchip.backend import BACKEND

        return BACKEND

    def on_board(self) -> bool:
        return board.on_board()

    def open_on_board(
        self, folder: Path, manifest: Manifest, part: Part, core_mask: str | None
    ) -> Executor:
        frames = manifest.settings.frame_places(part)
        return board.RknnExecutor(folder / part.file, manifest.toolkit, core_mask, frames)

    def notices(self) -> list[str]:
        return board.dump_notices()

    def read_dump_folder(self, folder: Path) -> list[Recorded] | None:
        return dumps.read_snapshot(folder)

    def read_dump_file(self, file: Path) -> Recorded | None:
        return dumps.read_file(file)


VENDOR = Rockchip()
