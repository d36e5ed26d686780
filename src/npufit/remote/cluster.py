"""Tasks on Dask: on this machine, or on the workers of a scheduler."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from npufit import progress
from npufit.backends.protocol import backend_names, get_backend
from npufit.errors import NpufitError, summary
from npufit.version import __version__

_SECONDS_TO_CONNECT, _SECONDS_FOR_A_WORKER, _SECONDS_A_LOOK = 20, 60.0, 1.0
# A task that has been on this many workers as they died is taken to be the cause.
_MOST_LOST_WORKERS = 3
_NO_ANSWER = (asyncio.TimeoutError, CancelledError)
_PAUSED = "is paused at Dask's memory limit. Start it with --memory-limit 0"
_SETTINGS = {
    "distributed.admin.large-graph-warning-threshold": "1 TB",  # a task carries its model
    "distributed.worker.profile.enabled": False,
}


@dataclass(frozen=True)
class Task:
    """`prepare` gives the function that a worker calls. It waits until then, as it reads files."""

    prepare: Callable[[], Callable[[], Any]]
    # The backend whose toolchain the worker must have, and in which version if that matters.
    backend: str
    toolkit: str | None = None


@dataclass(frozen=True)
class TaskResult:
    """A task's number, and its value or why it has none."""

    number: int
    worker: str | None
    value: Any = None
    failure: str | None = None


def toolchains() -> dict[str, str]:
    """A worker's answer: the version of npufit, and of each backend's toolchain that it has."""
    found = {name: get_backend(name).installed_version(None) for name in backend_names()}
    return {"npufit": __version__} | {name: version for name, version in found.items() if version}


