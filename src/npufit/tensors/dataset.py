"""A `dataset.txt`, as vendors' tools take it: a sample a line, and on it a file for each input."""

from __future__ import annotations

import os
from collections.abc import Iterator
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
        # Spaces part the files of several inputs, unless the whole line names one.
        names = [line] if os.path.isfile(path.parent / line) else line.split()  # noqa: PTH113
        files = [path.parent / name for name in names]
        if not all(map(os.path.isfile, files)):
            encoding = "" if line.isascii() else ", and save the list as UTF-8"
            raise NpufitError(
                f"line {number} of {path} names {line!r}, which is not there. Give each path from "
                f"the folder of {path.name}{encoding}."
            )
        if files:
            yield files
