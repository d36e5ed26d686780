"""How a picture reaches a model's size, and how results find their way back to its pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from npufit.errors import NpufitError, choices
from npufit.tensors.spec import Array

MODES = ("stretch", "letterbox", "crop", "line")
GREY = 114
# A position between two pixels is counted in this many steps, so that a product fits 16 bits.
_STEPS = 256


class Rectangle(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def of(self, pixels: Array) -> Array:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def halved(self) -> Rectangle:
        """In the plane of U and V."""
        return Rectangle(self.left // 2, self.top // 2, -(-self.width // 2), -(-self.height // 2))


@dataclass(frozen=True)
class Placement:
    """The part `source` of a picture of `size` fills the part `target` of the model's input."""

    # Height and width.
    size: tuple[int, int]
    source: Rectangle
    target: Rectangle

    def to_picture(self, points: Array) -> Array:
        """`points` has x and y in turn along its last axis."""
        return _moved(points, self.target, self.source)

    def to_input(self, points: Array) -> Array:
        return _moved(points, self.source, self.target)


def _moved(points: Array, start: Rectangle, end: Rectangle) -> Array:
    pairs = points.shape[-1] // 2
    scale = np.tile(np.divide(end[2:], start[2:]), pairs)
    return np.asarray((points - np.tile(start[:2], pairs)) * scale + np.tile(end[:2], pairs))


@dataclass(frozen=True)
class Resize:
    mode: str = "stretch"
    # As Pillow's bilinear filter, which averages all pixels. Else as OpenCV's, which takes four.
    antialias: bool = True
    # Of a letterbox: the pixels around the picture, and whether it lies in the middle or top left.
    fill: int = GREY
    centred: bool = True
    # Of a crop: how much of the largest part that has the input's proportions is taken.
    share: float = 1.0

    def __post_init__(self) -> None:
        if self.mode not in MODES or not 0 <= self.fill <= 255 or not 0 < self.share <= 1:
            raise ValueError(f"{self} is no way to resize")

    @classmethod
    def parse(cls, text: str | None, usual: Resize | None = None) -> Resize:
        """`usual` is what the makers of this kind of model do."""
        mode, _, number = str(text or "stretch").lower().partition(":")
        if mode not in MODES:
            raise NpufitError(f"--resize is {text!r}. {choices(mode, MODES)}")
        usual = usual or cls(antialias=mode in ("stretch", "crop"))
        mode = "line" if (mode, usual.mode) == ("letterbox", "line") else mode
        try:
            if mode in ("letterbox", "line"):
                return cls(mode, usual.antialias, int(number or usual.fill), usual.centred)
            if mode == "crop" or not number:
                return cls(mode, usual.antialias, share=float(number or 1))
        except ValueError:
            pass
        raise NpufitError(
            f"--resize is {text!r}. After a colon, letterbox takes the border's grey from 0 to "
            "255, as in letterbox:0, and crop the share to keep, as in crop:0.875."
        )

    def placement(self, picture: tuple[int, ...], model: tuple[int, ...]) -> Placement:
        """Both sizes are a height and a width."""
        source, target = (Rectangle(0, 0, size[1], size[0]) for size in (picture, model))
        if self.mode == "letterbox":
            target = _inside(target, source, 1.0, centred=self.centred)
        elif self.mode == "line":  # of text: it keeps its height, and a long one is squeezed
            width = -(-source.width * target.height // source.height)
            target = target._replace(width=min(width, target.width))
        elif self.mode == "crop":
            source = _inside(source, target, self.share, centred=True)
        return Placement((picture[0], picture[1]), source, target)

    def resampled(self, pixels: Array, height: int, width: int) -> Array:
        """[height, width, channels], in the type of `pixels`: bytes or float32."""
        if pixels.shape[:2] == (height, width):
            return pixels
        return (_averaged if self.antialias else _interpolated)(pixels, height, width)


def _inside(frame: Rectangle, like: Rectangle, share: float, *, centred: bool) -> Rectangle:
    """The largest rectangle in `frame` that has the proportions of `like`, times `share`."""
    width = min(frame.width, frame.height * like.width / like.height)
    height = min(frame.height, frame.width * like.height / like.width)
    width, height = (max(int(side * share + 0.5), 1) for side in (width, height))
    left, top = ((frame.width - width) // 2, (frame.height - height) // 2) if centred else (0, 0)
    return Rectangle(left, top, width, height)


def _averaged(pixels: Array, height: int, width: int) -> Array:
    from PIL import Image

    whole = pixels.dtype == np.uint8 and pixels.shape[2] == 3
    planes = [pixels] if whole else np.moveaxis(pixels, 2, 0)
    pictures = (Image.fromarray(np.ascontiguousarray(plane)) for plane in planes)
    # Each axis is rounded, and Pillow's versions differ in which they take first.
    narrow = (p.resize((width, p.height), Image.Resampling.BILINEAR) for p in pictures)
    small = (p.resize((width, height), Image.Resampling.BILINEAR) for p in narrow)
    return np.dstack([*map(np.asarray, small)])


def _interpolated(pixels: Array, height: int, width: int) -> Array:
    """Exact in integers, so that the exported C gives the same bytes."""
    exact = pixels.dtype == np.uint8
    for axis, size in enumerate((height, width)):
        old = pixels.shape[axis]
        steps = ((2 * np.arange(size) + 1) * old * _STEPS + size) // (2 * size) - _STEPS // 2
        first, weight = np.divmod(np.clip(steps, 0, (old - 1) * _STEPS), _STEPS)
        weight = weight.astype(np.int32 if exact else np.float32).reshape(-1, *[1] * (2 - axis))
        second = pixels.take(np.minimum(first + 1, old - 1), axis)
        pixels = pixels.take(first, axis) * (_STEPS - weight) + second * weight
    if exact:
        return np.asarray((pixels + _STEPS**2 // 2) >> 16, np.uint8)
    return np.asarray(pixels / _STEPS**2, np.float32)
