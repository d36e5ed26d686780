"""Jobs in a vendor's own environment, each in a scratch folder and under a time limit."""

import atexit
import errno
import json
import os
import queue
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from npufit import budget
from npufit.errors import NpufitError
from npufit.tensors.archive import read_npz, write_npz
from npufit.tensors.spec import Array

_SERVER = Path(__file__).with_name("fork_server.py")
_SECONDS_TO_START, _SECONDS_TO_FORK = 300.0, 20.0
# An idle task would only hold up a call that is answered sooner.
_SECONDS_BEFORE_IDLE = 0.15
_FULL_BELOW_BYTES, _MOST_LOG_BYTES = 1 << 16, 1 << 28
_AFTER_A_KILL = "the system kills a process when memory runs out: free some, and try again"
# A compiler copies the weights many times, and each small page of a copy costs a fault.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_NO_SPACE = os.strerror(errno.ENOSPC)


class WorkerError(Exception):
    """The toolchain raised an exception, whose class was `kind`."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind


class WorkerDied(Exception):
    """The toolchain crashed or hung. The message completes "the compiler ..."."""

    def __init__(self, message: str, fix: str | None = None) -> None:
        super().__init__(message)
        self.fix = fix


class WorkerStopped(WorkerDied):
    """It ran out of time or was killed, which says more of this machine than of the model."""


_stops: ContextVar[list[WorkerStopped]] = ContextVar("stops")


@contextmanager
def watching_for_stops() -> Iterator[list[WorkerStopped]]:
    """Collects those of this thread's jobs, which a backend reports as it does a crash."""
    stops: list[WorkerStopped] = []
    token = _stops.set(stops)
    try:
        yield stops
    finally:
        _stops.reset(token)


_idle_tasks: ContextVar[Iterator[object]] = ContextVar("idle_tasks")


def _has_a_second_core() -> bool:
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    return len(allowed) > 1


@contextmanager
def while_waiting(idle_tasks: Iterator[object]) -> Iterator[None]:
    """While this thread waits for a job, it draws from `idle_tasks`. Some may never be drawn."""
    token = _idle_tasks.set(idle_tasks if _has_a_second_core() else iter(()))
    try:
        yield
    finally:
        _idle_tasks.reset(token)


def _did_an_idle_task() -> bool:
    """A task may wait for a job of its own, such as TensorFlow's, and must then draw no other."""
    idle_tasks, over = _idle_tasks.get(iter(())), object()
    with while_waiting(iter(())):
        return next(idle_tasks, over) is not over


def vendor_environment() -> dict[str, str]:
    """The caller's variables, without those that would mix its Python into the vendor's."""
    kept = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    return {"ORT_DISABLE_TELEMETRY": "1"} | kept | {"PYTHONUTF8": "1"}


def time_limit(default: float | None = None) -> float:
    setting = os.environ.get("NPUFIT_TIMEOUT") or default or budget.current().call_seconds
    with suppress(ValueError):
        if 0 < float(setting) < 1e9:
            return float(setting)
    raise NpufitError(f"NPUFIT_TIMEOUT is {setting!r}. Set it to a number of seconds.")


