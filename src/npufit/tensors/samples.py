"""The samples that `--inputs` names, one at a time."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Mapping, Sequence, Union

import numpy as np
import numpy.typing as npt

from npufit.compat import zip
from npufit.errors import NpufitError
from npufit.files import StrPath
from npufit.tensors.archive import read_arrays
from npufit.tensors.camera import Camera, converted, with_frame
from npufit.tensors.dataset import is_dataset, read_dataset
from npufit.tensors.folders import is_picture, list_folder
from npufit.tensors.pictures import picture_notices
from npufit.tensors.spec import (
    Array,
    Arrays,
    OptionalSpec,
    Sample,
    TensorSpec,
    accept_sample,
    as_array,
    require_names,
)

Inputs = Union[StrPath, Arrays, Sequence[Union[StrPath, Arrays]]]
_MOST_LOOKED_AT = 64


def read_samples(
    source: Inputs,
    inputs: Sequence[TensorSpec],
    camera: Camera | None = None,
    *,
    calibrating: bool = False,
) -> Iterator[Sample]:
    """At least one sample, each in the types and shapes of `inputs`.

    Where the camera has a format, its input stays a frame if the user gave one.
    """
    empty = True
    for label, arrays in _labelled_arrays(source, inputs, camera):
        try:
            for sample in _split(arrays, inputs, camera):
                empty = False
                if calibrating and any(np.isnan(array).any() for array in sample.values()):
                    raise NpufitError(
                        "it holds NaN, so it cannot be used for calibration. Leave it out."
                    )
                yield sample
        except NpufitError as error:
            error.args = (f"{label}: {error}",)
            raise
    if empty:
        raise NpufitError(
            "--inputs holds no sample. Give at least one, as .npy, .npz or a picture."
        )


def sample_files(source: Inputs | None) -> list[Path]:
    if isinstance(source, (list, tuple)):
        return [file for item in source for file in sample_files(item)]
    if not isinstance(source, (str, os.PathLike)):
        return []
    path = Path(source)
    if not path.exists():
        raise NpufitError(f"{path} does not exist. Give a .npz, a .npy or a folder.")
    if is_dataset(path):
        return [path, *(file for row in read_dataset(path) for file in row)]
    return [*list_folder(path).samples] if path.is_dir() else [path]


def has_pictures(source: Inputs) -> bool:
    return any(map(is_picture, sample_files(source)))


def sample_notices(source: Inputs | None, camera: Camera | None) -> list[str]:
    """What was found and skipped in folders, and how unusual pictures are read."""
    paths = source if isinstance(source, (list, tuple)) else [source]
    folders = [Path(p) for p in paths if isinstance(p, (str, os.PathLike)) and Path(p).is_dir()]
    notices = [list_folder(folder).notice for folder in folders]
    if camera:
        pictures = [*filter(is_picture, sample_files(source))][:_MOST_LOOKED_AT]
        notices += [said for file in pictures for said in picture_notices(file, camera.scale)]
    return [*dict.fromkeys(notices)]


def _read_file(file: Path, camera: Camera | None) -> Arrays | Array:
    if not is_picture(file):
        return read_arrays(file)
    if camera is None:
        raise NpufitError(
            f"{file} is a picture, and nothing says how the model takes pixels. Give "
            "--mean and --std; for values from 0 to 1, that is --std 255."
        )
    return {camera.input: camera.read(file)}


def _read_row(
    files: Sequence[Path], inputs: Sequence[TensorSpec], camera: Camera | None
) -> Arrays | Array:
    if len(files) == 1:
        return _read_file(files[0], camera)
    inputs = inputs if len(files) == len(inputs) else _held(inputs, ())
    if len(files) != len(inputs):
        names = ", ".join(spec.name for spec in inputs)
        raise NpufitError(
            f"the line of {files[0]} lists {len(files)} files. Give one for each of: {names}"
        )
    arrays: dict[str, npt.ArrayLike] = {}
    for spec, file in zip(inputs, files, strict=True):
        content = _read_file(file, camera)
        arrays.update(content if isinstance(content, Mapping) else {spec.name: content})
    return arrays


def _labelled_arrays(
    source: Inputs, inputs: Sequence[TensorSpec], camera: Camera | None
) -> Iterator[tuple[str, Arrays | Array]]:
    if isinstance(source, (Mapping, np.ndarray)):
        yield "inputs", source
    elif isinstance(source, (str, os.PathLike)) and is_dataset(Path(source)):
        yield from (
            (str(row[0]), _read_row(row, inputs, camera)) for row in read_dataset(Path(source))
        )
    elif isinstance(source, (str, os.PathLike)):
        files = sample_files(source)
        stems = {file.stem for file in files}
        if len(stems) > 1 and stems == {spec.name for spec in _held(inputs, stems)}:
            yield str(source), {file.stem: np.asarray(read_arrays(file)) for file in files}
        else:
            yield from ((str(file), _read_file(file, camera)) for file in files)
    elif isinstance(source, Sequence):
        for item in source:
            yield from _labelled_arrays(item, inputs, camera)
    else:
        raise NpufitError(f"inputs holds {source!r}. Give a path, or arrays by input name.")


def _split(
    arrays: Arrays | Array, inputs: Sequence[TensorSpec], camera: Camera | None
) -> Iterator[Sample]:
    if isinstance(arrays, Mapping) and list(arrays) == ["arr_0"]:  # numpy.savez(path, array)
        arrays = np.asarray(arrays["arr_0"])
    inputs = _held(inputs, arrays if isinstance(arrays, Mapping) else ())
    if not isinstance(arrays, Mapping):
        if len(inputs) != 1:
            names = ", ".join(spec.name for spec in inputs)
            raise NpufitError(f"one unnamed array cannot feed {names}. Save a .npz by input name.")
        arrays = {inputs[0].name: arrays}
    require_names(arrays, inputs)
    inputs = with_frame(inputs, arrays, camera)
    stacks = {spec.name: _stack(as_array(arrays[spec.name]), spec) for spec in inputs}
    optional = {spec.name for spec in inputs if isinstance(spec, OptionalSpec)}
    counts = {len(s) for name, s in stacks.items() if len(s) != 1 or name not in optional}
    if len(counts) > 1:
        held = ", ".join(f"{name}: {len(stack)}" for name, stack in stacks.items())
        raise NpufitError(
            f"the inputs hold different numbers of samples ({held}). Give each input the same "
            "number."
        )
    for index in range(max(counts, default=1)):
        sample = {name: stack[index % len(stack)] for name, stack in stacks.items()}
        yield converted(accept_sample(sample, inputs), camera)


def _held(inputs: Sequence[TensorSpec], names: Collection[str]) -> list[TensorSpec]:
    return [spec for spec in inputs if spec.name in names or not isinstance(spec, OptionalSpec)]


def _stack(array: Array, spec: TensorSpec) -> Array:
    """`array` with a first axis that counts samples."""
    if spec.takes(array.shape):
        return array[None]
    if spec.takes((1, *array.shape)):  # no batch axis
        return array[None, None]
    if array.ndim and spec.takes(array.shape[1:]):  # stacked samples
        return array
    if array.ndim and spec.takes((1, *array.shape[1:])):  # a batch, for a model that takes one
        return array[:, None]
    return array[None]
