"""Bundles timed in turns, for `bench` and for `--tune`.

Each has a process of its own, so that no engine's threads or memory are in another's way.
"""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from npufit.backends.remote import Remote
from npufit.tensors.archive import write_npz
from npufit.tensors.spec import Sample

_Runner = TypeVar("_Runner")
_Time = TypeVar("_Time")
SECONDS_A_TURN = 0.1


class Stopwatch(Remote):
    """A `Candidate` that has loaded its bundle and run once."""

    def __init__(self, bundle: Path, sample: Sample, threads: int | None) -> None:
        with TemporaryDirectory(prefix="npufit-") as scratch:
            write_npz(file := Path(scratch, "sample.npz"), sample)
            place = {"folder": str(bundle.absolute()), "sample": str(file)}
            super().__init__(
                f"{__package__}.candidate", "Candidate", None, **place, threads=threads
            )
            try:
                (self.first_seconds,) = self.ask("times", seconds=0)
            except BaseException:
                self.close()
                raise


def take_turns(
    runners: Sequence[_Runner], turn: Callable[[_Runner], _Time], number: int
) -> dict[_Runner, _Time]:
    """One round. Each has a new order, so that no runner always follows the same other one."""
    return {runner: turn(runner) for runner in random.Random(number).sample(runners, len(runners))}
