"""Outputs that appear whole or not at all, and never in an input's place."""

from __future__ import annotations

import ctypes
import fnmatch
import hashlib
import io
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Union

from npufit.errors import NpufitError

if TYPE_CHECKING:
    StrPath = Union[str, os.PathLike[str]]
else:  # Python 3.8 cannot subscript it
    StrPath = Union[str, os.PathLike]
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, with or without a byte order mark."""
    content = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()


def files_among(values: Iterable[object]) -> list[Path]:
    """Of options that take a file or something else. Such a text may be too long for a path."""
    paths = (value for value in values if isinstance(value, (str, os.PathLike)))
    return [Path(path) for path in paths if os.path.isfile(path)]  # noqa: PTH113


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """An empty folder beside `output`, so that a rename can publish what is made in it."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=".npufit-", dir=output.parent)
    except OSError as error:
        files = (f"{p} is a file" for p in output.parents if os.path.isfile(p))  # noqa: PTH113
        raise NpufitError(
            f"cannot write {output}: {next(files, error.strerror)}. Choose a place that you can "
            "write to."
        ) from error
    with folder:
        yield Path(folder.name)


@contextmanager
def whole_file(output: Path) -> Iterator[Path]:
    """A path to write to, which becomes `output` if the block ends well."""
    with staging(output) as folder:
        yield folder / output.name
        (folder / output.name).replace(output)


def publish_files(made: Iterable[Path], output: Path, inputs: Iterable[Path]) -> None:
    """Moves files from a staging area to their places beside `output`, in order."""
    places, inputs = {file: output.with_name(file.name) for file in made}, list(inputs)
    for place in places.values():
        require_file_output(place, inputs)
    for file, place in places.items():
        file.replace(place)


def replace_folder(made: Path, output: Path) -> None:
    """`made` lies in a staging area. An earlier output moves there, and is deleted with it."""
    if _exchange(made, output):
        return
    earlier = made.with_name("earlier")
    if output.exists():
        output.rename(earlier)
    try:
        made.rename(output)
    except BaseException:
        if earlier.exists() and not output.exists():
            earlier.rename(output)
        raise


def _exchange(one: Path, other: Path) -> bool:
    """In one step, so that no kill finds `other` absent. Not every file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = _AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0


def require_file_output(output: Path, inputs: Iterable[Path], option: str = "-o") -> None:
    if output.is_dir():
        raise NpufitError(f"{output} is a folder. Give {option} a file name.")
    if output.exists() and not output.is_file():
        raise NpufitError(f"{output} is not a regular file. Give {option} another name.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise NpufitError(
            f"{output} is an input, and inputs are never changed. Choose another {option}."
        )


def is_visible(path: StrPath) -> bool:
    """Whether no part of this relative path is hidden, or was added by macOS to a zip file."""
    return not any(part.startswith((".", "__MACOSX")) for part in Path(path).parts)


def sha256(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def files_under(path: Path) -> list[Path]:
    """At any depth, in order. A file stands for itself."""
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def files_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in files)


def file_hashes(folder: Path, pattern: str = "*") -> dict[str, str]:
    return {name: sha256(folder / name) for name in fnmatch.filter(files_in(folder), pattern)}
