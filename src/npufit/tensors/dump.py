"""Tensors that a run left behind, and npufit's own folder of them. docs/diff.md has the format."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from npufit.compat import is_within
from npufit.errors import NpufitError, summary
from npufit.tensors.archive import read_arrays
from npufit.tensors.spec import Array

INDEX, FORMAT_VERSION = "index.json", 1
_MOST_LETTERS = 80


@dataclass(frozen=True, eq=False)
class Recorded:
    """An array in any layout and type, and what its source says that it is."""

    label: str
    array: Array = field(repr=False)
    # The likeliest first. Vendors replace some characters, so these are compared by `loose`.
    tensors: tuple[str, ...] = ()
    # Where a vendor goes by nodes: their names, and which of the outputs it is.
    nodes: tuple[str, ...] = ()
    output: int = 0
    # Whether its name shows that it comes from an int8 run, though it holds floats.
    quantized: bool = False

    @classmethod
    def named(cls, name: str, array: Array) -> Recorded:
        return cls(name, array, (name,))


@dataclass(frozen=True)
class Dump:
    records: Sequence[Recorded]
    # None: the source does not say.
    precision: str | None = None


def loose(name: str) -> str:
    return re.sub(r"\W", "_", name)


def read_array(file: Path) -> Array:
    array = read_arrays(file)
    if isinstance(array, dict) or array.dtype.kind not in "biuf":
        raise NpufitError(f"{file} is not an array of numbers. Take it out of the dump.")
    return array


def write_dump(folder: Path, records: Iterable[Recorded], engine: str, precision: str) -> None:
    entries = []
    for number, record in enumerate(records):
        name = next(iter(record.tensors), record.label)
        file = f"{number:04}_{re.sub(r'[^A-Za-z0-9]', '_', name)[-_MOST_LETTERS:]}.npy"
        np.save(folder / file, record.array, allow_pickle=False)
        dtype, shape = record.array.dtype.name, record.array.shape
        entries.append({"name": name, "file": file, "dtype": dtype, "shape": shape})
    index = {"engine": engine, "precision": precision, "tensors": entries}
    text = json.dumps({"format_version": FORMAT_VERSION, **index}, indent=2)
    (folder / INDEX).write_text(text + "\n", encoding="utf-8")


def read_index(folder: Path) -> tuple[dict[Path, str], str]:
    """Each file's tensor, and the run's precision."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        if index["format_version"] > FORMAT_VERSION:
            raise NpufitError(f"{folder} has a newer dump format than this npufit. Upgrade npufit.")
        names = {folder / entry["file"]: str(entry["name"]) for entry in index["tensors"]}
        precision = str(index["precision"])
    except (ValueError, KeyError, TypeError) as error:
        raise NpufitError(
            f"{folder / INDEX} is damaged ({summary(error)}). Run `npufit run --dump` again."
        ) from error
    for file in names:
        if not is_within(file, folder):
            raise NpufitError(f"{folder / INDEX} names {file}, outside its folder. Dump it again.")
        if not file.is_file():
            raise NpufitError(f"{file} is missing. Copy the whole dump again.")
    return names, precision
