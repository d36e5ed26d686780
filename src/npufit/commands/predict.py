"""`npufit predict`. A board runs it too."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npufit import progress
from npufit.backends.simulating import simulate
from npufit.errors import NpufitError
from npufit.files import StrPath, whole_file
from npufit.report.marks import drawn
from npufit.results import PredictResult
from npufit.runtime.loaded import LoadedModel, require_predictable
from npufit.runtime.manifest import read_manifest
from npufit.runtime.predicting import Prediction, frame_of, require_fractions
from npufit.tensors.archive import read_arrays
from npufit.tensors.camera import Camera
from npufit.tensors.dataset import is_dataset
from npufit.tensors.frames import Frame
from npufit.tensors.resizing import Resize
from npufit.tensors.samples import sample_files, sample_notices
from npufit.tensors.spec import Array

_KEPT_SUFFIXES = (".jpeg", ".jpg", ".png")


def predict(
    bundle: StrPath,
    inputs: StrPath | Sequence[StrPath],
    *,
    draw: StrPath | None = None,
    threshold: float | None = None,
    overlap: float | None = None,
    core_mask: str | None = None,
    threads: int | None = None,
) -> PredictResult:
    """The result for each picture. One that cannot be read has an `error`, and the others are done.

    `draw` is a folder for copies of the pictures with their results on them.
    """
    require_fractions(threshold, overlap)
    camera = require_predictable(read_manifest(Path(bundle)))
    missing = isinstance(inputs, (str, os.PathLike)) and not Path(inputs).exists()
    files = [] if missing else [file for file in sample_files(inputs) if not is_dataset(file)]
    if not files:
        raise NpufitError(f"there is no picture at {inputs}. Give a picture, or a folder of them.")
    copies = {} if draw is None else _copies(files, Path(draw), Path(bundle))
    results = []
    with LoadedModel(Path(bundle), simulate, core_mask, threads, refuses_nan=True) as model:
        for number, file in enumerate(files, 1):
            progress.step(f"picture {number} of {len(files)}")
            try:
                frame = _read(file, camera)
                result = model.predict(frame, threshold=threshold, overlap=overlap)
            except NpufitError as error:
                named = str(error) if str(file) in str(error) else f"{file}: {error}"
                results.append({"file": str(file), "error": named})
                continue
            if copies:
                with whole_file(copies[file]) as path:
                    pixels = frame.resized(Resize(), frame.size, 3)
                    drawn(pixels, result).save(path, quality=92)
            results.append({"file": str(file), **_for_json(result)})
    ok = not any("error" in result for result in results)
    notices = (*model.notices, *sample_notices(inputs, None))
    return PredictResult(ok, tuple(results), None if draw is None else Path(draw), notices)


def _read(file: Path, camera: Camera) -> Frame:
    """A .npy holds one frame."""
    return frame_of(read_arrays(file) if file.suffix.lower() == ".npy" else file, camera, None)


def _copies(files: Sequence[Path], folder: Path, bundle: Path) -> dict[Path, Path]:
    """Where each picture is drawn. Subfolders are kept, as names repeat in them."""
    whole = {file: Path(os.path.abspath(file)) for file in files}  # noqa: PTH100
    root, copies = os.path.commonpath([path.parent for path in whole.values()]), {}
    for file, path in whole.items():
        suffix = "" if path.suffix.lower() in _KEPT_SUFFIXES else ".png"
        copies[file] = folder / f"{path.relative_to(root)}{suffix}"
    if folder.is_file() or bundle.resolve() in (folder.resolve(), *folder.resolve().parents):
        raise NpufitError(f"{folder} is a file, or a part of the bundle. Choose another --draw.")
    if {file.resolve() for file in files} & {copy.resolve() for copy in copies.values()}:
        raise NpufitError(
            f"{folder} holds the pictures, and inputs are never changed. Choose another --draw."
        )
    return copies


def _for_json(result: Prediction) -> Prediction:
    if "mask" in result:
        return {**result, "mask": _runs(result["mask"])}
    if "detections" in result:
        return {**result, "detections": [*map(_for_json, result["detections"])]}
    return result


def _runs(mask: Array) -> Prediction:
    """Row by row: `np.repeat(values, lengths).reshape(height, width)` gives it back."""
    flat = mask.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return {
        "width": mask.shape[1],
        "height": mask.shape[0],
        "values": flat[starts].tolist(),
        "lengths": np.diff(starts, append=flat.size).tolist(),
    }
