"""What the board's code must know of each chip. The sources are in rknn-toolkit2's rknpu2/."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Chip:
    cores: int = 1
    # Those for which runtime/ has a library.
    systems: tuple[str, ...] = ("linux-aarch64", "linux-armhf", "android-arm64", "android-arm")
    # It has no fp16, its library is librknnmrt, and its system has no Python and no onnxruntime.
    small: bool = False
    # Its library gives an output only in blocks of channels, as NC1HWC2.
    blocked_outputs: bool = False


# Its preset has the compiler that rknn-toolkit2 asks for, in rknpu2/examples/RV1106_RV1103.
_RV1106 = Chip(systems=("linux-armhf-uclibc",), small=True)
# "RV1103B and RV1106B do not support NHWC output yet" (rknn_mobilenet_demo's README).
_RV1106B = replace(_RV1106, blocked_outputs=True)
CHIPS = {
    "rk3588": Chip(cores=3),
    "rk3576": Chip(cores=2),
    "rk3568": Chip(),
    "rk3566": Chip(),
    "rk3562": Chip(),
    "rv1126b": Chip(systems=("linux-aarch64", "linux-armhf")),
    "rv1103": _RV1106,
    "rv1106": _RV1106,
    "rv1103b": _RV1106B,
    "rv1106b": _RV1106B,
}
