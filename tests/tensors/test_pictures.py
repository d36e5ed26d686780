"""Pictures with transparency, or with 16 bits of colour."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from npufit import NpufitError
from npufit.tensors.camera import PictureOptions
from npufit.tensors.spec import TensorSpec

DEEP = np.random.default_rng(0).integers(0, 65536, (4, 4, 4)).astype(np.uint16)
COLOUR = np.ascontiguousarray(DEEP[..., :3])
INK = np.eye(4, dtype=np.uint8)


def read(path, content=None, channels=3, **options):
    if content:
        path.write_bytes(content)
    camera = PictureOptions(**options).camera_for([TensorSpec("x", "float32", (1, channels, 4, 4))])
    return np.moveaxis(camera.read(path)[0], 0, 2)


@pytest.mark.parametrize("form", ["RGBA.png", "RGBA.tif", "LA.png", "P.png", "P.gif", "L.png"])
def test_black_ink_on_a_transparent_ground(tmp_path, form):
    mode = form.partition(".")[0]
    if mode.endswith("A"):
        Image.fromarray(np.dstack([0 * INK] * (len(mode) - 1) + [255 * INK])).save(tmp_path / form)
    else:
        picture = Image.fromarray(1 - INK)
        if mode == "P":
            picture.putpalette([0, 0, 0, 9, 9, 9])
        picture.save(tmp_path / form, transparency=1)
    np.testing.assert_array_equal(read(tmp_path / form, std=255), np.dstack([1 - INK] * 3))


def test_a_picture_that_shows_nothing_on_white_is_refused(tmp_path):
    Image.fromarray(np.dstack([0 * INK + 255, 255 * INK])).save(tmp_path / "chalk.png")
    with pytest.raises(NpufitError, match="on a white ground it shows nothing"):
        read(tmp_path / "chalk.png", std=255)


def test_a_png_that_is_damaged_after_its_start_is_refused(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)).save(path)
    start, _, rest = path.read_bytes().rpartition(b"IDAT")
    assert b"IDAT" in start
    with pytest.raises(NpufitError, match=r"cannot read .*broken PNG"):
        read(path, start + bytes(4) + rest, std=255)


FILES = {
    "a.png": imagecodecs.png_encode(COLOUR),
    "a.tif": imagecodecs.tiff_encode(COLOUR, compression="lzw"),
    "a.ppm": b"P6 4 4 65535\n" + COLOUR.astype(">u2").tobytes(),
    "text.ppm": b"P3 4 4 65535\n" + " ".join(map(str, COLOUR.flat)).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_16_bits_of_colour(tmp_path, name):
    path = tmp_path / name
    np.testing.assert_array_equal(read(path, FILES[name], std=1024), COLOUR / 1024)
    np.testing.assert_array_equal(read(path, std=1), COLOUR >> 8)
    grey = read(path, channels=1, std=65535)[..., 0]
    np.testing.assert_allclose(grey, COLOUR @ [0.299, 0.587, 0.114] / 65535, atol=1e-6)
    with pytest.raises(NpufitError, match="cannot read"):
        read(path, FILES[name][:60], std=1024)


@pytest.mark.parametrize("channels", [2, 4])
def test_16_bits_with_opacity(tmp_path, channels):
    pixels = np.ascontiguousarray(DEEP[..., :channels])
    colour, opacity = pixels[..., :-1] / 65535, pixels[..., -1:] / 65535
    got = read(tmp_path / "a.png", imagecodecs.png_encode(pixels), channels - 1, std=65535)
    np.testing.assert_allclose(got, colour * opacity + 1 - opacity, atol=1e-5)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_a_16_bit_picture_is_turned_as_its_exif_says(tmp_path, name):
    turn = Image.Exif()
    turn[0x0112] = 3
    Image.fromarray(DEEP[..., 0]).save(tmp_path / name, exif=turn)
    np.testing.assert_array_equal(
        read(tmp_path / name, None, 1, std=1024), DEEP[::-1, ::-1, :1] / 1024
    )


def test_numbers_for_pixels_up_to_1_fit_deep_pictures_too(tmp_path):
    Image.fromarray(np.full((4, 4), 0.75, np.float32)).save(tmp_path / "a.tif")
    twelve_bits = b"P5 4 4 4095\n" + np.full(16, 3071, ">u2").tobytes()
    for file in ((tmp_path / "a.tif",), (tmp_path / "a.pgm", twelve_bits)):
        np.testing.assert_allclose(read(*file, mean=0.5, std=0.25), 1, atol=0.01)
