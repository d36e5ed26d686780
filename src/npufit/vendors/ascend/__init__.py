"""Huawei's Ascend: `atc`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from npufit.plugins import Vendor
from npufit.tensors.dump import Recorded
from npufit.vendors.ascend import dumps

if TYPE_CHECKING:
    from npufit.backends.protocol import Backend
    from npufit.profiles.measure import Measure


class Ascend(Vendor):
    engine = "ascend"
    profiles = Path(__file__).with_name("profiles")
    suffixes = (".om",)
    dump_source = "an Ascend device (convert its files to .npy with msaccucmp.py first)"

    def backend(self) -> "Backend":
        from npufit.vendors.ascend.backend import BACKEND

        return BACKEND

    def measures(self) -> Mapping[str, "Measure"]:
        from npufit.vendors.ascend.buffers import MEASURES

        return MEASURES

    def read_dump_file(self, file: Path) -> Recorded | None:
        return dumps.read_file(file)


VENDOR = Ascend()
