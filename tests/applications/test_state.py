"""`--state`: streams, and their verification over many steps."""

import numpy as np
import onnx
import pytest

import npufit
from npufit.analysis.state import likely_state
from npufit.graph.io import load_model
from npufit.importing.source import open_source
from npufit.options import Options, ReferenceOptions
from npufit.profiles.load import load_profile
from npufit.reference.streams import stream_references
from npufit.runtime.stream import StateStream
from npufit.verdict.meaning import Meaning

from graphs import cell, make, run

STATE = {"h": "h_out"}


def steps(count, seed=5, width=16):
    return np.random.default_rng(seed).standard_normal((count, 1, width)).astype(np.float32)


def by_hand(path, xs, h=None):
    h, ys = np.zeros((1, 32), np.float32) if h is None else h, []
    for x in xs:
        y, h = run(path, {"x": x, "h": h}).values()
        ys.append(y)
    return np.stack(ys)


@pytest.fixture
def built(save, tmp_path):
    path = save(cell())
    return path, npufit.build(path, "cpu", tmp_path / "b", state=STATE, inputs={"x": steps(32)})


def test_two_streams_do_not_disturb_each_other(built):
    path, result = built
    last = result.comparisons[-1]
    assert (result.verified, last.streamed, last.samples) == (True, True, 32)
    first, second = steps(6, seed=1), steps(6, seed=2)
    with npufit.load(result.bundle) as model:
        one, other = model.stream(), model.stream()
        got = [(one.run({"x": a}), other.run({"x": b})) for a, b in zip(first, second, strict=True)]
        one.reset()
        again = one.run({"x": first[0]})
    assert list(again) == ["y"]
    np.testing.assert_array_equal(again["y"], got[0][0]["y"])
    for side, xs in enumerate((first, second)):
        np.testing.assert_allclose([step[side]["y"] for step in got], by_hand(path, xs), atol=1e-5)


def test_run_and_verify_take_the_samples_as_steps(built, cli, tmp_path):
    (path, result), xs, h = built, steps(5), np.full((1, 32), 0.5, np.float32)
    np.savez(tmp_path / "in.npz", x=xs, h=h)
    assert (
        cli("run", result.bundle, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "o.npz").status
        == 0
    )
    np.testing.assert_allclose(np.load(tmp_path / "o.npz")["y"], by_hand(path, xs, h), atol=1e-5)
    assert "32 steps, each side on its own state" in cli("verify", result.bundle).out


def test_verify_sees_a_state_that_is_lost(built, monkeypatch):
    def forgetful(self, inputs, run=StateStream.run):
        self.reset()
        return run(self, inputs)

    monkeypatch.setattr(StateStream, "run", forgetful)
    assert not npufit.verify(built[1].bundle).ok


@pytest.mark.slow
def test_the_first_state_comes_from_the_inputs(save, tmp_path):
    path, xs, h = save(cell()), steps(3), np.full((1, 32), -0.5, np.float32)
    result = npufit.build(path, "cpu", tmp_path / "b", state=STATE, inputs={"x": xs, "h": h})
    assert any("too few steps" in notice for notice in result.notices)
    with npufit.load(result.bundle) as model:
        np.testing.assert_allclose(
            model.stream().run({"x": xs[0]})["y"], by_hand(path, xs, h)[0], atol=1e-5
        )


@pytest.mark.slow
def test_a_cell_whose_only_output_is_its_state(save, tmp_path):
    path = save(make("(float[1,4] x, float[1,4] h) => (float[1,4] total)", "total = Add(x, h)"))
    bundle = npufit.build(path, "cpu", tmp_path / "b", state={"h": "total"}).bundle
    with npufit.load(bundle) as model:
        stream = model.stream()
        stream.run({"x": np.ones((1, 4))})["total"][:] = 50
        assert stream.run({"x": np.ones((1, 4))})["total"].tolist() == [[2] * 4]


@pytest.mark.slow
def test_int8_is_calibrated_on_the_states_that_occur(save, tmp_path):
    """The first state is zero, and the later ones are far larger than any input."""
    model = make(
        "(float[1,16] x, float[1,16] h) => (float[1,8] y, float[1,16] h_out)",
        "a = MatMul(h, u) h_out = Add(a, x) y = MatMul(h_out, v)",
        u=np.eye(16, dtype=np.float32) * 0.8,
        v=(16, 8),
    )
    inputs = {"x": steps(100) + 1}
    result = npufit.build(
        save(model), "cpu", tmp_path / "b", state=STATE, inputs=inputs, precision="int8"
    )
    assert (result.verified, result.int8.calibration_samples) == (True, 100)
    assert result.comparisons[-1].samples == 100


@pytest.mark.rknn
def test_a_stream_on_the_npu(save, tmp_path):
    path, xs = save(cell()), steps(20)
    result = npufit.build(path, "rk3588", tmp_path / "b", state=STATE)
    assert (result.verified, result.comparisons[-1].samples) == (True, 128)
    got = npufit.run(result.bundle, {"x": xs}).outputs["y"]
    np.testing.assert_allclose(got, by_hand(path, xs), atol=0.03)


