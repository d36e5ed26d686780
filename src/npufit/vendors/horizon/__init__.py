"""Horizon and D-Robotics: hb_mapper."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.plugins import Vendor
from npufit.tensors.dump import Recorded
from npufit.vendors.horizon import board, dumps
from npufit.vendors.horizon.names import edge_names


class Horizon(Vendor):
    engine = "horizon"
    backend = "npufit.vendors.horizon.backend:BACKEND"
    profiles = Path(__file__).with_name("profiles")
    c_folder = Path(__file__).with_name("c")
    suffixes = (".bin",)
    dump_source = "`hb_mapper infer`"

    def on_board(self, settings: Settings) -> bool:
        return board.on_board()

    def cores(self, chip: str) -> Sequence[str | None]:
        return [None] * board.CORES.get(chip, 1)  # libdnn gives a task to the core that is free

    def tensor_names(self, part: Part) -> list[str]:
        return edge_names(spec.name for spec in (*part.inputs, *part.outputs))

    def open_on_board(
        self, folder: Path, manifest: Manifest, part: Part, core_mask: str | None
    ) -> Executor:
        return board.DnnExecutor(folder / part.file, manifest, part)

    def read_dump_file(self, file: Path) -> Recorded | None:
        return dumps.read_file(file)


VENDOR = Horizon()
