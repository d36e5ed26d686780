"""What a cached result depends on, and what is never cached."""

import os
import shutil
import signal
import sys
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from npufit.backends import cache
from npufit.backends.protocol import refusal
from npufit.backends.worker import Worker, WorkerDied
from npufit.probing.case import Data, alone, case
from npufit.probing.trials import NoVerdict, Trials
from npufit.runtime.manifest import Settings

RELU = alone(case("Relu", Data()))
SCRIPT = """
import os, time
class Job:
    def build(self, signal):
        os.kill(os.getpid(), signal) if signal else time.sleep(600)
JOB = Job
"""


class DyingCompiler:
    """Ends by this signal. Without one, it hangs."""

    toolchain, workaround = "dying", ()

    def __init__(self, folder, signal):
        self.script, self.signal, self.builds = folder / "job.py", signal, 0
        self.script.write_text(SCRIPT)

    def compile(self, request):
        self.builds += 1
        job = Worker(Path(sys.executable), self.script, request.trial_seconds)
        with closing(job), suppress(WorkerDied):
            job.call("build", signal=self.signal)
        return replace(refusal("the compiler died"), workaround=dict(self.workaround))

    def probe(self, toolkit="1.0"):
        return Trials(self, Settings("chip", "fp16", toolkit), None).run(RELU).runs


@pytest.fixture
def update_npufit(tmp_path, monkeypatch):
    """Points the cache at a copy of the package, and changes one of its files."""

    def update(addition):
        copy = shutil.copytree(
            cache._PACKAGE, tmp_path / "npufit", ignore=shutil.ignore_patterns("__pycache__")
        )
        with (copy / "vendors" / "rockchip" / "toolkit.py").open("a") as file:
            file.write(addition)
        monkeypatch.setattr(cache, "_PACKAGE", copy)
        cache._code.cache_clear()

    yield update
    cache._code.cache_clear()


@pytest.mark.parametrize("addition", ["", "FIXED = True\n"])
def test_a_key_follows_the_content_of_npufits_code(update_npufit, addition):
    before = cache.key_of([], [], "1.0")
    update_npufit(addition)
    assert (cache.key_of([], [], "1.0") != before) == bool(addition)


def test_a_key_follows_the_shape_and_type_of_a_sample():
    arrays = np.zeros((2, 3), "f"), np.zeros((3, 2), "f"), np.zeros((2, 3), "i")
    assert len({cache.key_of([], [[array]]) for array in arrays}) == 3


def test_a_probes_verdict_holds_for_one_toolkit_and_one_npufit(tmp_path, update_npufit):
    compiler = DyingCompiler(tmp_path, signal.SIGTERM)
    assert (compiler.probe(), compiler.probe(), compiler.builds) == ("refused", "refused", 1)
    compiler.probe("2.0")
    assert compiler.builds == 2
    update_npufit("FIXED = True\n")
    compiler.probe()
    assert compiler.builds == 3


@pytest.mark.parametrize(("ending", "says"), [(None, "no answer"), (signal.SIGKILL, "SIGKILL")])
def test_a_timeout_or_a_kill_is_no_verdict_and_is_not_kept(tmp_path, monkeypatch, ending, says):
    monkeypatch.setenv("NPUFIT_TIMEOUT", "60" if ending else "0.1")
    with pytest.raises(NoVerdict, match=says):
        DyingCompiler(tmp_path, ending).probe()
    assert not [*Path(os.environ["NPUFIT_CACHE"]).glob("*/*")]


def test_an_endless_loop_that_the_log_shows_is_a_refusal(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFIT_TIMEOUT", "0.1")
    compiler = DyingCompiler(tmp_path, None)
    compiler.workaround = {"disable_rules": ["fuse"]}
    assert compiler.probe() == "refused"


def test_a_read_only_cache_still_gives_its_hits(tmp_path, monkeypatch):
    made, fetched = tmp_path / "made", tmp_path / "fetched"
    made.mkdir()
    fetched.mkdir()
    (made / "model.bin").write_bytes(b"built")
    cache.store("key", made)
    entry = cache.folder_for("compiles") / "key"
    for path in (*entry.iterdir(), entry):
        path.chmod(0o555)

    def refuse(path):  # modes alone do not stop root
        raise PermissionError(path)

    monkeypatch.setattr("os.utime", refuse)
    assert cache.fetch("key", fetched)
    assert (fetched / "model.bin").read_bytes() == b"built"
    assert all(path.stat().st_mode & 0o200 for path in (fetched, *fetched.iterdir()))
    entry.chmod(0o755)
