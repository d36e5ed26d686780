import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import npufit
from npufit.remote.cluster import Cluster, Task

from graphs import make, normal_inputs, of, run, small_net

pytestmark = pytest.mark.slow
ENDLESS = """
y = Loop(many, "", x) <body = step (int64 i, bool on, float[4] a) => (bool more, float[4] b) {
    more = Identity(on) b = Sin(a)
}>
"""


def test_each_cell_is_its_single_build(save, tmp_path, cli):
    apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    models = [save(small_net(), "a <b>.onnx", **apart), save(of("y = Relu(x)", (1, 4)), "b.onnx")]
    (tmp_path / "my.toml").write_text('format = 1\ninherits = "cpu"\nname = "mine"\n')
    targets = f"cpu,{tmp_path / 'my.toml'}"
    done = cli("sweep", *models, "--target", targets, "-o", tmp_path / "s", "--json")
    assert (done.status, len(done.json["rows"])) == (0, 4)
    for row in done.json["rows"]:
        feeds = normal_inputs(row["model"])
        got = npufit.run(tmp_path / "s" / row["bundle"], feeds).outputs
        for name, wanted in run(row["model"], feeds).items():
            np.testing.assert_allclose(got[name], wanted, atol=1e-4)
    assert json.loads((tmp_path / "s" / "sweep.json").read_text()) == done.json
    assert "a &lt;b&gt;.onnx" in (tmp_path / "s" / "index.html").read_text()


def test_a_broken_model_a_hang_and_a_missing_toolchain_cost_their_own_cells(
    save, tmp_path, no_toolkit
):
    (broken := tmp_path / "broken.onnx").write_text("no model")
    endless = save(make("(float[4] x) => (float[4] y)", ENDLESS, many=np.array(1 << 60)))
    result = npufit.sweep(
        [broken, endless, save(small_net())], ["cpu", "rk3588"], tmp_path / "s", timeout=15
    )
    assert [row.ok for row in result.rows] == [False] * 4 + [True, False]
    assert "not an ONNX model" in result.rows[0].message
    assert "did not end in 15 s" in result.rows[2].message
    assert "npufit sdk install rknn" in result.rows[5].message


def test_a_second_run_builds_only_what_has_changed(save, tmp_path):
    models = [save(of(f"y = {o}(x)", (1, 4)), f"{o}.onnx") for o in ("Relu", "Abs", "Neg")]
    for model in models:
        np.save(model.with_suffix(".npy"), np.float32([[1, -2, 3, -4]]))
        model.with_suffix(".txt").write_text(f"{model.with_suffix('.npy')}\n")
    options = {"inputs": tmp_path / "{model}.txt", "output": tmp_path / "s"}
    first = npufit.sweep(models, "cpu", **options)
    files = [tmp_path / "s" / row.bundle / "model.onnx" for row in first.rows]
    stamps = [file.stat().st_mtime_ns for file in files]
    np.save(tmp_path / "Abs.npy", np.float32([[5, -6, 7, -8]]))
    files[2].write_bytes(b"damaged")
    assert npufit.sweep(models, "cpu", **options).ok
    assert files[0].stat().st_mtime_ns == stamps[0]
    assert files[1].stat().st_mtime_ns != stamps[1]
    assert npufit.verify(files[2].parent).ok


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"targets": "rk3589"}, "Did you mean"),
        ({"precisions": ["int9"]}, "no precision 'int9'"),
        ({"models": "absent.onnx"}, "does not exist"),
        ({"workers": 0}, "--workers"),
        ({"output": "."}, "an earlier sweep"),
    ],
)
def test_mistakes(save, tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(npufit.NpufitError, match=words):
        npufit.sweep(**{"models": save(small_net()), "targets": "cpu", "output": "s"} | options)


@pytest.fixture
def scheduler(tmp_path):
    """Its address, and what starts a worker. Each is a process in a folder of its own."""

    def start(name, *words):
        (folder := tmp_path / name).mkdir()
        own = {"NPUFIT_CACHE": str(folder / "cache"), "TMPDIR": str(folder)}
        shared = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        command = [sys.executable, "-m", "dask", *words, *shared]
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | own, stderr=subprocess.DEVNULL
        )
        stack.callback(process.wait)
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        file = tmp_path / "scheduler.json"
        scheduler = start("scheduler", "scheduler", "--port", "0", "--scheduler-file", file)
        while not (file.exists() and file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.1)
        address = json.loads(file.read_text())["address"]
        yield address, lambda name, *words: start(name, "worker", address, "--no-nanny", *words)


