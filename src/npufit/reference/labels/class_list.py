"""`classes.txt`: the model's classes, one a line, with or without their numbers."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from npufit.reference.labels.paths import text_of

_TITLE = re.compile(
    r"((id|index|number|class|classes|labels?|names?|category|categories)[\W_]*)+|.*:", re.I
)
_NUMBERED = (
    re.compile(r"(?P<number>\d{1,9})(\s*[.:,;)=-]\s*|\s+)(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)(\s*[:,;=]\s*|\s+)(?P<number>\d{1,9})"),
)


def read_class_list(path: Path, used: Collection[str]) -> list[str]:
    """The names, in the model's order. A line that is one of the `used` names is a class."""
    lines = [line.strip() for line in text_of(path).splitlines()]
    lines = [line for line in lines if line in used or (line and not line.startswith("#"))]
    if lines and lines[0] not in used and _TITLE.fullmatch(lines[0]):
        del lines[0]
    if {*used} <= {*lines}:
        return lines
    return [_bare(name, used) for name in _by_number(lines) or lines]


def _by_number(lines: Sequence[str]) -> list[str] | None:
    """Where the lines' numbers count from 0 or from 1, in any order."""
    for pattern in _NUMBERED:
        found = filter(None, map(pattern.fullmatch, lines))
        names = {int(line["number"]): line["name"] for line in found}
        if any(names.keys() == {*range(first, first + len(lines))} for first in (0, 1)):
            return [names[number] for number in sorted(names)]
    return None


def _bare(name: str, used: Collection[str]) -> str:
    """Without the quotes and the delimiters that a spreadsheet or a program leaves."""
    return name if name in used else name.rstrip(",;").strip("\"'")
