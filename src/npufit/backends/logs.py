"""Making a toolchain's log and its errors readable."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MOST_LETTERS = 500


def without_colours(log: str) -> str:
    return _COLOUR.sub("", log)


def one_line(words: str) -> str:
    """For a finding to quote."""
    return " ".join(words.split())[:_MOST_LETTERS].rstrip(" .")
