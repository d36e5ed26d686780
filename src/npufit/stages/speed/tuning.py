"""`build --tune`: candidates timed in turns on this machine, and the fastest that agrees."""

import json
import os
import platform
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from npufit import progress
from npufit.backends import cache
from npufit.backends.protocol import Compilation, get_backend
from npufit.errors import NpufitError
from npufit.files import whole_file
from npufit.model.graph import specs_of
from npufit.runtime import processor
from npufit.runtime.loaded import LoadedModel
from npufit.runtime.manifest import MANIFEST
from npufit.stages.compiler.judge import Judgement
from npufit.stages.job.reference import Reference
from npufit.stages.job.target import ENGINES, Target
from npufit.stages.speed.entries import UNTOUCHED, Entry
from npufit.timings import Timing, Tuning

# One that is this many times slower than the best is timed no more.
_OUT_OF_THE_RACE = 1.3
_ROUNDS, _FEWEST_ROUNDS, _SECONDS_A_TURN, _RUNS_A_TURN = 60, 5, 0.1, 6
# Of the time that is left: for TVM, and for each race.
_FOR_TVM, _FOR_THE_FIRST_RACE, _LEAST_FOR_TVM = 0.8, 0.1, 10.0


@dataclass
class _Runner:
    entry: Entry
    folder: Path
    built: Compilation | None = None
    model: LoadedModel | None = None
    seconds: list[float] = field(default_factory=list)
    # Why it is out.
    outcome: str | None = None

    @property
    def time(self) -> float:
        """Of its better turns, as another engine's threads can only ever slow one down."""
        return sorted(self.seconds)[len(self.seconds) // 4] if self.seconds else float("inf")


@dataclass(frozen=True)
class Winner:
    entry: Entry
    judgement: Judgement
    tuning: Tuning | None


class Tuner:
    def __init__(
        self, target: Target, reference: Reference, folder: Path, seconds: float, model_hash: str
    ) -> None:
        self._target, self._reference, self._folder = target, reference, folder
        self._start, self._budget = time.monotonic(), seconds
        versions = [get_backend(each).installed_version(None) for each in ENGINES]
        machine = platform.node(), sorted(processor.features()), os.cpu_count()
        key = cache.key_of(
            [], [reference.samples[0].values()], model_hash, target.settings, versions, machine
        )
        self._file = cache.folder_for("tuning") / f"{key}.json"
        self._saved: dict[str, float] = {}
        with suppress(OSError, ValueError):
            self._saved = json.loads(self._file.read_bytes()) if model_hash else {}

    @property
    def _left(self) -> float:
        return self._budget - (time.monotonic() - self._start)

    def best(self, entries: Sequence[Entry]) -> Winner | None:
        runners = [_Runner(each, self._folder / f"entry-{i}") for i, each in enumerate(entries)]
        with ExitStack() as stack:
            for runner in runners:
                if runner.entry.engine == "tvm":
                    self._race(runners, self._left * _FOR_THE_FIRST_RACE)
                self._enter(runner, runners)
                stack.callback(runner.model.close) if runner.model else None
            self._race(runners, self._left)
            spent = self._budget - self._left
            for runner in sorted(runners, key=lambda each: each.time):
                if runner.built and (judgement := self._verify(runner)):
                    report = _report(runners, runner, spent) if self._budget else None
                    return Winner(runner.entry, judgement, report)
        return None

    def _enter(self, runner: _Runner, runners: Sequence[_Runner]) -> None:
        entry, others = runner.entry, [each for each in runners if each.built]
        saved, fastest = self._saved.get(entry.label), min(self._saved.values(), default=0)
        if saved and saved > _OUT_OF_THE_RACE * fastest and entry.engine != "tvm":
            runner.seconds, runner.outcome = [saved], "slower, by a saved record"
        elif others and entry.engine == "tvm" and (why := self._against_tvm(entry, others)):
            runner.outcome = why
        elif others and self._left <= 0 and entry.form != UNTOUCHED and not entry.copied:
            runner.outcome = "not tried: the time was up"
        if runner.outcome:
            return
        progress.step(
            f"trying {entry.label}" + f" ({max(self._left, 0):.0f} s left)" * bool(self._budget)
        )
        limit = self._left * _FOR_TVM if others and entry.engine == "tvm" else None
        try:
            built = entry.build(self._target, runner.folder, limit, max(self._left, 0) * _FOR_TVM)
            if built.part is None:
                raise NpufitError(built.findings[0].message)
            runner.model = entry.load(self._target, runner.folder, built)
            runner.built = built
            if self._budget:
                self._turn(runner)
        except NpufitError as error:
            runner.built, runner.outcome = None, f"refused: {error}"
        self._drop_the_slow(runners, 2 * _OUT_OF_THE_RACE)

    def _against_tvm(self, entry: Entry, others: Sequence[_Runner]) -> str | None:
        if any(each.static_shape is None for each in specs_of(entry.model.graph.inputs)):
            return "not tried: it needs fixed shapes, from --shape"
        if min(others, key=lambda each: each.time).entry.copied:
            return "not tried: a copy at the speed of memory leads"
        return "not tried: too little time was left" if self._left < _LEAST_FOR_TVM else None

    def _turn(self, runner: _Runner) -> None:
        """Its first half only warms the caches, unless one run takes too long for that."""
        assert runner.model is not None
        times: list[float] = []
        while sum(times) < max(self._left / 20, 1.0) and (
            sum(times[1:]) < _SECONDS_A_TURN or len(times) < _RUNS_A_TURN
        ):
            start = time.perf_counter()
            runner.model.run(self._reference.samples[0])
            times.append(time.perf_counter() - start)
        runner.seconds.append(statistics.median(times[len(times) // 2 :]))

    def _race(self, runners: Sequence[_Runner], seconds: float) -> None:
        end = time.monotonic() + seconds
        for turn in range(_ROUNDS):
            racing = [each for each in runners if each.model and not each.outcome]
            if (
                len(racing) < 2
                or time.monotonic() + sum(2 * e.time + _SECONDS_A_TURN for e in racing) > end
            ):
                break
            if not turn:
                progress.step(f"timing {len(racing)} candidates in turns")
                for each in racing:  # only times from the same turns compare
                    each.seconds.clear()
            for each in random.Random(turn).sample(racing, len(racing)):  # not always behind one
                self._turn(each)
            if turn + 1 >= _FEWEST_ROUNDS:
                self._drop_the_slow(runners, _OUT_OF_THE_RACE)

    def _drop_the_slow(self, runners: Sequence[_Runner], ratio: float) -> None:
        fastest = min(each.time for each in runners)
        for each in runners:
            if each.model and each.seconds and each.time > ratio * fastest:
                each.model.close()
                each.model, each.outcome = None, "slower"
        self._saved |= {each.entry.label: each.time for each in runners if each.seconds}
        with suppress(OSError, NpufitError), whole_file(self._file) as file:
            file.write_text(json.dumps(self._saved), encoding="utf-8")

    def _verify(self, runner: _Runner) -> Judgement | None:
        assert runner.built is not None
        progress.step(f"comparing {runner.entry.label} with the original")
        precision = self._target.settings.precision
        with runner.model or runner.entry.load(self._target, runner.folder, runner.built) as model:
            outputs = [model.run(each) for each in self._reference.samples]
        comparison = self._reference.compare(outputs, model.engine, precision, "built", model.ran)
        if not comparison.agrees:
            runner.outcome = "its answers differ"
            self._file.unlink(missing_ok=True)  # or its time would keep the others out
            return None
        (runner.folder / MANIFEST).unlink()
        built = replace(runner.built, outputs=outputs)
        return Judgement(built, [], [comparison], runner.folder, runner.entry.model)


def _report(runners: Sequence[_Runner], winner: _Runner, seconds: float) -> Tuning:
    rows = [
        Timing(
            each.entry.engine,
            each.entry.form,
            each.time if each.seconds else None,
            "chosen" if each is winner else each.outcome or "slower",
        )
        for each in sorted(runners, key=lambda each: each.time)
    ]
    plain = [each for each in runners if each.entry.form == UNTOUCHED and each.seconds]
    rival = min(plain, key=lambda each: each.time, default=winner)
    reason = f"{winner.entry.label} is the fastest that agrees"
    if rival is not winner:
        reason += f": {rival.time / winner.time:.2f} times as fast as {rival.entry.label}"
    return Tuning(reason, tuple(rows), seconds)
