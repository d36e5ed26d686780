"""What the compiler and the board's code must know of each chip."""

from __future__ import annotations

from dataclasses import dataclass

from npufit.errors import NpufitError, choices

_ANDROID, _LINUX, _WINDOWS = "android-arm64", "linux-aarch64", "windows-arm64"


@dataclass(frozen=True)
class Chip:
    # From Qnn_SocModel_t in QnnTypes.h. With one that it does not know, QNN only warns.
    soc_model: int
    systems: tuple[str, ...]


_CHIPS = {
    "sm8450": Chip(36, (_ANDROID,)),
    "sm8550": Chip(43, (_ANDROID,)),
    "sm8650": Chip(57, (_ANDROID,)),
    "sm8750": Chip(69, (_ANDROID,)),
    "sa8255": Chip(52, (_LINUX, _ANDROID)),
    # Newer than that header. The board reports it (google-ai-edge/LiteRT, number 8345).
    "qcs6490": Chip(93, (_LINUX, _ANDROID)),
    "qcs8550": Chip(66, (_LINUX, _ANDROID)),
    "qcs9100": Chip(77, (_LINUX,)),
    "x-elite": Chip(60, (_WINDOWS, _LINUX)),
}


def chip_named(name: str) -> Chip:
    """A user's profile may give QNN's number."""
    if name.isdecimal():
        return Chip(int(name), (_LINUX, _ANDROID, _WINDOWS))
    if name not in _CHIPS:
        known = choices(name, _CHIPS)
        raise NpufitError(f"the chip {name!r} is not known. Give QNN's number for it. {known}")
    return _CHIPS[name]


def soc_model(name: str) -> str:
    return str(chip_named(name).soc_model)