class _Server:
    def __init__(self, python: Path, script: Path) -> None:
        # Toolchains make temporary folders when they are imported, and leave files in them.
        self._scratch = tempfile.TemporaryDirectory(prefix="npufit-", ignore_cleanup_errors=True)
        # npufit's own workers time engines, which must run as they will for the user.
        defaults = {} if python == Path(sys.executable) else _HUGE_PAGES
        # Isolated mode keeps this folder's modules from shadowing the vendor's.
        self.process = subprocess.Popen(
            [python, "-I", "-u", "-X", "utf8", _SERVER, script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=defaults | vendor_environment() | {"TMPDIR": self._scratch.name},
            bufsize=0,
            start_new_session=True,
        )
        atexit.register(self.kill)
        self._python, self._started = python, False

    def wait_for_start(self) -> None:
        if self._started:
            return
        self._started = True
        try:
            self.exchange(None, _SECONDS_TO_START)
        except (WorkerError, WorkerDied) as error:
            self.kill()
            raise NpufitError(
                f"the toolchain in {self._python} does not start ({error}). "
                "Repair that environment, or make a new one with `npufit sdk install`."
            ) from error

    def exchange(self, request: dict[str, Any] | None, seconds: float) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        try:
            if request is not None:
                with suppress(BrokenPipeError):
                    self.process.stdin.write(json.dumps(request).encode() + b"\n")
            if not self._answers_within(seconds):
                raise WorkerStopped(
                    f"gave no answer in {round(seconds, 1):g} s (NPUFIT_TIMEOUT sets the limit)"
                )
            if not (line := self.process.stdout.readline()):
                raise WorkerStopped("was killed", _AFTER_A_KILL)
        except BaseException:  # Ctrl-C too: a late reply would answer the next request
            self.kill()
            raise
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise WorkerError(reply["error"], reply["kind"])
        return reply

    def _answers_within(self, seconds: float) -> bool:
        assert self.process.stdout
        end, pipes = time.monotonic() + seconds, [self.process.stdout]
        while not select.select(pipes, [], [], min(seconds, _SECONDS_BEFORE_IDLE))[0]:
            if time.monotonic() >= end or not _did_an_idle_task():
                return bool(select.select(pipes, [], [], max(end - time.monotonic(), 0))[0])
        return True

    def kill(self) -> None:
        atexit.unregister(self.kill)
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            with self.process:
                pass  # closes the pipes and waits
        self._scratch.cleanup()


# Importing a toolchain takes seconds, so a server outlives its job and serves the next.
_idle: dict[tuple[Path, Path], queue.SimpleQueue[_Server]] = defaultdict(queue.SimpleQueue)


def start_early(python: Path, script: Path) -> None:
    """The toolchain is imported on another core, while the caller goes on."""
    if _has_a_second_core() and (pool := _idle[python, script]).empty():
        pool.put(_Server(python, script))


class Worker:
    """One fork of the toolchain, with an instance of the script's `JOB`.

    Files pass through `folder`. Calls raise WorkerError and WorkerDied where the toolchain fails.
    """

    def __init__(self, python: Path, script: Path, timeout: float | None = None) -> None:
        self._timeout = timeout or time_limit()
        self._pool = _idle[python, script]
        self._scratch = tempfile.TemporaryDirectory(prefix="npufit-job-")
        self.folder = Path(self._scratch.name)
        (self.folder / "log.txt").touch()
        self._closed, self._lock = False, threading.Lock()
        # Why the job is over. A call raises it, as callers make a finding of it there.
        self._death: WorkerDied | None = None
        self._start(python, script)

    def _start(self, python: Path, script: Path) -> None:
        request = {"fork": str(self.folder)}
        with suppress(queue.Empty):
            self._server = self._pool.get_nowait()
            self._server.wait_for_start()
            self._exchange(request)
            if self._server.process.returncode is None:  # an idle one may have been killed
                return
        self._server = _Server(python, script)
        self._server.wait_for_start()
        self._exchange(request)

    def _exchange(self, request: dict[str, Any]) -> None:
        clock, start = budget.current(), time.monotonic()
        seconds = min(self._timeout, clock.until_cut) if request.get("call") else _SECONDS_TO_FORK
        try:
            status = self._server.exchange(request, seconds).get("exit")
            clock.longest_call = max(clock.longest_call, time.monotonic() - start)
        except WorkerDied as death:
            if time.monotonic() - start >= self._timeout:
                clock.after_hang(self._timeout)
            self._death = death
            return
        self._death = None
        if status is not None:
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            self._death = (
                WorkerStopped("was ended by SIGKILL", _AFTER_A_KILL)
                if status == -signal.SIGKILL
                else WorkerDied(f"crashed with {how}")
            )

    def call(self, method: str, /, **arguments: object) -> None:
        if self._alive():
            try:
                self._exchange({"call": method, "arguments": arguments})
            except WorkerError as error:
                self._require_room(str(error))
                raise
            self._require_room()
        if not self._alive():
            if isinstance(self._death, WorkerStopped):
                _stops.get([]).append(self._death)
            raise self._death or WorkerDied("has ended")

    def simulate(self, inputs: Sequence[Array]) -> list[Array]:
        """The part's outputs. A vendor's subclass first gives the inputs the form that it needs."""
        return self.run(inputs)

    def run(self, inputs: Sequence[Array], **arguments: object) -> list[Array]:
        """Calls the job's `simulate`, which reads the arrays in0, in1, ... and writes its own."""
        with self._lock:
            arrays = {f"in{place}": array for place, array in enumerate(inputs)}
            write_npz(self.folder / "in.npz", arrays)
            self.call("simulate", inputs="in.npz", outputs="out.npz", **arguments)
            return list(read_npz(self.folder / "out.npz").values())

    def _require_room(self, said: str = "") -> None:
        """On a full disk a compiler seems to refuse the model, or writes half a file."""
        if _NO_SPACE in said or shutil.disk_usage(self.folder).free < _FULL_BELOW_BYTES:
            raise OSError(errno.ENOSPC, _NO_SPACE, str(self.folder.parent))

    def log(self) -> str:
        """Its end, if it is long: a compiler in an endless loop writes gigabytes."""
        with (path := self.folder / "log.txt").open(encoding="utf-8", errors="replace") as file:
            file.seek(max(path.stat().st_size - _MOST_LOG_BYTES, 0))
            return file.read()

    def _alive(self) -> bool:
        return self._death is None and self._server.process.returncode is None

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._alive():
            self._exchange({"call": None})
        self._death = WorkerDied("has ended")
        if self._server.process.returncode is None:
            self._pool.put(self._server)
        self._scratch.cleanup()
