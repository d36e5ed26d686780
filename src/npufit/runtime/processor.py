"""What this machine's processor can do."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from pathlib import Path

from npufit.compat import cache

_CPU_INFO = Path("/proc/cpuinfo")
_SPELLINGS = {"amd64": "x86_64", "arm64": "aarch64"}


def architecture() -> str:
    name = platform.machine().lower()
    return _SPELLINGS.get(name, name)


@cache
def features() -> frozenset[str]:
    """With the architecture's name. Only Linux tells the others."""
    listed = re.search(
        r"^flags\s*:(.*)$", _CPU_INFO.read_text() if _CPU_INFO.exists() else "", re.M
    )
    return frozenset([architecture(), *(listed[1].split() if listed else ())])


def lacking(needs: Sequence[str]) -> list[str]:
    return [need for need in needs if need not in features()]
