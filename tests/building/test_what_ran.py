"""A bundle is verified only if it was executed as it ships, on samples that can show a fault."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import npufit
from npufit.building.bundle import publishing
from npufit.building.search import builder
from npufit.graph.io import load_model

from graphs import make, normal_inputs, of, small_net, uniform_inputs


def test_a_cpu_bundle_is_executed_as_it_ships(save, cli, tmp_path):
    words = ("build", save(small_net()), "--target", "cpu", "-o", tmp_path / "b")
    result = cli(*words, "--json").json
    assert result["verified"]
    assert [comparison["ran"] for comparison in result["comparisons"]] == ["stand-in", "binary"]
    assert "verified (the shipped file ran in onnxruntime)" in cli(*words).out


def test_without_a_compiler_it_is_not_verified(save, cli, tmp_path):
    words = (
        "build",
        save(small_net()),
        "--target",
        "rk3588",
        "-o",
        tmp_path / "b",
        "--no-compiler",
    )
    outcome = cli(*words)
    assert outcome.status == 0
    assert "not verified" in outcome.out
    assert not npufit.verify(tmp_path / "b").verified


@pytest.fixture
def swapped(monkeypatch):
    """Puts another file in a part's place, between the compile and the last comparison."""

    def swapped(file):
        finish = publishing.finish

        def with_the_other(folder, *rest):
            shutil.copy(file, folder / file.name)
            return finish(folder, *rest)

        monkeypatch.setattr(publishing, "finish", with_the_other)

    return swapped


@pytest.mark.parametrize(
    ("target", "file"),
    [("cpu", "model.onnx"), pytest.param("x5", "model.bin", marks=pytest.mark.horizon)],
)
def test_the_binary_of_another_model_fails_the_build(save, swapped, tmp_path, target, file):
    ours, theirs = (save(of("y = Conv(x, w)", w=(8, 16, 1, 1), seed=seed)) for seed in (0, 1))
    inputs = [normal_inputs(ours, seed) for seed in range(3)]
    other = npufit.build(theirs, target, tmp_path / "other", inputs=inputs)
    assert other.verified
    assert other.comparisons[-1].ran == "binary"
    assert npufit.verify(other.bundle).comparisons[0].ran == "binary"
    swapped(other.bundle / file)
    result = npufit.build(ours, target, tmp_path / "b", inputs=inputs)
    last = result.comparisons[-1]
    assert (result.ok, result.verified, last.ran, last.agrees) == (False, False, "binary", False)
    assert not (tmp_path / "b").exists()


@pytest.mark.rknn
@pytest.mark.parametrize(
    "options",
    [{}, {"remove_weight": True}, {"remove_reshape": True}, {"dynamic_input": [[[1, 3, 8, 8]]]}],
)
def test_what_rockchip_exports_must_be_what_it_simulates(save, tmp_path, options):
    result = npufit.build(save(small_net()), "rk3588", tmp_path / "b", vendor_options=options)
    assert result.ok
    assert result.verified == (not options)
    assert result.comparisons[-1].ran == ("stand-in" if options else "simulator")
    assert all(name in result.unverified_because for name in options)


def test_a_wide_tolerance_does_not_loosen_the_fitted_model(save, tmp_path, monkeypatch):
    path, fit = save(of("y = Mul(x, k)", k=1.0)), builder.fit
    wrong = load_model(save(of("y = Mul(x, k)", k=1.05))).model
    monkeypatch.setattr(builder, "fit", lambda *given: replace(fit(*given), model=wrong))
    result = npufit.build(path, "cpu", tmp_path / "b", tolerance=0.5)
    assert not result.ok
    assert result.comparisons[0].subject == "fitted"
    assert not result.comparisons[0].agrees


@pytest.mark.parametrize("others", [0, 2])
def test_the_stored_sample_is_not_all_zeros(save, tmp_path, others):
    path = save(small_net())
    inputs = [{"x": np.zeros((1, 3, 8, 8), "f")}, *(normal_inputs(path, n) for n in range(others))]
    assert npufit.build(path, "cpu", tmp_path / "b", inputs=inputs).verified
    assert np.load(tmp_path / "b/sample.npz")["x"].std() > 0.5


