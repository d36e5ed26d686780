import numpy as np
import onnx
import pytest

import npufit
from npufit.runtime.noise import NoiseInput

from graphs import make, operators, run

X = np.zeros((4, 500), np.float32)


def noisy(node, opset=19, shape="4,500"):
    body = f"[draw] n = {node} y = Add(x, n)"
    return make(f"(float[{shape}] x) => (float[{shape}] y)", body, opset)


def inputs_of(path):
    return {
        spec.name: [size.dim_value for size in spec.type.tensor_type.shape.dim]
        for spec in onnx.load(path).graph.input
    }


@pytest.mark.parametrize("opset", [9, 19])
@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("RandomNormalLike<mean = 3.0, scale = 2.0>(x)", "mean 3 and deviation 2"),
        ("RandomNormal<shape = [4, 500], seed = 1.0>()", "mean 0 and deviation 1"),
        ("RandomUniformLike<low = -1.0, high = 5.0>(x)", "from -1 to 5"),
        ("RandomUniform<shape = [4, 500]>()", "from 0 to 1"),
    ],
)
def test_a_random_node_becomes_an_input_of_its_shape(fix, node, words, opset):
    _, result = fix(noisy(node, opset), "cpu")
    assert result.ok and operators(result.output) == ["Add"]
    assert inputs_of(result.output) == {"x": [4, 500], "noise": [4, 500]}
    assert any("'draw' is the input 'noise'" in n and words in n for n in result.notices)


def test_bernoulli_and_multinomial_keep_their_chances(fix):
    random = np.random.default_rng(0)
    _, coins = fix(noisy("Bernoulli(x)"), "cpu")
    feeds = {"x": X + 0.25, "noise": random.random(X.shape, np.float32)}
    assert (run(coins.output, feeds)["y"] - 0.25).mean() == pytest.approx(0.25, abs=0.03)
    dice = make("(float[2,3] x) => (int32[2,999] y)", "y = Multinomial<sample_size = 999>(x)")
    chances = np.float32([[0.1, 0.2, 0.7], [0.5, 0.4, 0.1]])
    feeds = {"x": np.log(chances), "noise": np.float32(random.gumbel(size=(999, 2, 3)))}
    drawn = run(fix(dice, "cpu")[1].output, feeds)["y"]
    np.testing.assert_allclose([np.bincount(row) / 999 for row in drawn], chances, atol=0.05)


def test_noise_of_a_size_that_depends_on_the_data_is_cut_from_a_pool(fix):
    body = "keep = Greater(x, zero) k = Compress(x, keep) y = RandomNormalLike(k)"
    _, result = fix(make("(float[50] x) => (float[N] y)", body, zero=0.0), "cpu")
    pool = np.arange(*inputs_of(result.output)["noise"], dtype=np.float32)
    for count in (0, 7, 50):
        x = np.float32(np.arange(50) < count)
        np.testing.assert_array_equal(
            run(result.output, {"x": x, "noise": pool})["y"], range(count)
        )


def test_a_pool_repeats_for_a_larger_tensor(fix):
    _, result = fix(noisy("RandomNormalLike(x)", shape="2,T"), "cpu")
    pool = np.arange(*inputs_of(result.output)["noise"], dtype=np.float32)
    y = run(result.output, {"x": np.zeros((2, len(pool)), np.float32), "noise": pool})["y"]
    np.testing.assert_array_equal(y, [pool, pool])


def test_each_turn_of_a_loop_gets_other_noise(fix):
    body = """y = Loop<body = g(int64 i, bool go) => (bool on, float[2] n) {
        on = Identity(go) n = RandomNormalLike(x) }>(three, yes)"""
    _, result = fix(make("(float[2] x) => (float[3,2] y)", body, three=3, yes=True), "cpu")
    pool = np.arange(*inputs_of(result.output)["noise"], dtype=np.float32)
    y = run(result.output, {"x": np.zeros(2, np.float32), "noise": pool})["y"]
    np.testing.assert_array_equal(y, [[0, 1], [2, 3], [4, 5]])


def test_noise_that_no_output_needs_adds_no_input(fix):
    body = "r = Relu(x) n = RandomNormalLike(r) y = Add(r, n)"
    _, result = fix(make("(float[4] x) => (float[4] y)", body), "cpu", outputs=["r"])
    assert list(inputs_of(result.output)) == ["x"]


def test_noise_in_a_scan_is_refused(fix):
    body = """y = Scan<num_scan_inputs = 1, body = g(float[2] row) => (float[2] n) {
        [draw] n = RandomNormalLike(row) }>(x)"""
    with pytest.raises(npufit.NpufitError, match=r"'draw'.*Scan"):
        fix(make("(float[3,2] x) => (float[3,2] y)", body), "cpu")


def test_samples_may_hold_the_noise_or_not(fix, tmp_path):
    np.save(tmp_path / "x.npy", np.stack([X, X + 1]))
    for inputs in (tmp_path / "x.npy", {"x": np.stack([X, X + 1]), "noise": X + 2}):
        _, result = fix(noisy("RandomNormalLike(x)"), "cpu", inputs=inputs)
        assert result.ok and result.comparisons[0].samples >= 2


@pytest.mark.parametrize("target", ["cpu", pytest.param("rk3588", marks=pytest.mark.rknn)])
def test_a_bundle_draws_the_noise_unless_it_is_given(save, tmp_path, target):
    path = save(noisy("RandomNormalLike<mean = 3.0, scale = 2.0>(x)"))
    assert npufit.build(path, target, tmp_path / "b").verified
    first, second = npufit.run(tmp_path / "b", {"x": np.stack([X, X])}).outputs["y"]
    assert (first.mean(), first.std()) == pytest.approx((3, 2), abs=0.3)
    assert np.abs(first - second).mean() > 1
    given = npufit.run(tmp_path / "b", {"x": X + 1, "noise": X + 2}).outputs["y"]
    np.testing.assert_array_equal(given, X + 3)
    assert npufit.verify(tmp_path / "b").verified


def test_uniform_noise_does_not_round_to_its_ends_in_fp16():
    noise = NoiseInput("noise", "node", "uniform")
    plain, kept = (
        noise.draw([100_000], np.random.default_rng(0), fp16=fp16).astype(np.float16)
        for fp16 in (False, True)
    )
    assert plain.max() == 1
    assert 0 < kept.min() < kept.max() < 1
