"""For the report: a few samples with the original's and the build's results side by side."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from npufit.reference.reference import Reference
from npufit.report.marks import drawn
from npufit.runtime.decoder import Decoder
from npufit.runtime.predicting import prediction
from npufit.tensors.camera import Camera
from npufit.tensors.frames import Frame
from npufit.tensors.resizing import Resize
from npufit.tensors.spec import Array, Sample
from npufit.verdict.boxes import detection_losses

_MOST_PICTURES, _LONG_SIDE = 4, 400


@dataclass(frozen=True)
class SideBySide:
    # Its number among the compared samples, from 1.
    sample: int
    # As addresses that hold a JPEG.
    original: str
    built: str


def side_by_side(
    reference: Reference, camera: Camera | None, results: Sequence[Sample]
) -> list[SideBySide]:
    """The worst first. `results` are the build's outputs for the reference's samples."""
    decoder, wanted = reference.decoder, [answer.outputs for answer in reference.answers]
    if not (decoder and camera and decoder.tail.input_size) or reference.seeded:
        return []
    alike = [
        index
        for index, (ours, theirs) in enumerate(zip(wanted, results, strict=False))
        if all(ours[name].shape == theirs[name].shape for name in decoder.tail.inputs)
    ]
    alike.sort(key=lambda index: -_difference(decoder, wanted[index], results[index]))
    shown = []
    for index in alike[:_MOST_PICTURES]:
        pixels = np.clip(camera.pixels_of(reference.samples[index][camera.input])[0], 0, 255)
        both = (_address(decoder, pixels, own[index]) for own in (wanted, results))
        shown.append(SideBySide(index + 1, *both))
    return shown


def _difference(decoder: Decoder, wanted: Sample, got: Sample) -> float:
    """A picture in which neither finds anything comes last."""
    if reader := decoder.reader:
        lost = detection_losses(reader, [wanted], [got], "int8")
        return max((loss.share_of_limit for loss in lost), default=-1.0)
    ours, theirs = (next(iter(decoder.rows(outputs).values())) for outputs in (wanted, got))
    return float(np.nan_to_num(np.abs(ours - theirs), nan=1).mean())


def _address(decoder: Decoder, pixels: Array, outputs: Sample) -> str:
    size = pixels.shape[:2]
    shown = tuple(max(side * _LONG_SIDE // max(size), 1) for side in size)
    result = prediction(decoder, decoder.rows(outputs), Resize().placement(shown, size))
    picture = Frame(np.rint(pixels).astype(np.uint8)).resized(Resize(), shown, 3)
    drawn(picture, result).save(file := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
