"""What a model's inputs and outputs are called in its `.bin`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import count

UNSAFE = re.compile(r"[^A-Za-z0-9_]")
# hbdk-sim names files after inputs and outputs.
_MOST_LETTERS = 128


def edge_names(names: Iterable[str]) -> list[str]:
    """For the inputs and then the outputs."""
    taken: list[str] = []
    for name in names:
        stem = UNSAFE.sub("_", name)[:_MOST_LETTERS]
        tries = (f"{stem}_{number}" if number else stem for number in count())
        taken.append(next(candidate for candidate in tries if candidate not in taken))
    return taken
