"""The error that users can fix."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable


class NpufitError(Exception):
    """Bad usage, bad input or a missing toolchain. The message names the cause and the fix."""


def choices(wrong: str, right: Iterable[str], most: int = 12, *, guess: bool = True) -> str:
    """The tail of a message about a misspelt name: the nearest right one, and the others."""
    names = list(right)
    nearest = difflib.get_close_matches(wrong, names, n=1) if guess else []
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    listed = ", ".join(names[:most]) + (", ..." if len(names) > most else "")
    return f"{hint}Choose from: {listed}"


def require_known(name: str, known: Collection[str], refusal: str) -> None:
    """`refusal` starts the message, as in "the model has no input"."""
    if name not in known:
        raise NpufitError(f"{refusal} {name!r}. {choices(str(name), known)}")


def summary(error: BaseException, most: int = 400) -> str:
    """Another library's error as one line."""
    return " ".join(str(error).split())[:most] or type(error).__name__
