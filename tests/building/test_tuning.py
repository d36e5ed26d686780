"""What `--tune` and `bench` do. How fast anything is belongs to benchmarks/speed.py."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import npufit
from npufit.building.speed.candidate import Candidate
from npufit.building.speed.race import Race
from npufit.building.speed.tuning import Tuner
from npufit.graph.declined import Declined
from npufit.graph.edit import Editor
from npufit.graph.io import load_model, save_model
from npufit.graph.simplifying.simplify import simplify
from npufit.runtime.onnxruntime_executor import open_session
from npufit.transforms.rewrites.attempt import Attempt
from npufit.transforms.rewrites.speed import prelu_by_convolutions

from dice import Dice
from graphs import assert_same, eye_conv, make, normal_inputs, of, operators, run, small_net, unfold
from networks import small_face_net, transformer

slow = pytest.mark.slow


def outcomes(result):
    return {(candidate.engine, candidate.form): candidate for candidate in result.tuning.candidates}


@slow
def test_the_fastest_that_agrees_wins_and_the_bundle_says_why(save, tmp_path):
    result = npufit.build(
        path := save(small_face_net()), "cpu", tmp_path / "b", tune=9.5, threads=1
    )
    tried = outcomes(result)
    assert {("onnxruntime", "untouched"), ("openvino", "untouched")} <= tried.keys()
    assert ("onnxruntime", "PRelu rewritten") in tried
    assert ("onnxruntime", "separate normalisation") not in tried
    assert tried["tvm", "channels last, tuned"].outcome == "not tried: too little time was left"
    (winner,) = [timing for timing in tried.values() if timing.outcome == "chosen"]
    assert winner.seconds == min(timing.seconds for timing in tried.values() if timing.seconds)
    assert json.loads((result.bundle / "tuning.json").read_text())["reason"] == result.tuning.reason
    assert npufit.diff(path, result.bundle).ok


@slow
def test_a_faster_candidate_with_other_answers_loses(save, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "npufit.runtime.openvino_executor.OpenvinoExecutor.run",
        lambda _, x, into: [*map(np.ones_like, into)],
    )
    times = {"openvino": 1.0, "onnxruntime": 2.0}
    monkeypatch.setattr(Tuner, "_turn", lambda _, runner: times[runner.engine.name])
    result = npufit.build(save(small_face_net()), "cpu", tmp_path / "b", tune=2, threads=1)
    assert outcomes(result)["openvino", "untouched"].outcome == "its answers differ"
    assert npufit.verify(result.bundle).comparisons[0].engine == "onnxruntime"


@slow
@pytest.mark.parametrize(
    ("step", "calls", "engine"),
    [("_enter", 0, "onnxruntime"), ("_enter", 1, "onnxruntime"), ("_turn", 5, "openvino")],
)
def test_ctrl_c_writes_the_best_so_far(save, tmp_path, monkeypatch, step, calls, engine):
    times, count = {"openvino": 1.0, "onnxruntime": 1.1}, itertools.count()
    monkeypatch.setattr(Tuner, "_turn", lambda _, runner: times[runner.engine.name])
    usual = getattr(Tuner, step)

    def interrupted(*arguments):
        if next(count) == calls:
            raise KeyboardInterrupt
        return usual(*arguments)

    monkeypatch.setattr(Tuner, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        npufit.build(save(small_net()), "cpu", tmp_path / "b", tune=60, threads=1)
    result = npufit.verify(tmp_path / "b")
    assert (result.verified, result.comparisons[0].engine) == (True, engine)


@slow
def test_tvm_out_of_time_is_not_called_a_refusal(save, tmp_path, monkeypatch):
    monkeypatch.setattr("npufit.building.speed.tuning._FOR_TVM", 1e-3)
    result = npufit.build(save(small_net()), "cpu", tmp_path / "b", tune=100, threads=1)
    assert "give a larger --tune" in outcomes(result)["tvm", "channels last, tuned"].outcome


def test_a_candidate_rests_until_its_threads_stop_spinning(monkeypatch):
    used = iter([0, 0.02, 0.02, 0.04, 0.04, 0.04, "left"])
    monkeypatch.setattr("npufit.building.speed.candidate.time.process_time", lambda: next(used))
    Candidate.rest()
    assert next(used) == "left"


@pytest.mark.parametrize("seed", range(40))
def test_drift_and_bursts_do_not_mislead_a_race(seed):
    random, truth = np.random.default_rng(seed), {"best": 1.0, "near": 1.06, "slow": 1.5, "far": 4}
    pace, burst = 1.0, 0

    def turn(name):
        nonlocal pace, burst
        pace = np.clip(pace * random.lognormal(0, 0.02), 1, 1.5)
        burst = burst - 1 if burst else random.integers(1, 9) * (random.random() < 0.1)
        # The fastest suffers most from a burst, as an engine with pinned threads does.
        return truth[name] * pace * (1 if not burst else 2.5 if name == "best" else 1.6)

    race = Race(turn)
    assert race.run([*truth][::-1], 100)[0] == "best"
    assert sum("far" in labels for labels in race.rounds) <= 12


def test_noisy_rounds_with_a_newcomer_do_not_void_the_quiet_ones_before():
    turns = {"best": [1, 1, 1, *[2.2] * 60], "near": [1.1, 1.1, 1.1, *[2] * 60], "new": [3.1] * 60}
    race = Race(lambda name: turns[name].pop(0))
    race.run(["near", "best"], 0)
    race.rounds += [{name: turns[name].pop(0) for name in turns} for _ in range(3)]
    times = race.times([*turns])
    assert (times["best"], times["near"]) == (1, 1.1)


@pytest.mark.parametrize(("second", "rounds"), [([2, 2, 2], 3), ([0.9, *[1.1, 1.1, 0.9] * 9], 12)])
def test_a_race_goes_past_its_time_only_while_its_rounds_disagree(second, rounds):
    turns = iter(second)
    race = Race(lambda name: 1.0 if name == "first" else next(turns))
    race.run(["first", "second"], 0)
    assert len(race.rounds) == rounds


@slow
def test_a_second_run_goes_on_from_the_records(save, tmp_path, cli):
    path = save(of("y = Conv<group = 2>(x, w)", w=(8, 8, 3, 3)))  # one that TVM itself compiles
    words = ("build", path, "--target", "cpu", "--engine", "tvm", "--threads", 1)
    first, second = (cli(*words, "--tune", n, "-o", tmp_path / "b") for n in (75, 10))
    assert (first.status, second.status) == (0, 0)
    assert ("saved measurements" in first.err, "saved measurements" in second.err) == (False, True)


@slow
@pytest.mark.parametrize("network", [small_face_net, transformer])
def test_whole_networks_in_tvm(save, tmp_path, network):
    result = npufit.build(save(network()), "cpu", tmp_path / "b", engine="tvm")
    assert (result.ok, result.comparisons[-1].engine) == (True, "tvm")
    manifest = result.bundle / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"needs": [', '"needs": ["avx1024",'))
    with pytest.raises(npufit.NpufitError, match="processor with avx1024"):
        npufit.load(result.bundle)


@slow
@pytest.mark.filterwarnings("ignore:model.so is for")
def test_a_library_for_an_arm_board(save, tmp_path):
    if not shutil.which("aarch64-linux-gnu-g++"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no aarch64-linux-gnu-g++ on PATH")
    result = npufit.build(save(small_net()), "aarch64", tmp_path / "b")
    machine = (result.bundle / "model.so").read_bytes()[18:20]
    assert int.from_bytes(machine, "little") == 183  # ELF's number for it
    assert npufit.verify(result.bundle).ok


@slow
def test_bf16_only_when_asked(save, tmp_path):
    path = save(transformer(layers=1))
    plain, short = (
        npufit.build(path, "cpu", tmp_path / "b", engine="openvino", precision=p)
        for p in (None, "bf16")
    )
    assert plain.comparisons[-1].outputs[0].error < 1e-5
    assert short.comparisons[-1].tolerance == 2e-2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine": "openvin"}, "Did you mean 'openvino'"),
        ({"tune": -1}, "--tune is -1"),
        ({"tune": 5, "compiler": False}, "on this machine"),
    ],
)
def test_bad_options(save, tmp_path, options, words):
    with pytest.raises(npufit.NpufitError, match=words):
        npufit.build(save(small_net()), "cpu", tmp_path / "b", **options)


@pytest.mark.parametrize("seed", range(10))
def test_a_strided_copy_is_exact(save, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("npufit.backends.copy.backend._LARGE", 1)
    dice = Dice(seed)
    shape = [*dice.numbers(1, 3, 2), *dice.numbers(50, 60, 2)]
    settings = (
        dice.numbers(9, 14, 2),
        dice.numbers(1, 3, 2),
        dice.numbers(1, 2, 2),
        dice.numbers(0, 2, 2),
    )
    path = save(unfold(shape, *settings) if seed else eye_conv(70, 47, 3))
    result = npufit.build(path, "cpu", tmp_path / "b", threads=dice.number(1, 2))
    assert "copy" in [part.engine for part in result.parts]
    feeds = normal_inputs(path)
    assert np.array_equal(npufit.run(result.bundle, feeds).outputs["y"], run(path, feeds)["y"])


def rewritten(path):
    model = load_model(path).model
    simplify(model)
    attempt = Attempt(Editor(model), model.graph[-1], {})
    attempt.commit([prelu_by_convolutions.write(attempt)])
    return save_model(model, path.with_suffix(".new.onnx"))[-1]


def conv_prelu(shape, slopes, bias=", b"):
    body = f"c = Conv(x, w{bias}) y = PRelu(c, a)"
    return of(body, shape, w=(4, shape[1], *[3] * len(shape[2:])), b=(4,), a=np.float32(slopes))


@pytest.mark.parametrize("seed", range(8))
def test_prelu_as_convolutions_is_equal(save, seed):
    dice = Dice(seed)
    shape = dice.image(dice.number(1, 2))
    slopes = dice.random.uniform(-2, 0.95, (4, *[1] * len(shape[2:])))
    path = save(conv_prelu(shape, slopes, dice.pick(", b", "")))
    assert operators(rewritten(path)) == ["Conv", "Relu", "Conv", "Add"]
    assert_same(path, rewritten(path))


@pytest.mark.parametrize("slopes", [[[[0.1]], [[1.0]], [[0.2]], [[0.3]]], [0.1, 0.2, 0.3, 0.4]])
def test_prelu_stays_with_a_steep_slope_or_one_by_column(save, slopes):
    with pytest.raises(Declined):
        rewritten(save(conv_prelu((1, 2, 6, 6), slopes)))


def test_loading_a_cpu_bundle_imports_neither_onnx_nor_the_command_line(save, tmp_path):
    bundle = npufit.build(save(small_net()), "cpu", tmp_path / "b").bundle
    script = f"import sys, npufit; npufit.load({str(bundle)!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"onnx", "onnx_ir", "npufit.cli", "npufit.results", "rich", "pydantic"} & {*modules}


def test_open_sizes_get_arrays_of_their_own(save, tmp_path):
    model = make("(float[n] x) => (float[n] y)", "y = Neg(x)")
    with npufit.load(npufit.build(save(model), "cpu", tmp_path / "b").bundle) as loaded:
        own = np.zeros(2, "f")
        assert loaded.run({"x": [1, 2]}, out={"y": own})["y"].tolist() == own.tolist() == [-1, -2]
        with pytest.raises(npufit.NpufitError, match=r"shape \[3\]"):
            loaded.run({"x": [1, 2, 3]}, out={"y": own})


@slow
def test_bench_sets_a_bundle_beside_its_original_in_each_engine(save, tmp_path, cli):
    bundle = npufit.build(save(small_net()), "cpu", tmp_path / "b").bundle
    result = cli("bench", bundle, "--seconds", 0.1, "--json").json
    engines = ["onnxruntime", "onnxruntime", "openvino", "tvm"]
    assert [row["engine"] for row in result["results"]] == engines
    for row in result["results"]:
        assert 0 < row["spread_seconds"][0] <= row["median_seconds"] <= row["spread_seconds"][1]
        assert min(row["load_seconds"], row["first_run_seconds"], row["peak_bytes"]) > 0
    assert "Conv" in " ".join(layer["operator"] for layer in result["layers"])


@slow
def test_the_layers_are_timed_as_the_model_was(save, tmp_path, monkeypatch):
    bundle, threads = npufit.build(save(small_net()), "cpu", tmp_path / "b", threads=2).bundle, []
    monkeypatch.setattr(
        "npufit.backends.onnxruntime.backend.open_session",
        lambda *given, **own: threads.append(own["threads"]) or open_session(*given, **own),
    )
    result = npufit.bench(bundle, engine="onnxruntime", threads=1, seconds=0.1)
    assert (threads[-1], result.profiled) == (1, str(bundle))


@pytest.mark.rknn
def test_a_simulators_time_is_never_shown(save, tmp_path):
    bundle = npufit.build(save(small_net()), "rk3588", tmp_path / "b").bundle
    chip, original = npufit.bench(bundle, engine="onnxruntime", seconds=0.1).results
    assert (chip.median_seconds, chip.load_seconds) == (None, None)
    assert "simulated" in chip.note
    assert original.median_seconds


@slow
def test_integers_that_openvino_would_cut_stay_whole(save, tmp_path):
    path = save(make("(int64[2] x) => (int64[2] y)", "y = Add(x, x)"))
    with npufit.load(npufit.build(path, "cpu", tmp_path / "b", engine="openvino").bundle) as model:
        assert model.run({"x": np.array([3, 4], np.longlong)})["y"].tolist() == [6, 8]
        assert model.run({"x": np.array([1 << 40, 0])})["y"].tolist() == [1 << 41, 0]


@slow
def test_tvm_refuses_a_size_that_depends_on_the_data(save, tmp_path):
    model = make("(float[4] x) => (int64[1,n] y)", "y = NonZero(x)")
    (finding,) = npufit.build(save(model), "cpu", tmp_path / "b", engine="tvm").findings
    assert (finding.verdict, finding.fix) == ("refused", "use another --engine")
    assert len(finding.nodes) == 1


@slow
def test_diff_takes_a_step_of_a_quantized_model_for_rounding(save, tmp_path):
    # The input lies on a tie, which the two ways to divide by this scale round apart.
    body = "c = Conv(x, w) q = QuantizeLinear(c, s) y = DequantizeLinear(q, s)"
    path = save(of(body, (1, 1, 16, 16), w=np.ones((1, 1, 1, 1), "f"), s=np.array(0.07, "f")))
    inputs = [{"x": np.float32(np.arange(0.5, 256) * 0.07).reshape(1, 1, 16, 16)}]
    bundle = npufit.build(path, "cpu", tmp_path / "b", engine="tvm", inputs=inputs).bundle
    result = npufit.diff(path, bundle, inputs=inputs)
    assert (result.ok, result.comparisons[0].outputs[0].error > 0) == (True, True)


@slow
def test_a_loser_keeps_its_own_time_when_the_machine_slows_down(save, tmp_path, monkeypatch):
    pace, check = [1.0], Tuner._check_against_untouched
    times = {"openvino, untouched": 1.0, "openvino, PRelu rewritten": 1.6}
    monkeypatch.setattr(Tuner, "_turn", lambda _, e: pace[-1] * times.get(e.engine.label, 2.0))
    monkeypatch.setattr(Tuner, "_check_against_untouched", lambda *a: pace.append(5) or check(*a))
    tried = outcomes(npufit.build(save(small_face_net()), "cpu", tmp_path / "b", tune=9.5))
    ratio = tried["openvino", "PRelu rewritten"].seconds / tried["openvino", "untouched"].seconds
    assert ratio == pytest.approx(1.6)


def attention(guard):
    body = f"""t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) p = Softmax(s) {guard}
               y = MatMul(g, x)"""
    return of(body, (2, 6, 8), zero=0.0)


@slow
@pytest.mark.parametrize("disabled", [[], ["NF579", "NF580"]])
@pytest.mark.parametrize("guard", ["n = IsNaN(p) g = Where(n, zero, p)", "g = Relu(p)"])
def test_attention_races_without_its_check_for_nan(save, tmp_path, monkeypatch, guard, disabled):
    monkeypatch.setattr(Tuner, "_turn", lambda _, runner: 1 / len(runner.engine.form))
    path, fires = save(attention(guard)), "IsNaN" in guard and not disabled
    result = npufit.build(path, "cpu", tmp_path / "b", tune=9.5, disable_rules=disabled)
    assert (("openvino", "plain attention") in outcomes(result)) == fires
    assert (result.verified, [r.code for r in result.rewrites]) == (True, ["NF580"] * fires)
    assert result.tuning.candidates[0].form.endswith("separate normalisation")
