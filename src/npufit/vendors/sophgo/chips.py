"""What the board's code must know of each chip, by tpu_mlir's name for it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    # Only the BM1688 has two, and takes model_deploy's --num_core (SOPHONSDK's user guide).
    cores: int = 1
    systems: tuple[str, ...] = ("linux-aarch64",)
    # It runs a .cvimodel in libcviruntime, and its system has no onnxruntime.
    small: bool = False


_CHIPS = {
    "bm1684": Chip(),
    "bm1684x": Chip(),
    "bm1688": Chip(cores=2),
    "cv186x": Chip(),
    "cv180x": Chip(systems=("linux-riscv64-musl",), small=True),
    # The SG2000 and SG2002 are of this family. They start either a RISC-V core or an Arm core.
    "cv181x": Chip(systems=("linux-riscv64-musl", "linux-aarch64", "linux-armhf"), small=True),
    "cv182x": Chip(systems=("linux-armhf",), small=True),
    "cv183x": Chip(systems=("linux-aarch64", "linux-armhf"), small=True),
}


def chip_named(name: str) -> Chip:
    """A user's profile may name another one."""
    return _CHIPS.get(name, Chip())
