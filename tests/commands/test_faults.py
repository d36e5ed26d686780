"""Kills, hangs, a full disk and two builds at once, with real processes."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import npufit
from npufit.files import replace_folder

from graphs import normal_inputs, of, shuffled, small_net
from watching import contents, soon

pytestmark = pytest.mark.slow


@pytest.fixture
def earlier(save, tmp_path):
    """A bundle, which with the model must come through the test unchanged."""
    (tmp_path / "work").mkdir()
    save(shuffled(), "work/model.onnx")
    bundle = npufit.build(save(small_net()), "cpu", tmp_path / "work" / "bundle").bundle
    model, before = bundle.with_name("model.onnx").read_bytes(), contents(bundle)
    yield bundle
    assert (bundle.with_name("model.onnx").read_bytes(), contents(bundle)) == (model, before)


@pytest.fixture
def start(earlier, tmp_path):
    """Starts a build. Each process that it makes has the test's folder as its TMPDIR."""
    (tmp_path / "scratch").mkdir()

    def start(target="rk3588", output="bundle", limit=None, **variables):
        words = ["build", "model.onnx", "--target", target, "-o", output, "--json"]
        return subprocess.Popen(
            [sys.executable, "-m", "npufit", *words],
            cwd=earlier.parent,
            env=os.environ | {"TMPDIR": str(tmp_path / "scratch")} | variables,
            stdout=subprocess.PIPE,
            preexec_fn=limit,
        )

    yield start
    assert soon(lambda: not processes(tmp_path))


def processes(tmp_path):
    """Each one's working folder."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"TMPDIR={tmp_path}/scratch".encode() in (entry / "environ").read_bytes():
                found[int(entry.name)] = (entry / "cwd").readlink()
    return found


def jobs(tmp_path):
    return [pid for pid, folder in processes(tmp_path).items() if "npufit-job-" in folder.name]


def signal_each_job(build, tmp_path, number):
    while build.poll() is None:
        for pid in jobs(tmp_path):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
        time.sleep(0.02)
    return build.returncode, json.loads(build.communicate()[0])


@pytest.mark.rknn
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_build_that_is_killed(start, earlier, tmp_path, number):
    # A shell's background jobs ignore SIGINT, and their children inherit that.
    with start(limit=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as build:
        assert soon(lambda: jobs(tmp_path), seconds=120)
        build.send_signal(number)
        build.communicate()
    assert build.returncode == (-number if number == signal.SIGKILL else 130)
    if number != signal.SIGKILL:
        assert sorted(path.name for path in earlier.parent.iterdir()) == ["bundle", "model.onnx"]
        assert not any((tmp_path / "scratch").glob("npufit-*"))


@pytest.mark.rknn
@pytest.mark.parametrize(
    ("number", "seconds", "says"),
    [
        (signal.SIGKILL, "60", "SIGKILL.*memory runs out"),
        # A job that is stopped as it forks is given 20 s.
        (signal.SIGSTOP, "1", "no answer in (1|20) s"),
    ],
)
def test_a_worker_that_is_killed_or_hangs(start, tmp_path, number, seconds, says):
    status, result = signal_each_job(start(NPUFIT_TIMEOUT=seconds), tmp_path, number)
    assert status == 1
    assert re.search(says, str(result))


@pytest.mark.rknn
def test_a_compiler_that_hangs_is_not_said_to_refuse(cli, save, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFIT_TIMEOUT", "0.001")
    monkeypatch.setenv("NPUFIT_CACHE", str(tmp_path / "cache"))
    outcome = cli("build", save(of("y = Relu(x)")), "--target", "rk3588", "-o", tmp_path / "b")
    assert (outcome.status, "the compiler did not finish" in outcome.out) == (1, True)


@pytest.mark.horizon
def test_a_build_leaves_no_temporary_file(save, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    np.savez(tmp_path / "in.npz", **normal_inputs(path := save(small_net())))
    words = ["build", path, "--target", "j5", "--inputs", "in.npz", "-o", "bundle"]
    variables = os.environ | {"TMPDIR": str(scratch), "NPUFIT_CACHE": str(tmp_path / "cache")}
    subprocess.check_call([sys.executable, "-m", "npufit", *words], cwd=tmp_path, env=variables)
    assert list(scratch.iterdir()) == []


def test_a_disk_that_takes_no_more(start, earlier):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    with start("cpu", limit=limit) as build:
        assert "Make room" in json.loads(build.communicate()[0])["error"]
    assert build.returncode == 2
    assert sorted(path.name for path in earlier.parent.iterdir()) == ["bundle", "model.onnx"]


@pytest.mark.rknn
def test_a_disk_that_fills_under_the_compiler(cli, earlier, monkeypatch):
    usage = shutil.disk_usage(earlier)._replace(free=0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    outcome = cli("build", earlier.with_name("model.onnx"), "--target", "rk3588", "-o", earlier)
    assert (outcome.status, "Make room" in outcome.err) == (2, True)


@pytest.mark.rknn
def test_two_builds_share_a_cache(start, earlier):
    for build in [start(output=name) for name in "ab"]:
        assert json.loads(build.communicate()[0])["ok"]
    entries = Path(os.environ["NPUFIT_CACHE"], "compiles").iterdir()
    assert {len(entry.name) for entry in entries} == {64}  # hashes, and nothing half written
    assert all(npufit.verify(earlier.with_name(name)).ok for name in "ab")


@pytest.mark.parametrize("in_one_step", [True, False])
def test_a_folder_is_replaced_on_any_file_system(tmp_path, monkeypatch, in_one_step):
    for name in ("stage/new", "out"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").write_text(name)
    if in_one_step:
        monkeypatch.delattr(Path, "rename")
    else:
        monkeypatch.setattr("npufit.files._exchange", lambda *_: False)
    replace_folder(tmp_path / "stage/new", tmp_path / "out")
    assert (tmp_path / "out" / "file").read_text() == "stage/new"
