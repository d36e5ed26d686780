"""hb_mapper's settings for calibration, and for nodes in a higher precision."""

from collections.abc import Mapping, Sequence

METHOD = "max"


def has_int16(chip: str) -> bool:
    return chip != "bernoulli2"


def node_settings(
    chip: str, *, bpu: Sequence[str], sensitive: Sequence[str], mixing: Sequence[str]
) -> Mapping[str, Mapping[str, str]]:
    precise = {"InputType": "int16"} if has_int16(chip) else {"ON": "CPU"}
    settings = {name: {"ON": "BPU"} for name in bpu}
    settings |= {name: settings.get(name, {}) | precise for name in sensitive}
    return settings | {name: {"ON": "CPU"} for name in mixing}
