"""The values of pictures with more than 8 bits a channel. Pillow cuts those in colour to 8."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from npufit.errors import NpufitError
from npufit.tensors.spec import Array

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_WHITE = 65535
# TIFF's tags, and the values of theirs that matter here.
_BITS, _PHOTOMETRIC, _ORIENTATION, _PLANAR, _EXTRA_SAMPLES = 258, 262, 274, 284, 338
_WHITE_IS_ZERO, _SEPARATE_PLANES, _PREMULTIPLIED = 0, 2, (1,)


def is_deep(file: ImageFile) -> bool:
    """Ask before the pixels are loaded."""
    return file.mode in ("F", "I") or _white(file) > 255


def read_deep(file: ImageFile, path: Path) -> tuple[Array, int]:
    """Floats [height, width, channels], with the opacity last if there is one; and white."""
    from PIL import Image, ImageOps

    white = _white(file)
    if file.format == "TIFF" and len(file.getbands()) == 1:
        pixels = np.atleast_3d(np.asarray(ImageOps.exif_transpose(file), np.float32))
        inverted = file.mode != "F" and file.getexif().get(_PHOTOMETRIC) == _WHITE_IS_ZERO
        return (white - pixels if inverted else pixels), white
    pixels = _netpbm(file, path) if file.format == "PPM" else _decoded(file, path)
    planes = [
        Image.fromarray(plane.astype(np.float32))
        for plane in np.moveaxis(np.atleast_3d(pixels), 2, 0)
    ]
    for plane in planes:
        plane.getexif()[_ORIENTATION] = file.getexif().get(_ORIENTATION, 1)
    return np.dstack([np.asarray(ImageOps.exif_transpose(plane)) for plane in planes]), white


def _white(file: ImageFile) -> int:
    """The largest value that the file's header allows."""
    if file.format == "TIFF":
        return int(2 ** int(np.max(file.getexif().get(_BITS, 1))) - 1)
    arguments = file.tile[0][3] if file.tile else None
    if file.format == "PPM" and isinstance(arguments, tuple) and file.mode != "F":
        return int(arguments[-1])
    return _WHITE if file.format in ("PNG", "PPM") and ";16B" in str(arguments) else 255


def _netpbm(file: ImageFile, path: Path) -> Array:
    if file.mode == "F":
        return np.asarray(file)
    decoder, _, start, _ = file.tile[0]
    data, shape = path.read_bytes()[start:], (file.height, file.width, len(file.getbands()))
    count = int(np.prod(shape))
    if decoder == "ppm_plain":
        words = [word for line in data.splitlines() for word in line.partition(b"#")[0].split()]
        return np.array(words[:count]).astype(np.float32).reshape(shape)
    return np.frombuffer(data, ">u2", count).reshape(shape)


def _decoded(file: ImageFile, path: Path) -> Array:
    try:
        import imagecodecs
    except ImportError as error:  # on a board
        raise NpufitError(f"{path} has 16 bits. To read it, pip install imagecodecs") from error

    if file.format == "PNG":
        return np.asarray(imagecodecs.png_decode(path.read_bytes()))
    if file.mode not in ("RGB", "RGBA"):
        raise NpufitError(f"{path} is {file.mode} of 16 bits. Save it as RGB.")
    tags, stored = file.getexif(), np.asarray(imagecodecs.tiff_decode(path.read_bytes()))
    stored = np.moveaxis(stored, 0, 2) if tags.get(_PLANAR) == _SEPARATE_PLANES else stored
    pixels = stored[..., : len(file.getbands())].astype(np.float32)
    if tuple(np.ravel(tags.get(_EXTRA_SAMPLES, ()))) == _PREMULTIPLIED:
        pixels[..., :3] *= _WHITE / np.maximum(pixels[..., 3:], 1)
    return pixels
