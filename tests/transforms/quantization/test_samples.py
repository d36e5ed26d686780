"""In int8 each of the user's samples counts, in any order."""

import numpy as np
import pytest

import npufit
from npufit.tensors.selection import Selection

from graphs import normal_inputs, of, run, small_net


@pytest.mark.parametrize("noisy", [False, True])
def test_any_order_gives_the_same_bundle(save, tmp_path, noisy):
    body = "n = RandomNormalLike(x) s = Add(x, n) y = Conv(s, w)"
    path = save(of(body, (1, 3, 8, 8), w=(4, 3, 3, 3)) if noisy else small_net())
    inputs = [normal_inputs(path, seed) for seed in range(30)]
    shuffled = [inputs[number] for number in np.random.default_rng(0).permutation(30)]
    first, second = (
        npufit.build(path, "cpu", tmp_path / name, precision="int8", inputs=given)
        for name, given in (("a", inputs), ("b", shuffled))
    )
    assert first.comparisons == second.comparisons
    for name in ("model.onnx", "sample.npz"):
        assert (first.bundle / name).read_bytes() == (second.bundle / name).read_bytes()


def test_many_samples_come_from_the_quietest_to_the_loudest():
    sizes = np.random.default_rng(0).permutation(300).astype(np.float32)
    every = Selection.by_content(lambda: ({"x": np.array([-size])} for size in sizes))
    assert [-given["x"].item() for given in every] == list(range(300))
    assert [-given["x"].item() for given in every.with_ends(4)] == [0, 75, 224, 299]
    assert [-given["x"].item() for given in every.as_read()] == sizes.tolist()


@pytest.mark.parametrize("place", [0, 2, 39])
def test_a_sample_that_only_calibrates_is_not_wrong_unseen(save, tmp_path, place):
    # The quiet sample is below one step of the input, and the normalisation makes it loud again.
    body = "c = Conv(x, w) n = LpNormalization<axis = 1>(c) y = Mul(n, gain)"
    path = save(of(body, (1, 8, 4, 4), w=(8, 8, 1, 1), gain=3.0))
    inputs = [normal_inputs(path, seed) for seed in range(40)]
    assert npufit.quantize(path, inputs, tmp_path / "q.onnx", repair=False).ok
    inputs[place]["x"] *= 1e-3
    assert not npufit.quantize(path, inputs, tmp_path / "q.onnx", repair=False).ok
    result = npufit.build(path, "cpu", tmp_path / "b", precision="int8", inputs=inputs)
    with npufit.load(result.bundle) as model:
        got, wanted = model.run(inputs[place])["y"], run(path, inputs[place])["y"]
    np.testing.assert_allclose(got, wanted, atol=0.1)
