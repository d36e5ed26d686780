"""Picture files as the pixels that a viewer shows, also those of more than 8 bits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from npufit.errors import NpufitError
from npufit.tensors.deep_pictures import is_deep, read_deep
from npufit.tensors.frames import Frame
from npufit.tensors.spec import Array

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

# What --mean and --std are for: pixels up to 1, up to 255, or the values that a file stores.
Scale = Literal["unit", "bytes", "stored"]
_WHITE = 255


def read_picture(path: Path, scale: Scale) -> Frame:
    """In its own size, upright and on a white ground."""
    with open_picture(path) as file:
        stored = _keeps_stored_values(file, scale)
        pixels, white = read_deep(file, path) if is_deep(file) else (_bytes_of(file), _WHITE)
        floats = file.mode == "F"
    if pixels.shape[2] in (2, 4):
        pixels = _on_white(pixels, white, path)
    if floats and scale == "unit":
        pixels = pixels * _WHITE
    elif not stored and white != _WHITE:
        pixels = np.minimum(pixels // np.float32((white + 1) / 256), _WHITE).astype(np.uint8)
    return Frame(pixels)


def upright(picture: ImageFile) -> Frame:
    """A picture that Pillow has opened."""
    pixels = _bytes_of(picture)
    return Frame(_on_white(pixels, _WHITE, "the picture") if pixels.shape[2] == 4 else pixels)


def picture_notices(path: Path, scale: Scale) -> Iterator[str]:
    with open_picture(path) as file:
        if file.has_transparency_data:
            yield "where a picture is transparent, it is read as white"
        if is_deep(file) and _keeps_stored_values(file, scale):
            yield (
                "pictures of more than 8 bits are read with their stored values, so give --mean "
                "and --std in that range"
            )
        elif is_deep(file):
            yield (
                "pictures of more than 8 bits are scaled down to the range of --mean and --std; "
                "with a --mean or --std over 256 they keep their stored values"
            )
        elif scale == "stored":
            yield "--mean or --std is over 256, and some pictures have pixels from 0 to 255 only"


@contextmanager
def open_picture(path: Path) -> Iterator[ImageFile]:
    from PIL import Image

    try:
        with Image.open(path) as file:
            yield file
    except (OSError, ValueError, RuntimeError, SyntaxError, Image.DecompressionBombError) as error:
        raise NpufitError(f"cannot read {path} ({error}). Remove or replace it.") from error


def _keeps_stored_values(file: ImageFile, scale: Scale) -> bool:
    """Floats, wide integers and a grey PGM hold measurements, such as a depth."""
    if file.format == "PPM" and file.mode == "I" and scale == "unit":
        return False
    return scale == "stored" or file.mode in ("F", "I")


def _bytes_of(file: ImageFile) -> Array:
    from PIL import ImageOps

    mode = "RGBA" if file.has_transparency_data else "RGB"
    return np.asarray(ImageOps.exif_transpose(file).convert(mode))


def _on_white(pixels: Array, white: int, path: Path | str) -> Array:
    """The last channel is the opacity."""
    opacity = pixels[..., -1:] / np.float32(white)
    shown: Array = np.rint(pixels[..., :-1] * opacity + white * (1 - opacity))
    if shown.min() == white and np.ptp(pixels, axis=(0, 1)).any():
        raise NpufitError(
            f"{path} is white or transparent all over, so on a white ground it shows nothing. "
            "Save it on the ground that the model expects, without transparency."
        )
    return shown.astype(pixels.dtype)
