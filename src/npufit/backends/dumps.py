"""A folder of layer outputs, from npufit or from any vendor's tools."""

import re
from pathlib import Path

from npufit.errors import NpufitError
from npufit.files import is_visible
from npufit.runtime.plugins import vendors
from npufit.tensors.dump import INDEX, Dump, Recorded, read_array, read_index


def read_dump(folder: Path) -> Dump:
    if (folder / INDEX).is_file():
        names, precision = read_index(folder)
        return Dump([Recorded.named(name, read_array(f)) for f, name in names.items()], precision)
    laid_out = (vendor.read_dump_folder(folder) for vendor in vendors().values())
    if records := next(filter(None, laid_out), None) or read_files(folder):
        return Dump(records, "int8" if any(record.quantized for record in records) else None)
    sources = ["`npufit run --dump`", *filter(None, (v.dump_source for v in vendors().values()))]
    raise NpufitError(
        f"{folder} holds no .npy or .bin dump. Give a folder from {', or from '.join(sources)}."
    )


def read_files(folder: Path) -> list[Recorded]:
    """Each vendor knows its file names. Any other `.npy` is named by its tensor."""
    # A plug-in is asked first, as one of npufit's own vendors may take every file of a suffix.
    readers = [vendor.read_dump_file for vendor in reversed([*vendors().values()])]
    records = []
    for file in sorted(folder.rglob("*"), key=_numbers_by_value):
        if file.is_file() and is_visible(file.relative_to(folder)):
            record = next(filter(None, (read(file) for read in readers)), None)
            records += [record] if record else _plain(file)
    return records


def _plain(file: Path) -> list[Recorded]:
    if file.suffix != ".npy":
        return []
    names = (file.stem, re.sub(r"^\d+[_-]", "", file.stem))
    return [Recorded(file.name, read_array(file), names, names)]


def _numbers_by_value(file: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(file))