def test_the_stored_sample_is_the_hardest(save, tmp_path):
    path = save(small_net())
    inputs = [{"x": normal_inputs(path, seed)["x"] * size} for seed, size in enumerate((1, 0.4, 1))]
    npufit.build(path, "cpu", tmp_path / "b", inputs=inputs, precision="int8")
    np.testing.assert_array_equal(np.load(tmp_path / "b/sample.npz")["x"], inputs[1]["x"])
    assert npufit.verify(tmp_path / "b").ok


def test_constant_answers_verify_nothing(save, tmp_path):
    result = npufit.build(save(of("y = Mul(x, k)", k=0.0)), "cpu", tmp_path / "b")
    assert (result.ok, result.verified) == (True, False)


@pytest.mark.parametrize(
    ("declared", "condition"),
    [
        ("bool flag", "c = Identity(flag)"),
        ("bool[1] flag", "c = Not(flag)"),
        ("int64 flag", "c = Equal(flag, rate)"),
        ("int64[1] flag", "c = Greater(flag, rate)"),
        ("int64 flag", "c = Cast<to = 9>(flag)"),
    ],
)
@pytest.mark.parametrize("branch", ["x", "n"])
def test_seeded_samples_try_both_sides_of_a_flag(save, declared, condition, branch):
    def switch(last):
        signature = f"(float[1,8] x, {declared}) => (float[1,8] y)"
        return save(make(signature, f"{condition} n = Neg(x) y = {last}", rate=16000))

    assert (
        not npufit.diff(switch("Where(c, x, n)"), switch(f"Identity({branch})"))
        .comparisons[0]
        .agrees
    )


def test_a_flag_that_divides_is_never_zero(save, tmp_path):
    body = "q = Div(ten, n) f = Cast<to = 1>(q) y = Mul(x, f)"
    path = save(make("(float[1,8] x, int64 n) => (float[1,8] y)", body, ten=10))
    assert npufit.build(path, "cpu", tmp_path / "b").comparisons[-1].samples > 3


def test_diff_names_a_flag_that_never_varies(save):
    path = save(make("(float[1,8] x, bool c) => (float[1,8] y)", "n = Neg(x) y = Where(c, x, n)"))
    inputs = {"x": np.arange(8, dtype="f")[None], "c": np.array(True)}
    notices = npufit.diff(path, path, inputs=inputs).notices
    assert any("'c' is the same in every sample" in notice for notice in notices)


@pytest.mark.parametrize(
    ("symbol", "body", "batch"),
    [
        ("N", "y = Softmax<axis = 1>(x)", True),
        ("batch", "y = Softmax<axis = 0>(x)", True),
        ("N", "y = Softmax<axis = 0>(x)", False),
        ("N", "y = CumSum(x, first)", False),
        ("seq_len", "y = Relu(x)", False),
    ],
)
def test_only_a_batch_is_pinned_to_one(save, cli, tmp_path, symbol, body, batch):
    path = save(make(f"(float[{symbol},8] x) => (float[{symbol},8] y)", body, first=0))
    outcome = cli("fix", path, "--target", "rk3588", "--no-compiler", "-o", tmp_path / "f.onnx")
    assert (outcome.status == 2 and "--shape x=N,8" in outcome.err) != batch
    npufit.build(path, "cpu", tmp_path / "b")
    assert len(np.load(tmp_path / "b/sample.npz")["x"]) == (1 if batch else 64)


@pytest.mark.rknn
def test_an_input_that_fp16_cannot_hold_is_not_verified(save, tmp_path):
    model = of("d = Sub(x, offset) y = Conv(d, w)", w=(16, 16, 1, 1), offset=30000.0)
    feeds = [uniform_inputs(model, 29998, 30002, seed) for seed in range(3)]
    result = npufit.build(save(model), "rk3588", tmp_path / "b", inputs=feeds, repair=False)
    assert (result.verified, result.bundle) == (False, None)
