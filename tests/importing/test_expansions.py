"""ATen nodes and the user's own operators, against NumPy."""

import math

import numpy as np
import pytest

import npufit

from graphs import make, operators, run

X = np.random.default_rng(0).standard_normal((2, 4, 6, 6)).astype("f")
GAIN, BIAS = np.linspace(1, 2, 6, dtype="f"), np.linspace(-1, 1, 6, dtype="f")


def normalised(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 0.01)


def aten(operator, attributes="", inputs="x", opset=9):
    body = f'[old] a = ATen<operator = "{operator}" {attributes}>({inputs})'
    body += " y = Softmax<axis = 1>(a) z = Neg(a)"
    return make(
        "(float[2,4,6,6] x) => (float[] z, float[] y)", body, opset, gain=GAIN, bias=BIAS, one=[1]
    )


CASES = {
    "frobenius_norm": (", dim = [1], keepdim = 1", "x", np.linalg.norm(X, axis=1, keepdims=True)),
    "norm": (", p = 3, dim = [2]", "x", np.linalg.norm(X, 3, axis=2)),
    "layer_norm": (
        ", normalized_shape = [6], eps = 0.01",
        "x, gain, bias",
        normalised(X, -1) * GAIN + BIAS,
    ),
    "group_norm": (
        ", num_groups = 2, eps = 0.01",
        "x",
        normalised(X.reshape(2, 2, -1), 2).reshape(X.shape),
    ),
    "gelu": ("", "x", X * (1 + np.vectorize(math.erf)(X / math.sqrt(2))) / 2),
    "silu": ("", "x", X / (1 + np.exp(-X))),
    "hardsigmoid": ("", "x", (X / 6 + 0.5).clip(0, 1)),
    "hardswish": ("", "x", X * (X / 6 + 0.5).clip(0, 1)),
    "triu": (", diagonal = 1", "x", np.triu(X, 1)),
    "cumsum": ("", "x, one", X.cumsum(1)),
    "flip": (", dims = [1, 3]", "x", X[:, ::-1, :, ::-1]),
    "adaptive_avg_pool2d": (
        ", output_size = [2, 3]",
        "x",
        X.reshape(2, 4, 2, 3, 3, 2).mean((3, 5)),
    ),
    "index_select": (", dim = 2", "x, one", X[:, :, [1]]),
    "matmul": ("", "x, x", X @ X),
}


@pytest.mark.parametrize("name", CASES)
def test_aten(fix, name):
    attributes, inputs, wanted = CASES[name]
    _, result = fix(aten(name, attributes, inputs), "cpu")
    np.testing.assert_allclose(-run(result.output, {"x": X})["z"], wanted, atol=1e-5)
    assert any(notice.startswith("import unverified") for notice in result.notices)


def test_check_predicts_the_refusal_and_its_fix(save):
    (finding,) = npufit.check(save(aten("silu")), "cpu").findings
    assert (finding.verdict, finding.nodes, finding.fix[:12]) == (
        "refused",
        ("old",),
        "`npufit fix`",
    )


def test_an_unknown_aten_node_is_named(fix):
    with pytest.raises(npufit.NpufitError, match=r"'old' \(aten.zeta\).*register_expansion"):
        fix(aten("zeta"), "cpu")


@pytest.fixture
def scaled(monkeypatch):
    monkeypatch.setattr("npufit.importing.expansion._registered", {})
    npufit.register_expansion("local.Scaled", lambda op, x, by: op("Mul", op("Tanh", x), by))
    return make("(float[2,4,6,6] x) => (float[2,4,6,6] y)", "y = local.Scaled<by = 3.0>(x)", 13)


def test_a_registered_expansion(fix, scaled):
    _, result = fix(scaled, "j5")
    assert operators(result.output)[:2] == ["Tanh", "Mul"]
    np.testing.assert_allclose(run(result.output, {"x": X})["y"], 3 * np.tanh(X), atol=1e-5)


@pytest.mark.parametrize(("gain", "ok"), [(3, True), (2, False)])
def test_expected_outputs_are_the_reference(fix, scaled, gain, ok):
    _, result = fix(scaled, "cpu", inputs={"x": X}, expected={"y": gain * np.tanh(X)})
    assert (result.output is not None) == ok
    assert "the reference is --expected" in result.notices
