"""How pictures become a model's input, and the frames that a camera gives."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Optional, Sequence, Union

import numpy as np

from npufit.errors import NpufitError
from npufit.tensors.frames import Frame, format_named
from npufit.tensors.pictures import Scale, read_picture
from npufit.tensors.resizing import Resize
from npufit.tensors.spec import Array, Arrays, Sample, TensorSpec, show_shape

# Those that a chip may convert itself.
INPUT_FORMATS = ("rgb8", "bgr8", "nv12", "nv12-video")
# BT.601 over the full range, from RGB to Y, U and V.
_TO_YUV = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)
# Of the 255 steps, video uses 219 for Y and 224 for U and V.
_VIDEO_SHARES = np.array([[219], [224], [224]], np.float32) / 255
Numbers = Union[float, Sequence[float]]


@dataclass(frozen=True)
class Camera:
    """`input` is (pixel - mean) / std, with its channels in `channel_order`.

    With a `format`, the compiled model does that itself, and takes frames of bytes.
    """

    input: str
    shape: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channel_order: str
    format: Optional[str]
    # The user gave `mean` and `std` for pixels from 0 to 1. Here they are 255 times those.
    for_unit_pixels: bool = False
    resize: Resize = field(default_factory=Resize)
    # The format of the user's frames, where the host has to convert them.
    frames: Optional[str] = None

    @property
    def channels_first(self) -> bool:
        return self.shape[1] == len(self.mean)

    @property
    def size(self) -> tuple[int, ...]:
        """Height and width."""
        return self.shape[2:] if self.channels_first else self.shape[1:3]

    @property
    def frame(self) -> TensorSpec:
        """As the compiled model takes it."""
        return self.frame_in(self.format or "rgb8")

    def frame_in(self, format_: str) -> TensorSpec:
        height, width = self.size
        sizes = (height * 3 // 2 if format_.startswith("nv12") else height, width)
        colours = (3,) * (format_ in ("rgb8", "bgr8"))
        return TensorSpec(self.input, "uint8", (self.shape[0], *sizes, *colours))

    @property
    def takes_nv12(self) -> bool:
        return self.format in ("nv12", "nv12-video")

    @property
    def to_yuv(self) -> tuple[Array, Array]:
        """The matrix from R, G and B, and the Y, U and V of black."""
        video = self.format == "nv12-video"
        return _TO_YUV * (_VIDEO_SHARES if video else 1), np.array(
            [16 * video, 128, 128], np.float32
        )

    @property
    def compiled_order(self) -> str:
        """The channels' order in the model that the compiler gets."""
        return self.format[:3] if self.format and not self.takes_nv12 else self.channel_order

    @property
    def scale(self) -> Scale:
        """The pixels that its numbers fit. Many divide bytes by 256."""
        if self.for_unit_pixels:
            return "unit"
        return "bytes" if max(*self.mean, *self.std) <= 256 else "stored"

    def in_compiled_order(self, numbers: Sequence[float]) -> list[float]:
        return list(numbers if self.compiled_order == self.channel_order else reversed(numbers))

    def read(self, path: Path) -> Array:
        return self.values_of(read_picture(path, self.scale))

    def values_of(self, picture: Frame) -> Array:
        """In the input's size, and normalised."""
        return self._normalised(picture.resized(self.resize, self.size, len(self.mean))[None])

    def input_for(self, picture: Frame) -> Array:
        """As the compiled model takes it, so that the chip does all that it can."""
        same_range = picture.video_range == (self.format == "nv12-video")
        if self.takes_nv12 and picture.chroma is not None and same_range:
            return picture.resized_nv12(self.resize, self.size)[None]
        if self.format in ("rgb8", "bgr8"):
            rgb = picture.resized(self.resize, self.size, 3)[None]
            return _bytes(_ordered(rgb, self.compiled_order))
        values = self.values_of(picture)
        return self.to_frame(values) if self.format else values

    def to_frame(self, values: Array) -> Array:
        pixels = np.clip(self.pixels_of(values), 0, 255)
        if not self.takes_nv12:
            return _bytes(_ordered(pixels, self.compiled_order))
        (batch, height, width, _), (matrix, black) = pixels.shape, self.to_yuv
        yuv = pixels @ matrix.T + black
        chroma = yuv[..., 1:].reshape(batch, height // 2, 2, width // 2, 2, 2).mean(axis=(2, 4))
        return _bytes(np.concatenate([yuv[..., 0], chroma.reshape(batch, -1, width)], axis=1))

    def from_frame(self, frame: Array) -> Array:
        return self._normalised(self._rgb(frame))

    def pixels_of(self, values: Array) -> Array:
        """RGB pixels, channels last, from values of the model's input."""
        values = np.moveaxis(values, 1, -1) if self.channels_first else values
        return _ordered(values * np.array(self.std) + np.array(self.mean), self.channel_order)

    def planes(self, frame: Array) -> Array:
        """The frame's pixels as a compiler calibrates on them: NCHW floats."""
        return np.ascontiguousarray(
            np.moveaxis(_ordered(self._rgb(frame), self.compiled_order), -1, 1), np.float32
        )

    def yuv(self, frame: Array) -> Array:
        """An NV12 frame with Y, U and V for each pixel."""
        height, width = self.size
        chroma = frame[:, height:].reshape(-1, height // 2, width // 2, 2)
        return np.concatenate([frame[:, :height, :, None], chroma.repeat(2, 1).repeat(2, 2)], -1)

    def _rgb(self, frame: Array) -> Array:
        if not self.takes_nv12:
            return _ordered(frame, self.compiled_order)
        matrix, black = self.to_yuv
        return np.asarray(np.clip((self.yuv(frame) - black) @ np.linalg.inv(matrix).T, 0, 255))

    def _normalised(self, rgb: Array) -> Array:
        values = (_ordered(rgb, self.channel_order) - np.array(self.mean)) / np.array(self.std)
        return np.ascontiguousarray(
            np.moveaxis(values, -1, 1) if self.channels_first else values, np.float32
        )


def with_frame(
    inputs: Sequence[TensorSpec], arrays: Arrays, camera: Camera | None
) -> list[TensorSpec]:
    """The inputs as `arrays` gives them: bytes for the camera's input are a frame."""
    format_ = camera and (camera.frames or camera.format)
    if camera and format_ and np.asarray(arrays.get(camera.input, 0.0)).dtype == np.uint8:
        return [camera.frame_in(format_) if spec.name == camera.input else spec for spec in inputs]
    return list(inputs)


def converted(sample: Sample, camera: Camera | None) -> Sample:
    """With the model's own values in place of a frame that the chip cannot take."""
    if not camera or not camera.frames or sample[camera.input].dtype != np.uint8:
        return sample
    values = [camera.values_of(Frame.of(frame, camera.frames)) for frame in sample[camera.input]]
    return {**sample, camera.input: np.concatenate(values)}


def framed(sample: Sample, camera: Camera | None) -> Sample:
    """The sample as the compiled model takes it."""
    if camera and camera.format and sample[camera.input].dtype != np.uint8:
        return {**sample, camera.input: camera.to_frame(sample[camera.input])}
    return sample


def _ordered(pixels: Array, order: str) -> Array:
    """From RGB to that order, or back."""
    return pixels[..., ::-1] if order == "bgr" else pixels


def _bytes(values: Array) -> Array:
    whole = values if values.dtype == np.uint8 else np.clip(np.rint(values), 0, 255)
    return np.ascontiguousarray(whole, np.uint8)


@dataclass(frozen=True)
class PictureOptions:
    mean: Numbers | None = None
    std: Numbers | None = None
    channel_order: str | None = None
    input_format: str | None = None
    resize: str | None = None

    def camera_for(
        self, inputs: Sequence[TensorSpec], on_chip: Sequence[str] = INPUT_FORMATS
    ) -> Camera | None:
        """The chip converts the formats `on_chip`."""
        if all(value is None for value in vars(self).values()):
            return None
        order = (self.channel_order or "rgb").lower()
        format_ = None if self.input_format is None else format_named(self.input_format)
        if order not in ("rgb", "bgr"):
            raise NpufitError(f"--channel-order is {order!r}. Give rgb or bgr.")
        spec, shape, channels = _picture_input(inputs)
        if self.mean is None and self.std is None:
            raise NpufitError(
                f"say how {spec.name!r} is made from pixels, as (pixel - mean) / std: give --mean "
                "and --std. For values from 0 to 1, that is --std 255."
            )
        mean = _numbers("--mean", 0 if self.mean is None else self.mean, channels)
        std = _numbers("--std", 1 if self.std is None else self.std, channels)
        if min(std) <= 0:
            raise NpufitError(f"--std is {self.std}. Give positive numbers.")
        if max(std) < 1 < max(mean) or 0 < max(map(abs, mean)) < 1 <= max(std):
            raise NpufitError(
                f"--mean is {self.mean} and --std {self.std or 1}, which mixes pixels from 0 to 1 "
                "with pixels from 0 to 255. Give both for the same range, as in your training; "
                "pixel / 255 - 0.5 is --mean 127.5 --std 255."
            )
        if self.for_unit_pixels:
            mean, std = (tuple(255 * number for number in numbers) for numbers in (mean, std))
        compiled = next((f for f in (format_, "rgb8") if f in on_chip and channels == 3), None)
        compiled = format_ and compiled
        camera = Camera(
            spec.name,
            shape,
            mean,
            std,
            order,
            compiled,
            self.for_unit_pixels,
            Resize.parse(self.resize),
            None if compiled == format_ else format_,
        )
        if format_ and spec.dtype != "float32":
            raise NpufitError(
                f"{spec.name!r} takes {spec.dtype}, not float32. Leave out --input-format."
            )
        if format_ in ("nv12", "nv12-video") and any(size % 2 for size in camera.size):
            raise NpufitError(
                f"NV12 needs an even width and height, and {spec.name!r} has an odd one. Use rgb8 "
                "or bgr8."
            )
        return camera

    @property
    def for_unit_pixels(self) -> bool:
        """torchvision's figures are for pixels from 0 to 1. No std under 1 fits bytes."""
        return (
            self.std is not None
            and bool(np.max(self.std) < 1)
            and bool(np.max(0 if self.mean is None else self.mean) <= 1)
        )


def picture_inputs(inputs: Sequence[TensorSpec]) -> list[tuple[TensorSpec, tuple[int, ...], int]]:
    """Those that have a picture's shape, each with that shape and its number of channels."""
    found = []
    for spec in inputs:
        batch, *sizes = spec.shape or [None]
        fixed = [size for size in sizes if isinstance(size, int)]
        if len(fixed) == len(sizes) == 3:
            channels = [size for size in (fixed[0], fixed[2]) if size in (3, 1)]
            shape = (batch if isinstance(batch, int) else 1, *fixed)
            found += [(spec, shape, count) for count in channels[:1]]
    # Beside a picture in colour, one of a single channel is a mask.
    return [picture for picture in found if picture[2] == 3] or found


def _picture_input(inputs: Sequence[TensorSpec]) -> tuple[TensorSpec, tuple[int, ...], int]:
    found = picture_inputs(inputs)
    if len(found) != 1:
        seen = ", ".join(f"{spec.name!r} is {show_shape(spec.shape)}" for spec in inputs)
        raise NpufitError(
            f"the picture options need one input of shape [N, 3, H, W] or [N, H, W, 3], and "
            f"{seen}. Pin its sizes with --shape, or leave those options out."
        )
    return found[0]


def _numbers(option: str, given: Numbers, count: int) -> tuple[float, ...]:
    numbers = np.atleast_1d(np.asarray(given, float))
    if numbers.shape not in ((1,), (count,)) or not np.isfinite(numbers).all():
        raise NpufitError(
            f"{option} is {given}. Give one number, or one for each of {count} channels."
        )
    return tuple(np.broadcast_to(numbers, count).tolist())
