"""Horizon and D-Robotics: hb_mapper."""

from pathlib import Path
from typing import TYPE_CHECKING

from npufit.plugins import Vendor
from npufit.tensors.dump import Recorded
from npufit.vendors.horizon import dumps

if TYPE_CHECKING:
    from npufit.backends.protocol import Backend


class Horizon(Vendor):
    engine = "horizon"
    profiles = Path(__file__).with_name("profiles")
    suffixes = (".bin",)
    dump_source = "`hb_mapper infer`"

    def backend(self) -> "Backend":
        from npufit.vendors.horizon.backend import BACKEND

        return BACKEND

    def read_dump_file(self, file: Path) -> Recorded | None:
        return dumps.read_file(file)


VENDOR = Horizon()
