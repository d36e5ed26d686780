"""A bundle under the stopwatch, in a process of its own for its start and its memory."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

_FINE_SECONDS, _SECONDS_A_LOOK, _MOST_LOOKS = 1e-5, 0.02, 100


def _counts_finely() -> bool:
    """Some sandboxes count a process's time in ticks of 10 ms."""
    reads = [time.process_time() for _ in range(5)]
    steps = [reads[place + 1] - reads[place] for place in range(len(reads) - 1)]
    return 0 < min(steps) < _FINE_SECONDS


class Candidate:
    def __init__(self, folder: str, sample: str, threads: int | None) -> None:
        start = time.perf_counter()
        from npufit.backends.simulating import simulate
        from npufit.runtime.loaded import LoadedModel
        from npufit.tensors.archive import read_npz

        self._model = LoadedModel(Path(folder), simulate, None, threads)
        self._load_seconds = time.perf_counter() - start
        self._run: Callable[..., object] = self._model.run
        self._sample = read_npz(Path(sample))
        if self._model._manifest.cache:  # one token, which takes as long in any slot
            entry, self._sample = self._model._accept(self._sample)
            self._run = entry.run

    def load_seconds(self) -> float:
        return self._load_seconds

    def notices(self) -> tuple[str, ...]:
        return self._model.notices

    def times(self, seconds: float, own_time: bool = False) -> list[float]:
        """Of one run at least. `own_time` leaves out what other programs take of its one core."""
        clock = time.process_time if own_time and _counts_finely() else time.perf_counter
        times: list[float] = []
        while not times or sum(times) < seconds:
            start = clock()
            self._run(self._sample)
            times.append(clock() - start)
        return times

    @staticmethod
    def rest() -> None:
        """An engine's threads spin for a while after a run, and would slow the next turn."""
        for _ in range(_MOST_LOOKS):
            before = time.process_time()
            time.sleep(_SECONDS_A_LOOK)
            if time.process_time() - before < _SECONDS_A_LOOK / 10:
                return

    def peak_bytes(self) -> int:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
