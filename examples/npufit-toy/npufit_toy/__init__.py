"""A made-up vendor. Every command imports this file, so it imports its backend late."""

from pathlib import Path
from typing import TYPE_CHECKING

from npufit.plugins import Vendor

if TYPE_CHECKING:
    from npufit.backends.protocol import Backend


class Toy(Vendor):
    engine = "toy"
    profiles = Path(__file__).with_name("profiles")
    suffixes = (".toy",)

    def backend(self) -> "Backend":
        from npufit_toy.backend import ToyBackend

        return ToyBackend()


VENDOR = Toy()
