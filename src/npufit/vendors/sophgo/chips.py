"""What the board's code must know of each chip, by tpu_mlir's name for it."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Chip:
    # Only the BM1688 has two, and takes model_deploy's --num_core (SOPHONSDK's user guide).
    cores: int = 1
    systems: tuple[str, ...] = ("linux-aarch64",)
    # It runs a .cvimodel in libcviruntime, and its system has no onnxruntime.
    small: bool = False
    # What the layers of an int8 build compute in, where int8 is not enough.
    floats: str = "fp16"
    has_zero_points: bool = True


_SMALL = Chip(small=True, floats="bf16", has_zero_points=False)
_CHIPS = {
    "bm1684": Chip(floats="fp32", has_zero_points=False),
    "bm1684x": Chip(),
    "bm1688": Chip(cores=2),
    "cv186x": Chip(),
    "cv180x": replace(_SMALL, systems=("linux-riscv64-musl",)),
    # The SG2000 and SG2002 are of this family. They start either a RISC-V core or an Arm core.
    "cv181x": replace(_SMALL, systems=("linux-riscv64-musl", "linux-aarch64", "linux-armhf")),
    "cv182x": replace(_SMALL, systems=("linux-armhf",)),
    "cv183x": replace(_SMALL, systems=("linux-aarch64", "linux-armhf")),
}


def chip_named(name: str) -> Chip:
    """A user's profile may name another one."""
    return _CHIPS.get(name, Chip())
