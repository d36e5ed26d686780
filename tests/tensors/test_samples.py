import numpy as np
import pytest

from npufit import NpufitError
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.samples import read_samples
from npufit.tensors.spec import TensorSpec

IMAGE = [TensorSpec("x", "float32", (1, 3, 4, 5))]
TEXT = [TensorSpec("ids", "int64", (1, 6)), TensorSpec("mask", "int64", (1, 6))]


@pytest.mark.parametrize(
    ("shape", "count"), [((1, 3, 4, 5), 1), ((3, 4, 5), 1), ((7, 3, 4, 5), 7), ((2, 1, 3, 4, 5), 2)]
)
def test_samples_as_users_stack_them(tmp_path, shape, count):
    values = np.arange(np.prod(shape), dtype=np.float64).reshape(shape)
    np.save(tmp_path / "x.npy", values)
    samples = [sample["x"] for sample in read_samples(tmp_path / "x.npy", IMAGE)]
    assert [(s.shape, s.dtype) for s in samples] == [((1, 3, 4, 5), np.float32)] * count
    np.testing.assert_array_equal(np.ravel(samples), values.ravel())


def test_a_folder_is_read_in_order_past_stray_files(tmp_path):
    np.savez(tmp_path / "b.npz", x=np.full((1, 3, 4, 5), 2))
    np.save(tmp_path / "a.npy", np.full((1, 3, 4, 5), 1))
    np.savez(tmp_path / "c.npz", np.full((1, 3, 4, 5), 3))
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "._a.npy").write_text("resource fork")
    assert [sample["x"].max() for sample in read_samples(tmp_path, IMAGE)] == [1, 2, 3]


def test_a_folder_with_a_file_for_each_input_is_one_sample(tmp_path):
    np.save(tmp_path / "ids.npy", np.full((1, 6), 9, np.int32))
    np.save(tmp_path / "mask.npy", np.ones((1, 6), bool))
    (sample,) = read_samples(tmp_path, TEXT)
    assert (sample["ids"].sum(), sample["mask"].sum(), sample["mask"].dtype) == (54, 6, np.int64)


@pytest.mark.parametrize(
    ("arrays", "inputs", "message"),
    [
        ({"x": np.zeros((1, 4, 5, 3))}, IMAGE, "NHWC"),
        ({"input": np.zeros((1, 3, 4, 5))}, IMAGE, "no input 'input'.*x"),
        ({"ids": np.zeros((1, 6))}, TEXT, "'mask' is missing"),
        ({"ids": np.full((1, 6), 0.5), "mask": np.ones((1, 6))}, TEXT, "takes int64"),
        ({"ids": np.zeros((2, 6)), "mask": np.ones((3, 6))}, TEXT, "different numbers"),
        ({"x": np.array([{}], object)}, IMAGE, "plain arrays"),
    ],
)
def test_mistakes_are_named(tmp_path, arrays, inputs, message):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(NpufitError, match=message):
        list(read_samples(tmp_path / "s.npz", inputs))


def test_an_empty_folder_is_no_success(tmp_path):
    with pytest.raises(NpufitError, match="no sample"):
        list(read_samples(tmp_path, IMAGE))


def test_any_tensor_name_survives_an_archive(tmp_path):
    arrays = {name: np.array(i) for i, name in enumerate(["file", "/a/b:0", "输出", "../up"])}
    write_npz(tmp_path / "a.npz", arrays)
    assert read_npz(tmp_path / "a.npz") == arrays
