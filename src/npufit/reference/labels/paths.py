"""The files that hold labels, and the names by which they refer to samples."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from npufit.errors import NpufitError
from npufit.files import is_visible, read_text
from npufit.tensors.folders import ARRAYS, PICTURES

CLASS_LIST = "classes.txt"


def text_of(path: Path) -> str:
    try:
        return read_text(path)
    except UnicodeError as error:
        raise NpufitError(
            f'{path} is not UTF-8 text. Save it as UTF-8; Excel calls that "CSV UTF-8".'
        ) from error


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """At any depth, with 2 before 10."""
    found = (file for file in folder.rglob("*") if file.suffix.lower() in suffixes)
    kept = (file for file in found if is_visible(file.relative_to(folder)) and file.is_file())
    return sorted(kept, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file)))


def parts_of(name: str | Path) -> tuple[str, ...]:
    """A path as any system writes it, in a form that compares."""
    plain = unicodedata.normalize("NFC", str(name).strip()).casefold()
    return tuple(part for part in re.split(r"[\\/]", plain) if part not in ("", ".")) or ("",)


def has_suffix(name: str) -> bool:
    return name.strip().lower().endswith((*ARRAYS, *PICTURES, ".txt"))


def stem_of(name: str | Path) -> str:
    last = parts_of(name)[-1]
    return last.rpartition(".")[0] if has_suffix(last) else last
