"""Resizing, and frames in each format."""

import numpy as np
import pytest
from PIL import Image

from npufit import NpufitError
from npufit.tensors.frames import Frame
from npufit.tensors.resizing import Resize

from detectors import picture


def nv12(rgb, *, video=False):
    """By BT.601's own figures."""
    red, green, blue = np.moveaxis(rgb.astype(float), 2, 0)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    chroma = np.dstack([(blue - luma) / 1.772, (red - luma) / 1.402])[::2, ::2]
    luma, chroma = (16 + luma * 219 / 255, chroma * 224 / 255) if video else (luma, chroma)
    return np.rint(np.vstack([luma, chroma.reshape(-1, rgb.shape[1]) + 128])).astype(np.uint8)


@pytest.mark.parametrize("size", [(7, 5), (64, 96), (150, 31), (1, 1)])
def test_four_pixels_are_mixed_as_by_exact_interpolation(size):
    pixels = picture(0, 45, 70)
    exact = pixels.astype(float)
    for axis, new in enumerate(size):
        old = exact.shape[axis]
        at = (np.arange(new) + 0.5) * old / new - 0.5
        exact = np.apply_along_axis(
            lambda row, at=at: np.interp(at, range(len(row)), row), axis, exact
        )
    assert np.abs(Resize(antialias=False).resampled(pixels, *size) - exact).max() <= 1.5


def test_stretching_stays_pillows_bilinear_filter():
    """With the width first. By itself, Pillow 13 would start with this picture's height."""
    pixels = picture(0, 150, 70)
    narrow = Image.fromarray(pixels).resize((20, 150), Image.Resampling.BILINEAR)
    wanted = narrow.resize((20, 30), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(Frame(pixels).resized(Resize.parse(None), (30, 20), 3), wanted)


def test_a_letterbox_has_a_grey_border_and_a_crop_takes_the_middle():
    pixels = picture(0, 10, 30)
    boxed = Frame(pixels).resized(Resize.parse("letterbox"), (21, 30), 3)
    np.testing.assert_array_equal(
        boxed, np.pad(pixels, [(5, 6), (0, 0), (0, 0)], constant_values=114)
    )
    assert not Frame(pixels).resized(Resize.parse("letterbox:0"), (21, 30), 3)[0].any()
    cropped = Frame(pixels).resized(Resize.parse("crop"), (10, 10), 3)
    np.testing.assert_array_equal(cropped, pixels[:, 10:20])
    inner = Frame(pixels).resized(Resize.parse("crop:0.6"), (6, 6), 3)
    np.testing.assert_array_equal(inner, pixels[2:8, 12:18])


def test_a_line_of_text_keeps_its_height():
    resize = Resize.parse("letterbox", Resize("line"))
    assert resize.placement((10, 21), (48, 320)).target == (0, 0, 101, 48)
    assert resize.placement((10, 900), (48, 320)).target == (0, 0, 320, 48)


@pytest.mark.parametrize("text", ["fit", "stretch:1", "letterbox:300", "crop:0", "crop:x"])
def test_a_wrong_way_to_resize_is_refused(text):
    with pytest.raises(NpufitError, match="--resize"):
        Resize.parse(text)


@pytest.mark.parametrize("video", [False, True])
def test_nv12_gives_back_its_colours_also_with_padded_rows(video):
    rgb = picture(0, 32, 48)
    rows, name = nv12(rgb, video=video), "nv12-video" if video else "nv12"
    padded = np.pad(rows, [(0, 0), (0, 16)], constant_values=9).tobytes()
    for frame in (Frame.of(rows, name), Frame.of(padded, name, 48, 32, 64)):
        assert np.abs(frame.resized(Resize(), (32, 48), 3) - rgb.astype(int)).max() <= 2
    grey = np.asarray(Image.fromarray(rgb).convert("L"), int)
    assert np.abs(frame.resized(Resize(), (32, 48), 1)[..., 0] - grey).max() <= 1


def test_a_chip_that_takes_nv12_gets_the_same_picture():
    frame, resize = Frame.of(nv12(picture(0, 64, 128)), "nv12"), Resize.parse("letterbox")
    on_chip = Frame.of(frame.resized_nv12(resize, (32, 32)), "nv12").resized(resize, (32, 32), 3)
    assert np.abs(on_chip - frame.resized(resize, (32, 32), 3).astype(int)).mean() < 6


@pytest.mark.parametrize(
    ("data", "arguments", "words"),
    [
        (bytes(100), ("rgb8",), "needs its width and height"),
        (bytes(100), ("rgb8", 10, 10), "100 bytes"),
        (bytes(300), ("rgb8", 10, 10, 20), "hold no rgb8 picture"),
        (np.zeros((9, 5), np.uint8), ("nv12",), "even"),
        (np.zeros((3, 8, 8), np.uint8), ("rgb8",), r"shape \[3, 8, 8\]"),
        (np.zeros((0, 8, 3), np.uint8), ("rgb8",), "hold no rgb8 picture"),
        (np.zeros((8, 8, 3)), ("rgb8",), "holds float64"),
    ],
)
def test_a_frame_that_does_not_fit_its_format_is_refused(data, arguments, words):
    with pytest.raises(NpufitError, match=words):
        Frame.of(data, *arguments)
