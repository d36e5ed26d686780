import numpy as np
import pytest
from PIL import Image

from npufit import NpufitError
from npufit.tensors.camera import PictureOptions
from npufit.tensors.samples import read_samples, sample_notices
from npufit.tensors.spec import TensorSpec

IMAGE = [TensorSpec("x", "float32", (1, 3, 4, 4))]
CAMERA = PictureOptions(std=1).camera_for(IMAGE)


def corners(source):
    return [sample["x"][0, :, 0, 0].tolist() for sample in read_samples(source, IMAGE, CAMERA)]


def test_pictures_as_users_keep_them(tmp_path):
    (tmp_path / "cats").mkdir()
    Image.new("L", (9, 7), 50).save(tmp_path / "cats/a.PNG")
    Image.new("RGBA", (2, 2), (1, 2, 3, 255)).save(tmp_path / "cats/b.png")
    Image.fromarray(np.full((4, 4), 60 << 8, np.uint16)).save(tmp_path / "cats/c.tif")
    upside_down, turn = Image.new("RGB", (4, 4)), Image.Exif()
    upside_down.putpixel((3, 3), (7, 8, 9))
    turn[0x0112] = 3
    upside_down.save(tmp_path / "cats/d.png", exif=turn)
    for stray in ("Thumbs.db", "cats/labels.csv", "cats/._a.png"):
        (tmp_path / stray).write_text("no picture")
    assert corners(tmp_path) == [[50] * 3, [1, 2, 3], [60] * 3, [7, 8, 9]]


def test_a_dataset_file_as_windows_saves_it(tmp_path):
    (tmp_path / "my pictures").mkdir()
    for shade in (1, 2):
        Image.new("L", (4, 4), shade).save(tmp_path / f"my pictures/图{shade}.png")
    text = "\ufeff.\\my pictures\\图2.png \r\n\r\nmy pictures/图1.png\r\n\r\n"
    (tmp_path / "dataset.txt").write_bytes(text.encode())
    assert corners(tmp_path / "dataset.txt") == [[2] * 3, [1] * 3]


def test_a_line_of_a_dataset_file_feeds_several_inputs_in_order(tmp_path):
    inputs = [TensorSpec(name, "int64", (1, 2)) for name in ("ids", "mask")]
    np.save(tmp_path / "b.npy", [[5, 6]])
    np.save(tmp_path / "a.npy", [[1, 0]])
    (tmp_path / "dataset.txt").write_text("b.npy a.npy\n")
    (sample,) = read_samples(tmp_path / "dataset.txt", inputs)
    assert (sample["ids"].tolist(), sample["mask"].tolist()) == ([[5, 6]], [[1, 0]])


def test_comments_in_a_dataset_file(tmp_path):
    for shade, name in enumerate(["a.png", "take #2.png", "#3.png"]):
        Image.new("L", (4, 4), shade).save(tmp_path / name)
    text = "# of May\na.png  # the best\n#a.png\ntake #2.png\n#3.png\n"
    (tmp_path / "dataset.txt").write_text(text)
    assert corners(tmp_path / "dataset.txt") == [[0] * 3, [1] * 3, [2] * 3]


def test_a_missing_file_is_named_with_its_line(tmp_path):
    (tmp_path / "dataset.txt").write_text("\ngone.jpg\n")
    with pytest.raises(NpufitError, match=r"line 2 of .* names 'gone.jpg'"):
        corners(tmp_path / "dataset.txt")


def write_deep(path, value):
    if path.suffix == ".pgm":
        largest = 4095 if value < 4096 else 65535
        path.write_bytes(b"P5 4 4 %d\n" % largest + np.full(16, value, ">u2").tobytes())
    else:
        kind = np.uint16 if path.suffix == ".png" else np.asarray(value).dtype.kind + "4"
        Image.fromarray(np.full((4, 4), value, kind)).save(path)


@pytest.mark.parametrize(
    ("name", "value"),
    [("a.pgm", 3001), ("a.pgm", 50001), ("a.png", 3001), ("a.tif", -70001), ("a.tif", 0.375)],
)
def test_pictures_of_over_8_bits_keep_their_values(tmp_path, name, value):
    write_deep(tmp_path / name, value)
    camera = PictureOptions(std=1024).camera_for(IMAGE)
    (sample,) = read_samples(tmp_path, IMAGE, camera)
    np.testing.assert_array_equal(sample["x"], np.full((1, 3, 4, 4), value / 1024))
    assert "stored values" in sample_notices(tmp_path, camera)[-1]


def test_no_picture_is_dropped_without_a_word(tmp_path):
    folder = tmp_path / "all"
    for shade, name in enumerate(
        ["all/cats/a.jfif", "all/cats/b.gif", "dogs/a.png", "all/logo.png"]
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), 40 * shade).save(tmp_path / name)
    (folder / "dogs").symlink_to(tmp_path / "dogs")
    (folder / "cats" / "again").symlink_to(folder)
    assert corners(folder) == [[0] * 3, [40] * 3, [80] * 3]
    assert sample_notices(folder, CAMERA) == [
        f"found 3 pictures in {folder}, and skipped 1 other file: logo.png"
    ]


def test_masks_beside_their_pictures_are_no_samples(tmp_path):
    for shade, name in enumerate(["a.png", "masks/a.png", "depth/a.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), shade).save(tmp_path / name)
    assert corners(tmp_path) == [[0] * 3]
