"""From a tail's rows to the result for one picture, in that picture's own pixels."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Dict

import numpy as np

from npufit.errors import NpufitError
from npufit.runtime.decoder import Decoder
from npufit.tensors.camera import Camera
from npufit.tensors.frames import Frame, format_named
from npufit.tensors.pictures import read_picture, upright
from npufit.tensors.resizing import Placement, Rectangle
from npufit.tensors.spec import Array, Sample
from npufit.verdict.reading import Detections, suppressed

# With the keys of `predict --json`. A mask is an array here.
Prediction = Dict[str, Any]
_TOP_CLASSES = 5


def frame_of(
    picture: Any, camera: Camera, format_: str | None, sizes: Sequence[int | None] = ()
) -> Frame:
    """`sizes` are a width, a height and a stride."""
    if isinstance(picture, Frame):
        return picture
    if isinstance(picture, (str, os.PathLike)):
        return read_picture(Path(picture), camera.scale)
    if hasattr(picture, "getexif"):  # one of Pillow's
        return upright(picture)
    if format_ is not None:
        return Frame.of(picture, format_named(format_), *sizes)
    own, shape = camera.frames or camera.format or "", [*getattr(picture, "shape", ())]
    if len(shape) > 2 and shape[-1] == 3:
        own = own if own == "bgr8" else "rgb8"
    elif len(shape) > 1 and not own.startswith("nv12"):
        own = "gray8"
    return Frame.of(picture, own or "rgb8", *sizes)


def require_fractions(threshold: float | None, overlap: float | None) -> None:
    for option, number in (("--threshold", threshold), ("--overlap", overlap)):
        if number is not None and not (isinstance(number, (int, float)) and 0 <= number <= 1):
            raise NpufitError(f"{option} is {number}. Give a number from 0 to 1.")


def prediction(decoder: Decoder, rows: Sample, place: Placement) -> Prediction:
    task, scores = decoder.decoding.task, rows.get("scores")
    names, size = decoder.tail.names, decoder.tail.input_size
    if task == "detections":
        found = decoder.detections(rows, decoder.threshold)
        found = suppressed(found, decoder.threshold, decoder.overlap)
        return {"detections": _detections(found, names, place, size)}
    if task == "text":
        return _text(rows, names)
    if scores is None:  # the model has chosen each pixel's class
        return {"mask": _nearest(rows["classes"].reshape(decoder.tail.map_size), place, size)}
    if task == "mask":
        maps = scores.reshape(*decoder.tail.map_size, -1)
        return {"mask": _mask(maps, decoder.threshold, place, size)}
    order = np.argsort(-scores[0], kind="stable")[:_TOP_CLASSES]
    top = [_scored(n, scores[0, n], names) for n in order if scores[0, n] >= decoder.threshold]
    return {
        "classes": top,
        **({"probability": float(scores[0, 0])} if task == "probability" else {}),
    }


def _scored(number: int, score: float, names: Sequence[str]) -> Prediction:
    name = names[number] if 0 <= number < len(names) else None
    return {"score": float(score), "class": int(number), "name": name}


def _detections(
    found: Detections, names: Sequence[str], place: Placement, size: Sequence[int]
) -> list[Prediction]:
    height, width = place.size
    boxes = np.clip(place.to_picture(found.boxes), 0, [width, height] * 2)
    results = []
    # A box that lies wholly in the letterbox's border is not in the picture.
    for row in np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(-1)):
        own = {"box": boxes[row].tolist(), **_scored(found.classes[row], found.scores[row], names)}
        if found.keypoints is not None:
            points = found.keypoints[row]
            own["keypoints"] = np.hstack([place.to_picture(points[:, :2]), points[:, 2:]]).tolist()
        if found.coefficients is not None and found.prototypes is not None:
            # The pixels whose centres are in the box.
            left, top, right, bottom = np.floor(boxes[row] + 0.5).astype(int).tolist()
            inside = Rectangle(left, top, right - left, bottom - top)
            own["mask"] = np.zeros(place.size, np.uint8)
            logits = found.prototypes @ found.coefficients[row]
            inside.of(own["mask"])[...] = _spread(logits, inside, place, size) > 0
        results.append(own)
    return results


def _text(rows: Sample, names: Sequence[str]) -> Prediction:
    """CTC: repeats merge, and token 0 is the blank."""
    scores = rows.get("scores")
    best = np.rint(rows["classes"][:, 0]).astype(int) if scores is None else scores.argmax(-1)
    firsts = [next(run) for token, run in groupby(range(len(best)), best.__getitem__) if token]
    tokens = best[firsts].tolist()
    known = (names[token] for token in tokens if 0 <= token < len(names))
    text = "".join(known) if names else " ".join(map(str, tokens))
    sure = 1.0 if scores is None else float(scores[firsts, tokens].mean()) if tokens else 0.0
    return {"text": text, "score": sure}


def _nearest(classes: Array, place: Placement, size: Sequence[int]) -> Array:
    mask = np.zeros(place.size, np.uint16)
    rows, columns = (_cells(classes, axis, place.source, place, size) for axis in (0, 1))
    place.source.of(mask)[...] = np.rint(
        classes[np.ix_(*((at + 0.5).astype(int) for at in (rows, columns)))]
    )
    return mask


def _mask(maps: Array, threshold: float, place: Placement, size: Sequence[int]) -> Array:
    """What a crop leaves out is class 0."""
    mask = np.zeros(place.size, np.uint8 if maps.shape[2] <= 256 else np.uint16)
    seen = place.source.of(mask)
    if maps.shape[2] == 1:
        seen[...] = _spread(maps[..., 0], place.source, place, size) >= threshold
        return mask
    best = np.full(seen.shape, -np.inf, np.float32)
    for number in np.unique(maps.argmax(-1)):
        scores = _spread(maps[..., number], place.source, place, size)
        seen[scores > best] = number
        best = np.maximum(best, scores)
    return mask


def _spread(values: Array, part: Rectangle, place: Placement, size: Sequence[int]) -> Array:
    """A map over the model's input, interpolated at each pixel of a part of the picture."""
    for axis in (0, 1):
        at, cells = _cells(values, axis, part, place, size), values.shape[axis]
        first = at.astype(np.intp)
        weight = (at - first).astype(np.float32).reshape(-1, *[1] * (1 - axis))
        second = values.take(np.minimum(first + 1, cells - 1), axis)
        values = values.take(first, axis) * (1 - weight) + second * weight
    return values


def _cells(
    values: Array, axis: int, part: Rectangle, place: Placement, size: Sequence[int]
) -> Array:
    """Where each of the part's rows, or columns, lies among those of the map."""
    start, count = (part.left, part.width) if axis else (part.top, part.height)
    centres = np.arange(start, start + count) + 0.5
    moved = place.to_input(np.stack([centres, centres], -1))[:, 1 - axis]
    return np.asarray(
        np.clip(moved * values.shape[axis] / size[axis] - 0.5, 0, values.shape[axis] - 1)
    )