@contextmanager
def open_cluster(
    scheduler: str | None, workers: int | None = None, bytes_a_task: int = 1
) -> Iterator["Cluster"]:
    try:
        import dask
        import distributed
    except ImportError as error:
        raise NpufitError(
            "this needs Dask, which is not installed. Install the extra npufit[dask]: in npufit's "
            "clone, pip install '.[dask]'"
        ) from error
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_SETTINGS))
        stack.enter_context(progress.silenced("distributed", logging.CRITICAL))
        place: Any = scheduler
        if scheduler is None:
            room = min(dask.system.CPU_COUNT, distributed.system.MEMORY_LIMIT // bytes_a_task)
            # Threads will do, as a task starts its own process. So no port is open to others.
            place = stack.enter_context(
                distributed.LocalCluster(
                    n_workers=workers or max(room, 1),
                    threads_per_worker=1,
                    processes=False,
                    memory_limit=None,
                    dashboard_address="127.0.0.1:0",
                    scheduler_kwargs={"dashboard": False},
                    silence_logs=logging.CRITICAL,
                )
            )
        try:
            client = distributed.Client(place, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
        except (OSError, ValueError) as error:
            raise NpufitError(
                f"no Dask scheduler answers at {scheduler} ({summary(error)}). Start one with "
                "`dask scheduler`, and give the address that it prints."
            ) from error
        yield Cluster(stack.enter_context(client), local=scheduler is None)


class Cluster:
    """Dask would keep a task waiting for ever if the only worker with its toolchain has died.
    So each task is given to one free worker, and to another if that one leaves or pauses."""

    def __init__(self, client: Any, *, local: bool) -> None:
        self._client, self._local = client, local
        self._toolchains: dict[str, Mapping[str, str]] = {}
        self._present, self._last_change = set[str](), time.monotonic()
        self._paused = set[str]()

    def run(self, tasks: Sequence[Task]) -> Iterator[TaskResult]:
        """In the order in which they end."""
        from distributed import wait

        waiting, lost = [*range(len(tasks))], Counter[int]()
        running: dict[Any, tuple[int, str]] = {}
        while waiting or running:
            slots = self._slots()
            for future, (number, worker) in [*running.items()]:
                ended = future.done()
                done = self._ended(future, number, worker) if ended else None
                if worker in self._paused and not ended:
                    if not self._has_started(future):
                        del running[future]
                        future.cancel()
                        waiting.insert(0, number)
                elif ended or worker not in slots:
                    del running[future]
                    future.cancel()
                    lost[number] += not done
                    if done or lost[number] >= _MOST_LOST_WORKERS:
                        yield done or TaskResult(
                            number, None, failure="each worker that ran it died"
                        )
                    else:
                        progress.announce(f"the worker {worker} is gone; its task starts again")
                        waiting.insert(0, number)
            slots.subtract(worker for _, worker in running.values() if worker in slots)
            # A paused worker often goes on once its task has ended.
            at_work = {worker for _, worker in running.values()}
            for number in [*waiting]:
                able = [name for name in (*slots, *at_work) if self._is_able(name, tasks[number])]
                if free := [name for name in able if slots[name] > 0]:
                    worker = max(free, key=slots.__getitem__)
                    work = tasks[number].prepare()
                    future = self._client.submit(_call, work, workers=[worker], pure=False)
                    running[future], slots[worker] = (number, worker), slots[worker] - 1
                    waiting.remove(number)
                elif not able and not self._may_still_come():
                    waiting.remove(number)
                    yield TaskResult(number, None, failure=self._lack(tasks[number], bool(slots)))
            with suppress(*_NO_ANSWER), self._client.as_current():
                wait([*running], _SECONDS_A_LOOK, "FIRST_COMPLETED") if running else None
            time.sleep(_SECONDS_A_LOOK * bool(waiting and not running))

    def _slots(self) -> Counter[str]:
        """How many tasks each worker takes at once. A new one says what it has.

        Past 80% of its memory limit, a worker starts no task (distributed/worker_memory.py).
        """
        with _asking_the_scheduler():
            slots = Counter[str](self._client.sync(self._client.scheduler.ncores_running))
            workers = slots.keys() | self._client.nthreads().keys()
            new = [name for name in workers if name not in self._toolchains]
            answers = self._client.run(toolchains, workers=new, on_error="return") if new else {}
        for worker in workers - slots.keys() - self._paused:
            progress.announce(f"the worker {worker} {_PAUSED}")
        self._paused = workers - slots.keys()
        for worker in new:
            answer: Any = answers.get(worker)
            usable = isinstance(answer, dict) and answer["npufit"] == __version__
            self._toolchains[worker] = answer if usable else {}
            if not self._local:
                progress.announce(f"the worker {worker} {_described(self._toolchains[worker])}")
        if slots.keys() != self._present:
            self._present, self._last_change = {*slots}, time.monotonic()
        return slots

    def _has_started(self, future: Any) -> bool:
        """Then it goes on to its end, also on a paused worker."""
        with _asking_the_scheduler():
            return bool(self._client.call_stack([future])) or future.done()

    def _is_able(self, worker: str, task: Task) -> bool:
        version = self._toolchains[worker].get(task.backend)
        return version is not None and task.toolkit in (None, version)

    def _may_still_come(self) -> bool:
        """Workers start a little apart, and one that has died may be started again."""
        return not self._local and time.monotonic() - self._last_change < _SECONDS_FOR_A_WORKER

    def _lack(self, task: Task, any_worker: bool) -> str:
        for worker in self._paused:
            if self._is_able(worker, task):
                return f"the worker {worker} {_PAUSED}"
        if not any_worker and not self._paused:
            command = "dask worker ADDRESS --nthreads 1 --memory-limit 0"
            return f"the scheduler has no worker. Start one with `{command}`"
        backend = get_backend(task.backend)
        recipe, name = backend.recipe, f"{backend.toolchain} {task.toolkit or ''}".strip()
        fix = f"Run `npufit sdk install {recipe.name}`" if recipe else backend.how_to_install
        if self._local:
            return f"{name} is not installed. {fix}"
        return f"no worker has {name}. {fix} on one, and start that worker again"

    def _ended(self, future: Any, number: int, worker: str) -> TaskResult | None:
        """None: its value went with its worker."""
        from distributed import KilledWorker

        try:
            return TaskResult(number, worker, future.result(_SECONDS_FOR_A_WORKER))
        except (KilledWorker, *_NO_ANSWER):
            return None
        except Exception as error:  # the task can raise anything
            return TaskResult(number, worker, failure=summary(error))


@contextmanager
def _asking_the_scheduler() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no base class
        raise NpufitError(
            f"the Dask scheduler is gone ({summary(error)}). Start it again and repeat the "
            "command: what is done is kept."
        ) from error


def _call(work: Callable[[], Any]) -> Any:
    return work()


def _described(toolchains: Mapping[str, str]) -> str:
    if not toolchains:
        return f"gets no work, as it lacks npufit {__version__}. Install that there."
    own = {name: toolchain for name, toolchain in toolchains.items() if name in backend_names()}
    names = (f"{get_backend(name).toolchain} {version}" for name, version in own.items())
    return f"has {', '.join(dict.fromkeys(names))}"
