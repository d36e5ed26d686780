"""In int8, class scores keep their top class: under any name, and behind any offset."""

import numpy as np
import pytest

import npufit
from npufit.report.headline import headline

from graphs import make, normal_inputs, run

NAMES = ["y", "logits", "features", "audio", "keypoints", "mask", "boxes"]


def scores(name, shape="1,20", offset=0.0, noise=0.0):
    """Its second input is noise, of which a copy takes in more than the original."""
    signature = f"(float[{shape}] x, float[{shape}] e) => (float[{shape}] {name})"
    body = f"n = Mul(e, noise) s = Add(x, n) {name} = Add(s, offset)"
    return make(signature, body, noise=noise, offset=offset)


@pytest.fixture
def compared(save):
    def compared(name, noise, count=16, **form):
        path = save(scores(name, **form))
        inputs = [normal_inputs(path, seed) for seed in range(count)]
        for sample in inputs[:5]:  # a narrow lead, which a little noise turns over
            sample["x"].flat[:2], sample["e"].flat[:2] = (3.02, 3), (-1, 1)
        other = save(scores(name, noise=noise, **form))
        return npufit.diff(path, other, inputs=inputs, precision="int8").comparisons[0].outputs[0]

    return compared


@pytest.mark.parametrize("name", NAMES)
def test_no_name_excuses_a_changed_class(compared, name):
    assert compared(name, 0.002).agrees
    assert "share of top classes changed" in compared(name, 0.02).reason


@pytest.mark.parametrize(
    "form",
    [
        {"offset": 80.0},
        {"offset": -500.0},
        {"offset": np.where(np.arange(20) == 7, -1e4, 0).astype(np.float32)},
        {"shape": "20"},
        {"shape": "1,1,20"},
        {"shape": "1,20,1,1"},
    ],
    ids=["above", "below", "a banned class", "no batch", "one step", "one pixel"],
)
def test_no_offset_or_shape_excuses_a_changed_class(compared, form):
    output = compared("y", 0.02, **form)
    assert "share of top classes changed" in output.reason
    assert (output.task, output.top1_agreement) == ("classes", 11 / 16)


def test_it_says_how_sure_it_is_and_only_of_classes(compared):
    output = compared("y", 0.0)
    assert (output.top1_agreement, output.top1_samples) == (1, 16)
    assert output.top1_at_least == pytest.approx(0.806, abs=1e-3)  # Wilson's, as scipy gives it
    assert compared("features", 0.0).top1_agreement is None
    assert compared("y", 0.0, shape="1,3", offset=[0.0, 300, 9000]).top1_agreement is None


def test_the_highest_point_of_a_wave_is_no_class(save):
    random, time = np.random.default_rng(0), np.arange(200, dtype=np.float32)[None]
    waves = (np.sin(time / random.uniform(5, 9) + random.uniform(0, 6)) for _ in range(16))
    inputs = [{"x": wave, "e": random.standard_normal((1, 200))} for wave in waves]
    original, other = (save(scores("y", "1,200", noise=noise)) for noise in (0.0, 0.005))
    (output,) = npufit.diff(original, other, inputs=inputs, precision="int8").comparisons[0].outputs
    assert (output.agrees, output.task, output.top1_agreement) == (True, "values", None)


@pytest.mark.parametrize(("name", "shape"), [("heatmaps", "1,2,8,8"), ("logits", "1,6,20")])
def test_a_name_adds_a_reading_and_takes_none_away(save, name, shape):
    signature = f"(float[{shape}] x) => (float[{shape}] {name})"
    original = save(make(signature, f"{name} = Identity(x)"))
    # It keeps each peak, and loses all below zero.
    other = save(make(signature, f"{name} = Relu(x)"))
    (output,) = npufit.diff(original, other, precision="int8").comparisons[0].outputs
    assert (output.task != "values", output.measure) == (True, "error over spread")


@pytest.mark.parametrize(
    ("name", "offset", "loud", "classes"),
    [("y", 60.0, 0, 30), ("features", 5.0, 90, 10), ("y", 0.0, 90, 30)],
    ids=["an offset", "a loud channel", "a loud channel before the largest layer"],
)
def test_the_repair_reaches_a_bundle_that_keeps_the_classes(
    save, tmp_path, name, offset, loud, classes
):
    signature = f"(float[1,16,1,1] x) => (float[1,{classes}] {name})"
    body = f"a = Conv(x, w, first) r = Softplus(a) c = Conv(r, v, b) {name} = Flatten(c)"
    v = np.random.default_rng(0).normal(0, 0.15, (classes, 48, 1, 1)).astype(np.float32)
    v[:, 0] *= 0.01
    v -= v.mean(axis=1, keepdims=True) * (np.arange(48) > 0)[:, None, None]
    biases = {"first": np.eye(48, dtype="f")[0] * loud, "b": np.full(classes, offset, "f")}
    path = save(make(signature, body, w=(48, 16, 1, 1), v=v, **biases))
    inputs = [normal_inputs(path, seed) for seed in range(400)]
    result = npufit.build(path, "cpu", tmp_path / "b", precision="int8", inputs=inputs[:100])
    assert (result.comparisons[-1].samples, result.comparisons[-1].screened) == (20, 80)
    with npufit.load(result.bundle) as model:
        kept = [model.run(g)[name].argmax() == run(path, g)[name].argmax() for g in inputs[100:]]
    assert np.mean(kept) >= 0.95


def test_the_last_line_names_a_given_tolerance(save, tmp_path):
    path = save(make("(float[1,8] x) => (float[1,9] y)", "y = MatMul(x, w)", w=(8, 9)))
    inputs = [normal_inputs(path, seed) for seed in range(10)]
    options = {"precision": "int8", "inputs": inputs}
    assert "tolerance" not in headline(npufit.build(path, "cpu", tmp_path / "a", **options))[-60:]
    built = npufit.build(path, "cpu", tmp_path / "b", tolerance=0.3, **options)
    assert "verified within --tolerance 0.3 (" in headline(built)
    assert "within a tolerance of 0.3" in headline(npufit.verify(built.bundle))
    quantized = npufit.quantize(path, inputs, tmp_path / "q.onnx", tolerance=0.3)
    assert headline(quantized).endswith("within --tolerance 0.3.")