@pytest.mark.rknn
def test_a_state_that_drifts_though_its_single_calls_agree_is_kept_in_float32(save, tmp_path):
    """In fp16 the decay is 1, so the state never fades."""
    model = make(
        "(float[1,16] x, float[1,16] h) => (float[1,16] y, float[1,16] h_out)",
        "a = Mul(h, decay) b = Mul(x, gain) h_out = Add(a, b) y = Relu(h_out)",
        decay=np.full((1, 16), 0.9998, np.float32),
        gain=np.full((1, 16), 1e-3, np.float32),
    )
    path, h = save(model), np.linspace(0.1, 1, 16, dtype=np.float32)[None]
    assert npufit.build(
        path, "rk3588", tmp_path / "b", inputs={"x": steps(4), "h": h} | {"h": h[None].repeat(4, 0)}
    ).verified
    result = npufit.build(
        path, "rk3588", tmp_path / "c", state=STATE, inputs={"x": steps(1000), "h": h}
    )
    assert (result.verified, result.comparisons[-1].samples) == (True, 1000)
    assert "cannot carry the state 'h'" in result.findings[0].message


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["h=y"], "cannot be input 'h'"),
        (["h_out=h"], "Give --state h=h_out"),
        (["hh=h_out"], "no input 'hh'"),
        (["h=out"], "no output 'out'"),
        (["h"], "INPUT=OUTPUT"),
        (["h=h_out", "--tune", "5"], "--tune does not work with --state"),
    ],
)
def test_a_wrong_pair(cli, save, tmp_path, words, says):
    outcome = cli("build", save(cell()), "--target", "cpu", "-o", tmp_path / "b", "--state", *words)
    assert (outcome.status, says in outcome.err) == (2, True)


@pytest.mark.parametrize(
    ("before", "after", "plain"),
    [
        ("state", "stateN", True),
        ("h0", "hn", True),
        ("cache_in_2", "cache_out_2", True),
        ("memory", "new_memory", True),
        ("cache_1", "new_cache_2", False),
        ("left", "depth", False),
    ],
)
def test_plain_pairs_are_found(save, before, after, plain):
    model = cell()
    model = onnx.parser.parse_model(
        onnx.printer.to_text(model)
        .replace("h_out", after)
        .replace("] h)", f"] {before})")
        .replace("(h,", f"({before},")
    )
    assert likely_state(load_model(save(model)).model.graph) == ({before: after} if plain else {})


def test_open_sizes_and_samples_without_the_state_suggest_the_pair(save, tmp_path):
    signature = "(float[1,?] x, float[2,?,16] h) => (float[1,?] y, float[2,?,16] h_out)"
    path = save(make(signature, "y = Neg(x) h_out = Tanh(h)"))
    with pytest.raises(
        npufit.NpufitError, match=r"with --state h=h_out\. .* --shape x=1,N --shape h=2,N,16"
    ):
        npufit.check(path, "rk3588")
    with pytest.raises(npufit.NpufitError, match=r"'h' is missing.*--constant.*--state h=h_out"):
        npufit.build(path, "cpu", tmp_path / "b", inputs={"x": np.ones((1, 4), "f")})


def test_a_build_suggests_the_pair(save, tmp_path):
    notices = npufit.build(save(cell()), "cpu", tmp_path / "b").notices
    assert any("--state h=h_out" in notice for notice in notices)


@pytest.mark.slow
@pytest.mark.parametrize(("shapes", "batch"), [({}, 1), ({"x": [3, 16]}, 3)])
def test_an_open_size_of_a_state_is_the_batch(save, tmp_path, shapes, batch):
    model = make(
        "(float[?,16] x, float[2,?,16] h) => (float[?,16] y, float[2,?,16] h_out)",
        "a = Add(h, x) h_out = Tanh(a) y = ReduceSum<keepdims = 0>(h_out, first)",
        first=[0],
    )
    result = npufit.build(save(model), "cpu", tmp_path / "b", state=STATE, shapes=shapes)
    with npufit.load(result.bundle) as loaded:
        assert [spec.shape for spec in loaded.inputs] == [(batch, 16), (2, batch, 16)]


@pytest.mark.parametrize(("second", "says"), [("h=y", "named twice"), ("x=h_out", "'h_out' twice")])
def test_a_state_that_is_named_twice(cli, save, tmp_path, second, says):
    words = ["--target", "cpu", "--state", "h=h_out", "--state", second, "-o", tmp_path / "b"]
    outcome = cli("build", save(cell()), *words)
    assert (outcome.status, says in outcome.err) == (2, True)


def test_a_state_is_never_read_as_classes(save):
    """Its largest value changes places freely, and no user sees that."""
    model = make(
        "(float[1,16] x, float[1,16] h) => (float[1,8] y, float[1,16] h_out)",
        "a = MatMul(h, u) s = Add(a, x) h_out = Softmax(s) y = MatMul(s, v)",
        u=(16, 16),
        v=(16, 8),
    )
    source = open_source(save(model), load_profile("cpu"), Options())
    calls, _ = stream_references(source, STATE, ReferenceOptions(inputs={"x": steps(32)}))
    assert calls.meanings["h_out"] == Meaning()
