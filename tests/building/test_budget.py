"""The search under a time budget and Ctrl-C. A clock that the test moves makes tries slow."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import npufit
from npufit import budget
from npufit.backends.worker import time_limit
from npufit.building import repairs
from npufit.building.search.builder import Builder
from npufit.building.search.quantizer import Quantizer

from graphs import normal_inputs, of, small_net


@pytest.fixture
def network(save):
    path = save(of("a = Conv(x, w) r = Relu(a) y = Conv(r, w)", w=(16, 16, 1, 1)))
    return path, [normal_inputs(path, seed) for seed in range(10)]


@pytest.fixture
def each_try(monkeypatch):
    """Calls a function with the number of each try, and adds what it returns to the clock."""
    now, build, numbers = [0.0], Builder.build, itertools.count(1)
    monkeypatch.setattr(
        budget, "time", SimpleNamespace(monotonic=lambda: now[0] + 1e-6 * next(ticks))
    )
    ticks = itertools.count()

    def each_try(function):
        def slow(builder, plan):
            now[0] += function(next(numbers))
            return build(builder, plan)

        monkeypatch.setattr(Builder, "build", slow)

    return each_try


def test_at_the_budget_the_best_so_far_is_written(network, each_try, tmp_path):
    each_try(lambda _: 100)
    result = npufit.quantize(*network, tmp_path / "q.onnx", budget=30)
    assert result.ok
    assert len(result.int8.tried) == 1
    assert any("stopped at its budget of 30 s" in notice for notice in result.notices)


def test_over_the_budget_it_blames_layers_and_a_second_run_goes_on(network, each_try, tmp_path):
    each_try(lambda _: 20)
    first, second = (
        npufit.quantize(*network, tmp_path / "q.onnx", budget=45, tolerance=1e-5) for _ in "12"
    )
    (blame,) = first.findings
    assert not first.ok
    assert blame.nodes
    assert len(first.int8.tried) == 2
    assert any("continued where an earlier run had stopped" in notice for notice in second.notices)
    assert {*second.int8.tried} - {*first.int8.tried}


def test_a_second_run_tries_a_new_plan_however_slow_the_first_is(network, each_try, tmp_path):
    each_try(lambda _: 100)
    runs = [npufit.quantize(*network, tmp_path / "q.onnx", budget=30, tolerance=1e-5) for _ in "12"]
    assert [len(run.int8.tried) for run in runs] == [1, 2]


def test_a_second_plan_starts_only_if_it_should_end_in_time(
    network, each_try, tmp_path, monkeypatch
):
    each_try(lambda _: 25)
    monkeypatch.setattr(Builder, "own_seconds", property(lambda _: 20, lambda *_: None), False)
    runs = [npufit.quantize(*network, tmp_path / "q.onnx", budget=30, tolerance=1e-5) for _ in "12"]
    assert [len(run.int8.tried) for run in runs] == [1, 2]


@pytest.mark.parametrize(("seconds", "tries"), [(5, 2), (10, 1)])
def test_a_build_keeps_time_to_finish_its_bundle(
    network, each_try, tmp_path, monkeypatch, seconds, tries
):
    each_try(lambda _: 15)
    monkeypatch.setattr(Builder, "own_seconds", property(lambda _: seconds, lambda *_: None), False)
    options = {"inputs": network[1], "precision": "int8", "budget": 30}
    assert len(npufit.build(network[0], "cpu", tmp_path / "b", **options).int8.tried) == tries


def test_the_default_budget_follows_a_slow_first_build(network, each_try, tmp_path):
    each_try(lambda _: 1000)
    assert len(npufit.quantize(*network, tmp_path / "q.onnx").int8.tried) == 2


@pytest.mark.parametrize(("at", "verified"), [(1, []), (2, [True])])
def test_ctrl_c_writes_a_verified_result_if_there_is_one(network, each_try, tmp_path, at, verified):
    def interrupt(number):
        if number == at:
            raise KeyboardInterrupt
        return 0

    each_try(interrupt)
    with pytest.raises(KeyboardInterrupt):
        npufit.build(network[0], "cpu", tmp_path / "b", inputs=network[1], precision="int8")
    assert [npufit.verify(bundle).verified for bundle in tmp_path.glob("b")] == verified


def test_it_shows_the_try_the_best_and_the_time_left(network, caplog, tmp_path):
    caplog.set_level("INFO", "npufit")
    npufit.quantize(*network, tmp_path / "q.onnx")
    assert "trying int8 with ranges by their effect (best so far: it agrees; " in caplog.text


@pytest.mark.parametrize("seconds", ["0", "-1", "nan"])
def test_a_budget_is_a_time(network, cli, tmp_path, seconds):
    outcome = cli(
        "fix", network[0], "--target", "cpu", "-o", tmp_path / "f.onnx", f"--budget={seconds}"
    )
    assert outcome.status == 2
    assert "number of seconds" in outcome.err


def test_a_compile_has_time_by_the_size_and_by_those_seen(monkeypatch):
    monkeypatch.delenv("NPUFIT_TIMEOUT", raising=False)
    with budget.Budget().running() as clock:
        clock.expect(nodes=10, weight_bytes=0)
        assert time_limit() == 140
        clock.expect(nodes=200, weight_bytes=100_000_000)
        assert time_limit() == 1520
        clock.longest_call = 50
        clock.after_success()
        assert time_limit() == 500
        monkeypatch.setenv("NPUFIT_TIMEOUT", "7")
        assert time_limit() == 7


def test_a_small_budget_shortens_the_wait_for_a_hang(monkeypatch):
    monkeypatch.delenv("NPUFIT_TIMEOUT", raising=False)
    for given, limit in ((10, 50), (100, 100), (1000, 140)):
        with budget.Budget(given).running() as clock:
            clock.expect(nodes=10, weight_bytes=0)
            assert time_limit() == limit


def test_a_hang_earns_no_larger_budget(network, each_try, tmp_path, monkeypatch):
    monkeypatch.delenv("NPUFIT_TIMEOUT", raising=False)
    limits, budgets = [], []

    def hang(_):
        limits.append(time_limit())
        budgets.append(budget.current().seconds)
        budget.current().after_hang(limits[-1])
        return limits[-1] + 200

    each_try(hang)
    npufit.quantize(*network, tmp_path / "q.onnx")
    assert limits[1] == pytest.approx(limits[0] - 90)
    assert budgets[1] == pytest.approx(8 * 200)


def test_a_new_repair_is_one_file(network, tmp_path, monkeypatch):
    (tmp_path / "own_repair.py").write_text(
        "from dataclasses import replace\n"
        "from npufit.building.search.search import Repair\n"
        "def propose(search, trial):\n"
        "    options = {'session.disable_prepacking': '1'}\n"
        "    yield 'my way', replace(trial.plan, vendor_options=options)\n"
        "REPAIR = Repair(5, propose)\n"
    )
    monkeypatch.setattr(repairs, "__path__", [*repairs.__path__, str(tmp_path)])
    bundle = npufit.build(network[0], "cpu", tmp_path / "b").bundle
    assert "session.disable_prepacking" in (bundle / "manifest.json").read_text()


@pytest.mark.rknn
def test_a_build_is_made_again_only_if_something_has_changed(save, tmp_path):
    path, samples, bundle = save(small_net()), tmp_path / "samples", tmp_path / "b"
    samples.mkdir()
    np.savez(samples / "0.npz", **normal_inputs(path))

    def is_skipped(**options):
        result = npufit.build(path, "rk3588", bundle, inputs=samples, **options)
        assert result.verified
        assert result.comparisons[-1].outputs[0].name == "y"
        return "nothing has changed" in result.notices[-1] if result.notices else False

    assert (is_skipped(), is_skipped()) == (False, True)
    changes = [
        lambda: np.savez(samples / "1.npz", **normal_inputs(path, 1)),
        lambda: (bundle / "model.rknn").write_bytes(b"other"),
        lambda: save(of("y = Relu(x)", (1, 3, 8, 8)), path.name),
    ]
    for change in changes:
        change()
        assert not is_skipped()
    assert not is_skipped(strict=True)


def test_no_repair_is_asked_once_the_time_is_over(network, each_try, tmp_path, monkeypatch):
    each_try(lambda _: 100)
    monkeypatch.setattr(Quantizer, "mixing", property(lambda _: pytest.fail("it ran the model")))
    result = npufit.quantize(*network, tmp_path / "q.onnx", budget=30, tolerance=1e-5)
    assert result.findings[0].nodes
