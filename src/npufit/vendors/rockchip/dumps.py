"""What a Rockchip board dumps (documented), and what `accuracy_analysis` writes (measured)."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path

from npufit.tensors.dump import Recorded, read_array

_BOARD = re.compile(r"\d+_[A-Za-z0-9]+_(?P<tensor>.+)_shape(?P<shape>(?:_\d+)*)_[A-Za-z]\w*\.npy")
_NAMES = "map_name_to_file.txt"
# The third, `golden`, is the already fused graph, which hides a miscompile.
_RUNS = ("runtime", "simulator")


def read_file(file: Path) -> Recorded | None:
    if not (found := _BOARD.fullmatch(file.name)):
        return None
    array, shape = read_array(file), [int(size) for size in found["shape"].split("_")[1:]]
    if array.ndim == 1 and len(shape) == 5 and array.size == math.prod(shape):
        array = array.reshape(shape)
    return Recorded(file.name, array, (found["tensor"],), (found["tensor"],))


def read_snapshot(folder: Path) -> list[Recorded] | None:
    """None: the folder is not one of `accuracy_analysis`."""
    runs = [folder / run / "npy" for run in _RUNS if (folder / run / "npy").is_dir()]
    if not runs:
        return None
    files = {file.stem: file for file in sorted(runs[0].glob("*.npy"))}
    listed = [(name, files.pop(stem)) for name, stem in _listed(folder) if stem in files]
    return [Recorded.named(name, read_array(file)) for name, file in [*listed, *files.items()]]


def _listed(folder: Path) -> Iterator[tuple[str, str]]:
    if (folder / _NAMES).is_file():
        for line in (folder / _NAMES).read_text("utf-8", "replace").splitlines()[2:]:
            name, _, file = line.strip().rpartition(" ")
            yield name.strip(), file.rpartition(".")[0]
