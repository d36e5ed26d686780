"""A `dataset.txt`, as vendors' tools take it: a sample a line, and on it a file for each input."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from npufit.errors import NpufitError
from npufit.files import read_text


def is_dataset(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and path.is_file()


def read_dataset(path: Path) -> Iterator[list[Path]]:
    try:
        lines = read_text(path).replace("\\", "/").splitlines()
    except UnicodeError as error:
        raise NpufitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    for number, line in enumerate(map(str.strip, lines), start=1):
        readings = ([path.parent / name for name in row] for row in _readings(line))
        files = next((reading for reading in readings if all(map(os.path.isfile, reading))), None)
        if files is None:
            encoding = "" if line.isascii() else ", and save the list as UTF-8"
            raise NpufitError(
                f"line {number} of {path} names {line!r}, which is not there. Write only paths, "
                f"each from the folder of {path.name}{encoding}."
            )
        if files:
            yield files


def _readings(line: str) -> list[list[str]]:
    """A file's name may hold a #, so the whole line comes first."""
    return [*_as_names(line), *_as_names(re.sub(r"(^|\s+)#.*", "", line))]


def _as_names(line: str) -> list[list[str]]:
    """One file; files between spaces, as vendors' tools take them; the cells of a spreadsheet."""
    readings = [[line], line.split()]
    for delimiter in "\t,; ":
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=delimiter), [])
            readings.append([*filter(None, map(str.strip, cells))])
    return readings
