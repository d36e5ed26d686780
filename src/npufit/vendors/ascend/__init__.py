"""Huawei's Ascend: `atc`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from npufit.plugins import Vendor
from npufit.runtime.executor import Executor
from npufit.runtime.manifest import Manifest, Part, Settings
from npufit.tensors.dump import Recorded
from npufit.vendors.ascend import board, dumps

if TYPE_CHECKING:
    from npufit.backends.protocol import Backend
    from npufit.profiles.measure import Measure


class Ascend(Vendor):
    engine = "ascend"
    profiles = Path(__file__).with_name("profiles")
    c_folder = Path(__file__).with_name("c")
    suffixes = (".om",)
    dump_source = "an Ascend device (convert its files to .npy with msaccucmp.py first)"

    def backend(self) -> Backend:
        from npufit.vendors.ascend.backend import BACKEND

        return BACKEND

    def measures(self) -> Mapping[str, Measure]:
        from npufit.vendors.ascend.buffers import MEASURES

        return MEASURES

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
