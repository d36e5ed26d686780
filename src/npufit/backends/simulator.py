"""A bundle's part that runs on a PC, in a worker with the vendor's toolchain."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from npufit.backends.worker import Worker, WorkerDied, WorkerError
from npufit.errors import NpufitError
from npufit.kinds import Engine, Ran
from npufit.runtime.executor import Executor
from npufit.tensors.spec import Array


@contextmanager
def reporting(simulator: str, reason: Callable[[str], str] = str) -> Iterator[None]:
    """A failure in a run of a bundle, as a message to the user."""
    try:
        yield
    except WorkerError as error:
        raise NpufitError(
            f"{simulator} failed: {reason(str(error))}. Check the inputs, and that the toolkit is "
            "the one that built the bundle."
        ) from error
    except WorkerDied as error:
        raise NpufitError(f"{simulator} {error}. Load the bundle again.") from error


class Simulator(Executor):
    """It owns the worker. Open the part's model in that, under `reporting()`."""

    engine: Engine = "simulator"
    ran: Ran = "simulator"

    def __init__(self, worker: Worker, name: str, reason: Callable[[str], str] = str) -> None:
        self._worker, self._close = worker, weakref.finalize(self, worker.close)
        self.reporting = partial(reporting, name, reason)

    def run(self, inputs: Sequence[Array], into: Sequence[Array] = ()) -> list[Array]:
        with self.reporting():
            return self._worker.simulate(inputs)

    def close(self) -> None:
        self._close()
