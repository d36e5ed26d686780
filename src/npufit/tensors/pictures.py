"""Picture files as pixels, also those of more than 8 bits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from npufit.errors import NpufitError
from npufit.tensors.spec import Array

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_LARGEST_IN_16_BITS = 65535


def read_picture(path: Path, size: tuple[int, int], channels: int, *, in_bytes: bool) -> Array:
    """[height, width, channels]. With `in_bytes`, a 16-bit PNG or TIFF gives its upper 8 bits."""
    from PIL import Image, ImageOps

    with _opened(path) as file:
        gain, stored = _largest_value(file) / _LARGEST_IN_16_BITS, _is_stored(file, in_bytes)
        picture = ImageOps.exif_transpose(file)
        if stored:
            values = np.asarray(picture, np.float32)
            picture = Image.fromarray(values if gain == 1 else np.rint(values * np.float32(gain)))
        else:
            if picture.mode.startswith("I;16"):  # `convert` would clip it at 255
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            picture = picture.convert("RGB" if channels > 1 else "L")
    resized = np.atleast_3d(np.asarray(picture.resize(size[::-1], Image.Resampling.BILINEAR)))
    return np.broadcast_to(resized, (*size, channels))


def depth_notice(path: Path, *, in_bytes: bool) -> str | None:
    with _opened(path) as file:
        if _is_stored(file, in_bytes):
            return (
                "pictures of more than 8 bits are read with their stored values, so give --mean "
                "and --std in that range"
            )
        if file.mode.startswith("I;16"):
            return (
                "16-bit pictures are scaled down to 0-255, as --mean and --std are in that range; "
                "with a --mean or --std over 256 they keep their stored values"
            )
    return None


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile]:
    from PIL import Image

    try:
        with Image.open(path) as file:
            yield file
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise NpufitError(f"cannot read {path} ({error}). Remove or replace it.") from error


def _is_stored(file: ImageFile, in_bytes: bool) -> bool:
    return file.mode in ("F", "I") or (file.mode.startswith("I;16") and not in_bytes)


def _largest_value(file: ImageFile) -> int:
    """Pillow stretches a PGM from the largest value that its header allows to 16 bits."""
    for decoder, _, _, arguments in file.tile[:1]:
        if decoder in ("ppm", "ppm_plain") and isinstance(arguments, tuple):
            return int(arguments[-1])
    return _LARGEST_IN_16_BITS
