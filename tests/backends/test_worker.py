"""Faults that the real toolkit cannot be made to show, with a job of our own."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from npufit import NpufitError
from npufit.backends.worker import Worker, WorkerDied, start_early, while_waiting

from watching import soon

SCRIPT = """
import os, pathlib, time
class Job:
    def tell(self, note):
        pathlib.Path(note).write_text(str(os.getpid()))
    def hang(self, note):
        pathlib.Path(note).write_text(str(os.getpid()))
        time.sleep(600)
    def nap(self):
        time.sleep(0.5)
    def wait(self, note):
        while not os.path.exists(note):
            time.sleep(0.01)
JOB = Job
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    return tmp_path / "job.py"


def ended(note):
    status = Path(f"/proc/{note.read_text()}/stat")
    return not status.exists() or " Z " in status.read_text()


def test_a_hang_leaves_no_process_and_no_folder(script, tmp_path, monkeypatch):
    monkeypatch.setenv("NPUFIT_TIMEOUT", "1")
    job = Worker(Path(sys.executable), script)
    with pytest.raises(WorkerDied, match="no answer in 1 s"):
        job.call("hang", note=str(tmp_path / "pid"))
    job.close()
    assert soon(lambda: ended(tmp_path / "pid"))
    assert not job.folder.exists()


def test_a_job_killed_between_calls_does_not_disturb_the_next(script, tmp_path):
    note, job = tmp_path / "pid", Worker(Path(sys.executable), script)
    job.call("tell", note=str(note))
    os.kill(int(note.read_text()), signal.SIGKILL)
    assert soon(lambda: ended(note))
    with pytest.raises(WorkerDied, match="SIGKILL"):
        job.call("tell", note=str(note))
    job.close()
    later = Worker(Path(sys.executable), script)
    later.call("tell", note=str(note))
    assert not ended(note)
    later.close()


def test_a_hung_job_dies_with_npufit(script, tmp_path):
    note = tmp_path / "pid"
    program = f"""
import sys
from contextlib import closing
from pathlib import Path
from npufit.backends.worker import Worker
Worker(Path(sys.executable), Path({str(script)!r})).call("hang", note={str(note)!r})"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as owner:
        assert soon(lambda: note.exists() and note.read_text())
        owner.send_signal(signal.SIGKILL)
    assert soon(lambda: ended(note))


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr("npufit.backends.worker._has_a_second_core", lambda: True)


def test_chores_run_during_a_call_and_do_not_lift_its_limit(script, tmp_path, two_cores):
    note, job = tmp_path / "note", Worker(Path(sys.executable), script, timeout=2)
    with while_waiting(note.touch() for _ in itertools.count()):
        job.call("wait", note=str(note))
        with pytest.raises(WorkerDied, match="no answer in 2 s"):
            job.call("hang", note=str(note))
    job.close()


def test_a_chore_may_wait_for_a_job_of_its_own(script, tmp_path, two_cores):
    note, job = tmp_path / "note", Worker(Path(sys.executable), script, timeout=30)

    def chores():
        with closing(Worker(Path(sys.executable), script)) as other:
            other.call("nap")
        yield note.touch()

    with closing(job), while_waiting(chores()):
        job.call("wait", note=str(note))
    assert note.exists()


def test_a_toolchain_that_starts_early_serves_the_first_job(script, tmp_path, two_cores):
    starts = tmp_path / "starts"
    script.write_text(f"{SCRIPT}\nwith open({str(starts)!r}, 'a') as file: file.write('x')")
    for _ in range(2):
        start_early(Path(sys.executable), script)
    assert soon(starts.exists)
    job = Worker(Path(sys.executable), script)
    job.call("tell", note=str(tmp_path / "pid"))
    job.close()
    assert starts.read_text() == "x"


@pytest.mark.parametrize("early", [False, True])
def test_a_broken_environment_is_named(tmp_path, two_cores, early):
    (tmp_path / "job.py").write_text("import no_such_toolkit")
    if early:
        start_early(Path(sys.executable), tmp_path / "job.py")
    with pytest.raises(NpufitError, match=r"does not start.*no_such_toolkit"):
        Worker(Path(sys.executable), tmp_path / "job.py")
