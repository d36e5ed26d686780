"""What the executors of all boards say."""

from __future__ import annotations

import re

UNTESTED = "npufit's board support is untested on hardware"


def version_notices(runtime: str | None, toolkit: str | None, library: str) -> list[str]:
    if not runtime:
        return [f"the board's runtime gave no version; it should be {toolkit} or newer"]
    if _numbers(runtime) >= _numbers(toolkit or ""):
        return []
    return [
        f"the board's runtime ({runtime}) is older than the toolkit that built the model "
        f"({toolkit}), which can give wrong answers: update {library}"
    ]


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
