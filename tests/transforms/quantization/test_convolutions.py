import numpy as np
import onnx_ir as ir
import pytest

from npufit.backends.int8_sums import largest_pairs
from npufit.graph.io import load_model, save_model
from npufit.graph.simplifying.simplify import simplify
from npufit.transforms.quantization.convolutions import correct_biases, equalize_convolutions

from graphs import assert_same, of, run, uniform_inputs

GAINS = np.geomspace(1, 50, 8, dtype="f").reshape(8, 1, 1, 1)


def two_convs(between="Relu", groups=1, seed=0):
    first = np.random.default_rng(seed).standard_normal((8, 8, 1, 1), "f") * GAINS
    body = f"a = Conv(x, w, b) r = {between}(a) [last] y = Conv<group = {groups}>(r, v)"
    return of(body, (1, 8, 6, 6), w=first, b=(8,), v=(16, 8 // groups, 3, 3))


def equalized(save, source):
    model = load_model(path := save(source)).model
    simplify(model)
    equalize_convolutions(model, [uniform_inputs(source, seed=seed) for seed in range(4)])
    return path, save_model(model, path.with_suffix(".equalized.onnx"))[-1]


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("between", ["Relu", "LeakyRelu", "Sigmoid"])
def test_equalizing_changes_no_answer(save, between, groups):
    path, result = equalized(save, two_convs(between, groups, seed=groups))
    assert_same(path, result)


@pytest.mark.parametrize(("between", "fires"), [("Relu", True), ("Tanh", False)])
def test_channels_come_closer_where_a_factor_passes(save, between, fires):
    _, result = equalized(save, two_convs(between))
    first = load_model(result).model.graph[0].inputs[1].const_value.numpy()
    sizes = np.linalg.norm(first.reshape(8, -1), axis=1)
    assert (sizes.max() / sizes.min() < 15) == fires


@pytest.mark.parametrize("groups", [1, 4])
def test_a_corrected_bias_keeps_the_mean_of_rounded_weights(save, groups):
    source = of(f"[c] y = Conv<group = {groups}>(x, w)", (1, 8, 5, 5), w=(8, 8 // groups, 3, 3))
    means = np.arange(8, dtype="f")
    feeds = {"x": np.broadcast_to(means[:, None, None], (1, 8, 5, 5)).copy()}
    model = correct_biases(load_model(path := save(source)).model, ["c"], {"x": means})
    weights = model.graph[0].inputs[1].const_value.numpy()
    steps = largest_pairs(model.graph[0], weights).reshape(-1, 1, 1, 1) / 127
    model.graph[0].inputs[1].const_value = ir.tensor(np.rint(weights / steps) * steps)
    result = save_model(model, path.with_suffix(".rounded.onnx"))[-1]
    np.testing.assert_allclose(run(result, feeds)["y"], run(path, feeds)["y"], atol=1e-4)
