"""What the runtime needs of Python 3.10, for the boards that have 3.8 or 3.9."""

from __future__ import annotations

import builtins
import sys
from functools import lru_cache
from pathlib import Path

__all__ = ["cache", "is_within", "zip"]

cache = lru_cache(maxsize=None)

if sys.version_info >= (3, 10):
    zip = builtins.zip
else:

    def zip(*iterables, strict=False):
        if strict:
            iterables = [*map(list, iterables)]
            if len({*map(len, iterables)}) > 1:
                raise ValueError("zip() got arguments of different lengths")
        return builtins.zip(*iterables)


def is_within(path: Path, folder: Path) -> bool:
    """Also if it is the folder itself. Links are followed."""
    return folder.resolve() in (path.resolve(), *path.resolve().parents)
