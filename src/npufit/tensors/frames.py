"""A picture of any size in memory: RGB, BGR, grey or NV12, with or without padded rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from npufit.errors import NpufitError, choices
from npufit.tensors.resizing import Placement, Resize
from npufit.tensors.spec import Array, as_array, show_shape

FORMATS = ("rgb8", "bgr8", "gray8", "nv12", "nv12-video")
_OTHER_NAMES = {"rgb": "rgb8", "bgr": "bgr8", "gray": "gray8", "grey": "gray8", "grey8": "gray8"}
# BT.601 in 16 binary places: R, G and B to grey, as Pillow has it; and to R, G and B from
# Y less its black, and U and V less 128.
_TO_GREY = np.array([19595, 38470, 7471], np.int32)
_FROM_FULL = np.array([[65536, 0, 91881], [65536, -22553, -46802], [65536, 116130, 0]], np.int32)
_FROM_VIDEO = np.array([[76309, 0, 104597], [76309, -25675, -53279], [76309, 132201, 0]], np.int32)
_VIDEO_BLACK, _NO_COLOUR = 16, 128


def format_named(name: str) -> str:
    own = str(name).lower().replace("_", "-")
    if (own := _OTHER_NAMES.get(own, own)) not in FORMATS:
        raise NpufitError(f"there is no input format {name!r}. {choices(own, FORMATS)}")
    return own


@dataclass(frozen=True)
class Frame:
    # [height, width, 3] in RGB, or [height, width, 1] of grey or of Y.
    pixels: Array
    # Of NV12: U and V, at half the height and the width.
    chroma: Array | None = None
    video_range: bool = False

    @classmethod
    def of(
        cls,
        data: Any,
        format: str,
        width: int | None = None,
        height: int | None = None,
        stride: int | None = None,
    ) -> Frame:
        """`data` is an array of rows, or with `width` and `height` any buffer."""
        nv12, depth = format.startswith("nv12"), 3 if format in ("rgb8", "bgr8") else 1
        rows = _rows(data, depth, nv12, width, height, stride)
        # A decoder may pad the plane of Y with rows, and U and V then start after those.
        own_height = len(rows) * 2 // 3 if nv12 else len(rows)
        height = own_height if height is None else height
        width = rows.shape[1] // depth if width is None else width
        if not (0 < height <= own_height and 0 < width * depth <= rows.shape[1]):
            raise NpufitError(
                f"the frame has {len(rows)} rows of {rows.shape[1]} bytes, which hold no {format} "
                f"picture of {width} x {height}. Check its format, width, height and stride."
            )
        if nv12 and (len(rows) % 3 or height % 2 or width % 2):
            raise NpufitError(
                f"the frame has {len(rows)} rows and a width of {width}. NV12 has an even height "
                "and width, and half as many rows of U and V as of Y."
            )
        pixels = rows[:height, : width * depth].reshape(height, width, depth)
        if not nv12:
            return cls(pixels[..., ::-1] if format == "bgr8" else pixels)
        chroma = rows[own_height:][: height // 2, :width].reshape(height // 2, width // 2, 2)
        return cls(pixels, chroma, video_range=format == "nv12-video")

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    def resized(self, resize: Resize, size: tuple[int, ...], channels: int) -> Array:
        """[height, width, channels] in RGB or grey. NV12 is converted at the smaller size."""
        place = resize.placement(self.size, size)
        pixels, inner = place.source.of(self.pixels), (place.target.height, place.target.width)
        pixels = resize.resampled(_grey(pixels) if pixels.shape[2] > channels else pixels, *inner)
        if self.chroma is not None:
            chroma = np.full((*inner, 2), _NO_COLOUR, np.uint8)
            if channels > 1 and inner == (place.source.height, place.source.width):
                chroma = place.source.of(self.chroma.repeat(2, 0).repeat(2, 1))
            elif channels > 1:
                chroma = resize.resampled(place.source.halved().of(self.chroma), *inner)
            pixels = _rgb(np.dstack([pixels, chroma]), self.video_range)[..., :channels]
        whole = np.full((*size, channels), resize.fill, pixels.dtype)
        place.target.of(whole)[...] = pixels
        return whole

    def resized_nv12(self, resize: Resize, size: tuple[int, ...]) -> Array:
        """For a chip that converts NV12 of this range itself."""
        assert self.chroma is not None
        place, (height, width) = resize.placement(self.size, size), size
        half = Placement(place.size, place.source.halved(), place.target.halved())
        fill = _VIDEO_BLACK + (resize.fill * 219 + 127) // 255 if self.video_range else resize.fill
        luma = np.full((height, width, 1), fill, np.uint8)
        chroma = np.full((height // 2, width // 2, 2), _NO_COLOUR, np.uint8)
        for own, plane, whole in ((place, self.pixels, luma), (half, self.chroma, chroma)):
            inner = own.target.height, own.target.width
            own.target.of(whole)[...] = resize.resampled(own.source.of(plane), *inner)
        return np.concatenate([luma[..., 0], chroma.reshape(-1, width)])


def _rows(
    data: Any, depth: int, nv12: bool, width: int | None, height: int | None, stride: int | None
) -> Array:
    is_buffer = isinstance(data, (bytes, bytearray, memoryview))
    array = np.frombuffer(data, np.uint8) if is_buffer else as_array(data)
    if array.dtype != np.uint8:
        raise NpufitError(
            f"a picture is bytes from 0 to 255, and this holds {array.dtype}. Give a file's path "
            "or a uint8 array; `run` takes the model's own values."
        )
    if array.ndim == 1:
        if not width or not height or min(width, height, stride or 1) < 0:
            raise NpufitError("a frame in a flat buffer needs its width and height. Give both.")
        stride, count = stride or width * depth, height * 3 // 2 if nv12 else height
        if array.size < stride * count:
            raise NpufitError(
                f"the frame has {array.size:,} bytes, and {count} rows of {stride} are "
                f"{stride * count:,}. Check its format, width, height and stride."
            )
        return array[: stride * count].reshape(count, stride)
    array = array[0] if array.ndim > 2 + (depth > 1) and len(array) == 1 else array
    if array.ndim == 3 and array.shape[2] == depth:
        return array.reshape(len(array), array.shape[1] * depth)
    if array.ndim != 2 or (depth > 1 and not width):
        wanted = "[height x 3/2, width]" if nv12 else f"[height, width, {depth}]"
        raise NpufitError(
            f"the picture has the shape {show_shape(array.shape)}. Give {wanted}, or name its "
            f"format: {', '.join(FORMATS)}."
        )
    return array


def _grey(rgb: Array) -> Array:
    if rgb.dtype != np.uint8:
        return np.asarray(rgb @ np.round(_TO_GREY / 65536, 3), np.float32)[..., None]
    return np.asarray((rgb @ _TO_GREY + 32768) >> 16, np.uint8)[..., None]


def _rgb(yuv: Array, video_range: bool) -> Array:
    centred = yuv - np.array([_VIDEO_BLACK * video_range, _NO_COLOUR, _NO_COLOUR], np.int32)
    sums = centred @ (_FROM_VIDEO if video_range else _FROM_FULL).T
    return np.asarray(np.clip((sums + 32768) >> 16, 0, 255), np.uint8)
