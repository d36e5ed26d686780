"""`.npz` and `.npy` files. Nothing is unpickled."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from npufit.errors import NpufitError
from npufit.tensors.spec import Array, Sample


def read_arrays(path: Path) -> Sample | Array:
    with path.open("rb") as file:
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            return {name: np.asarray(loaded[name]) for name in loaded.files}
        except MemoryError:
            raise
        except Exception as error:  # what NumPy and zipfile raise shares no base class
            raise NpufitError(
                f"{path} is not a whole .npy or .npz file of plain arrays. "
                "Save it with numpy.save(path, array) or numpy.savez(path, NAME=array)."
            ) from error


def read_npz(path: Path) -> Sample:
    arrays = read_arrays(path)
    if not isinstance(arrays, dict):
        raise NpufitError(f"{path} holds one unnamed array. Save it with numpy.savez.")
    return arrays


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    # numpy.savez takes names as keywords, so it cannot store a tensor named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
