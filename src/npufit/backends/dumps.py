"""A folder of layer outputs, from npufit or from any vendor's tools."""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from npufit.backends.rknn.dumps import read_snapshot
from npufit.errors import NpufitError
from npufit.tensors.dump import INDEX, Dump, Recorded, read_array, read_index


def read_dump(folder: Path) -> Dump:
    if (folder / INDEX).is_file():
        names, precision = read_index(folder)
        return Dump([Recorded.named(name, read_array(f)) for f, name in names.items()], precision)
    if records := read_snapshot(folder) or read_files(folder):
        return Dump(records, "int8" if any(each.quantized for each in records) else None)
    raise NpufitError(
        f"{folder} holds no .npy or .bin dump. Give the folder from `npufit run --dump`, from "
        "RKNN_DUMP_DIR, accuracy_analysis or `hb_mapper infer`; for Ascend, convert the device's "
        "files to .npy with msaccucmp.py first."
    )


def read_files(folder: Path) -> list[Recorded]:
    """Each vendor's `dumps.py` knows its file names. Any other `.npy` is named by its tensor."""
    vendors = sorted(path.parent.name for path in Path(__file__).parent.glob("*/dumps.py"))
    readers: list[Callable[[Path], Recorded | None]] = [
        import_module(f"{__package__}.{name}.dumps").read_file for name in reversed(vendors)
    ]
    records = []
    for file in sorted(folder.rglob("*"), key=_numbers_by_value):
        hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
        if file.is_file() and not hidden:
            records += [*filter(None, (read(file) for read in readers))][:1] or _plain(file)
    return records


def _plain(file: Path) -> list[Recorded]:
    if file.suffix != ".npy":
        return []
    names = (file.stem, re.sub(r"^\d+[_-]", "", file.stem))
    return [Recorded(file.name, read_array(file), names, names)]


def _numbers_by_value(file: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(file))
