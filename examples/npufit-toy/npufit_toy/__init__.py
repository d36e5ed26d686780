"""A made-up vendor. Every command imports this file, so it only names its backend."""

from pathlib import Path

from npufit.runtime.plugins import Vendor


class Toy(Vendor):
    engine = "toy"
    backend = "npufit_toy.backend:BACKEND"
    profiles = Path(__file__).with_name("profiles")
    suffixes = (".toy",)


VENDOR = Toy()
