"""Huawei's Ascend: `atc`."""

from __future__ import annotations

from pathlib import Path

from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.runtime.plugins import Vendor
from npufit.tensors.dump import Recorded
from npufit.vendors.ascend import board, dumps


class Ascend(Vendor):
    engine = "ascend"
    backend = "npufit.vendors.ascend.backend:BACKEND"
    measures = "npufit.vendors.ascend.buffers:MEASURES"
    profiles = Path(__file__).with_name("profiles")
    c_folder = Path(__file__).with_name("c")
    suffixes = (".om",)
    dump_source = "an Ascend device (convert its files to .npy with msaccucmp.py first)"

    def on_board(self, settings: Settings) -> bool:
        return board.on_board(settings)

    def chip_name(self, settings: Settings) -> str:
        return board.soc_version(settings)

    def open_on_board(
        self, folder: Path, manifest: Manifest, part: Part, core_mask: str | None
    ) -> Executor:
        return board.AclExecutor(folder / part.file, manifest, part)

    def read_dump_file(self, file: Path) -> Recorded | None:
        return dumps.read_file(file)


VENDOR = Ascend()
