"""The pieces of a terminal report. Users' names are never read as markup."""

from collections.abc import Sequence
from itertools import compress

from rich.cells import cell_len, set_cell_size
from rich.text import Text

MOST_NAMES = 4


def printable(text: str) -> str:
    """Control characters in a node's name must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def some_names(names: Sequence[str], most: int = MOST_NAMES) -> str:
    unique = list(dict.fromkeys(names))
    rest = len(unique) - most
    return printable(", ".join(unique[:most]) + (f" and {rest} more" if rest > 0 else ""))


def show_time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if 0 < seconds < 1e-6:
        return "under 0.001 ms"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def table(rows: list[list[str]]) -> list[Text]:
    rows = [list(map(printable, row)) for row in rows]
    filled = [any(column) for column in zip(*rows, strict=True)]
    rows = [list(compress(row, filled)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [Text("  ".join(map(set_cell_size, row, widths)).rstrip()) for row in rows]
