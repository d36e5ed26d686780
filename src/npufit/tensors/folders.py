"""Which files of a folder are samples, and which are skipped."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from npufit.files import is_visible

ARRAYS = (".npy", ".npz")
PICTURES = (
    *(".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm"),
    *(".tif", ".tiff", ".webp"),
)
_MOST_NAMED = 3


@dataclass(frozen=True)
class Listing:
    folder: Path
    samples: Sequence[Path]
    skipped: Sequence[Path]

    @property
    def notice(self) -> str:
        kind = "picture" if self.samples and is_picture(self.samples[0]) else "array file"
        found = f"found {_count(self.samples, kind)} in {self.folder}"
        if not self.skipped:
            return found
        names = [str(path.relative_to(self.folder)) for path in self.skipped[:_MOST_NAMED]]
        names += ["..."] * (len(self.skipped) > _MOST_NAMED)
        return f"{found}, and skipped {_count(self.skipped, 'other file')}: {', '.join(names)}"


def is_picture(file: Path) -> bool:
    return file.suffix.lower() in PICTURES


def list_folder(folder: Path) -> Listing:
    """Its own files, or those of its subfolders if they are more, as with one folder a class."""
    files = _visible_files(folder)
    own = _of_one_kind([file for file in files if file.parent == folder])
    # Files that are named like the folder's own belong to those, as masks do.
    stems = {path.stem for path in own}
    inner = [file for file in files if file.parent != folder]
    others = _of_one_kind([path for path in inner if path.stem not in stems])
    samples = _of_one_kind(inner) if len(others) > len(own) else own
    return Listing(folder, samples, sorted({*files} - {*samples}))


def _visible_files(folder: Path) -> list[Path]:
    files, seen = [], {folder.resolve()}
    for parent, folders, names in os.walk(folder, followlinks=True):
        inner, folders[:] = sorted(filter(is_visible, folders)), []
        for name in inner:
            if (real := Path(parent, name).resolve()) not in seen:  # a link may lead back
                seen.add(real)
                folders.append(name)
        files += [Path(parent, name) for name in names if is_visible(name)]
    return sorted(files)


def _of_one_kind(files: Sequence[Path]) -> list[Path]:
    kinds = [
        [file for file in files if file.suffix.lower() in suffixes and file.is_file()]
        for suffixes in (ARRAYS, PICTURES)
    ]
    return max(kinds, key=len)


def _count(files: Sequence[Path], noun: str) -> str:
    return f"{len(files):,} {noun}{'s' * (len(files) != 1)}"