def documented_options():
    page = (Path(__file__).parents[2] / "docs" / "sweep.md").read_text(encoding="utf-8")
    return re.search(r"^dask worker \S+ ([^#\n]*)", page, re.M)[1].split()


@pytest.fixture
def cluster(scheduler):
    address, start = scheduler
    return address, [start(name, *documented_options()) for name in "ab"]


def test_a_sweep_with_a_paused_worker_has_every_row(save, tmp_path, scheduler, monkeypatch):
    """Python alone takes more than 10 MB, so Dask pauses that worker."""
    from distributed import Client

    address, start = scheduler
    start("small", "--nthreads", "1", "--memory-limit", "10MB")
    models = [save(of(f"y = {operator}(x)", (1, 4))) for operator in ("Relu", "Abs")]
    with Client(address, set_as_default=False) as client:
        while not any(client.run(lambda dask_worker: dask_worker.status.name == "paused").values()):
            time.sleep(0.1)
        with monkeypatch.context() as patch:
            patch.setattr("npufit.remote.cluster._SECONDS_FOR_A_WORKER", 0)
            rows = npufit.sweep(models, "cpu", tmp_path / "s", scheduler=address).rows
        assert ["is paused" in row.message and not row.ok for row in rows] == [True, True]

        start("documented", *documented_options())
        rows = npufit.sweep(models, "cpu", tmp_path / "s", scheduler=address).rows
        assert [row.verified for row in rows] == [True, True]
        limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
        assert [limits[row.worker] for row in rows] == [None, None]


def pause(name):
    from distributed import Status, Worker

    (worker,) = (worker for worker in Worker._instances if worker.address == name)
    worker.loop.add_callback(setattr, worker, "status", Status.paused)
    while worker.status != Status.paused:
        time.sleep(0.01)


def pause_and_go_on():
    from distributed import get_worker

    pause(get_worker().address)
    time.sleep(2.5)  # the cluster looks once a second
    return get_worker().address


def test_a_pause_moves_a_task_that_has_not_started_and_no_other():
    from distributed import Client

    options = {"processes": False, "memory_limit": None, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=1, set_as_default=False, **options) as client:
        first, second = client.sync(client.scheduler.ncores_running)

        def prepare(attempts):
            """It is called between the choice of a worker and the task's start."""
            attempts.append(len(attempts) or pause(first))
            return pause_and_go_on

        task = Task(partial(prepare, attempts := []), "onnxruntime")
        (result,) = Cluster(client, local=True).run([task])
    assert (result.value, len(attempts)) == (second, 2)


def test_a_worker_that_is_killed_midway_loses_nothing(save, tmp_path, cluster, caplog):
    address, workers = cluster

    def kill_one_at_work():
        while workers[0].poll() is None and not [*(tmp_path / "a").glob("npufit-*/given")]:
            time.sleep(0.05)
        workers[0].send_signal(signal.SIGKILL)

    threading.Thread(target=kill_one_at_work, daemon=True).start()
    result = npufit.sweep(
        [save(small_net()) for _ in range(4)], "cpu", tmp_path / "s", scheduler=address
    )
    assert "its task starts again" in caplog.text
    assert "onnxruntime" in caplog.text
    assert [npufit.verify(tmp_path / "s" / row.bundle).ok for row in result.rows] == [True] * 4


@pytest.mark.qualcomm
def test_a_probe_on_workers_is_the_probe_here(tmp_path, cluster):
    for name, address in (("here", None), ("there", cluster[0])):
        npufit.probe(
            "sm8650", tmp_path / f"{name}.toml", operators=["Abs", "Acos"], scheduler=address
        )
    assert (tmp_path / "here.toml").read_text() == (tmp_path / "there.toml").read_text()
