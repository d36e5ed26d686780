"""`build --tune`: candidates timed in turns on this machine, and the fastest that agrees."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from npufit import progress
from npufit.backends.protocol import Compilation
from npufit.backends.remote import Remote
from npufit.backends.worker import WorkerDied, WorkerError, watching_for_stops
from npufit.building.compiler.judge import Judgement, compare_widely
from npufit.building.speed.entries import UNTOUCHED, Entry
from npufit.building.speed.race import Race
from npufit.errors import NpufitError, summary
from npufit.graph.queries import specs_of
from npufit.job.target import Target
from npufit.reference.reference import Reference
from npufit.runtime.manifest import MANIFEST
from npufit.tensors.archive import write_npz
from npufit.timings import Timing, Tuning

_SECONDS_A_TURN, _FEWEST_RUNS, _SECONDS_OF_A_SLOW_RUN = 0.1, 3, 1.0
# Of the time that is left: for TVM, for the race before it, and for the last check.
_FOR_TVM, _FOR_THE_FIRST_RACE, _FOR_THE_LAST_CHECK, _LEAST_FOR_TVM = 0.8, 0.1, 0.3, 10.0


@dataclass(eq=False)
class _Runner:
    entry: Entry
    folder: Path
    built: Compilation | None = None
    # Each has a process of its own, so that no engine's threads or memory are in another's way.
    process: Remote | None = None
    seconds: float = math.inf
    # Why it is out.
    outcome: str | None = None


@dataclass(frozen=True)
class Winner:
    entry: Entry
    judgement: Judgement
    tuning: Tuning | None


class Tuner:
    """With no `seconds`, it times nothing and takes the first that agrees."""

    def __init__(self, target: Target, reference: Reference, folder: Path, seconds: float) -> None:
        self._target, self._reference, self._folder = target, reference, folder
        self._start, self._budget = time.monotonic(), seconds
        self._race = Race(self._turn)
        # After Ctrl-C, the winner is the best of those that were built by then.
        self.interrupted = False

    @property
    def _left(self) -> float:
        return self._budget - (time.monotonic() - self._start)

    def best(self, entries: Sequence[Entry]) -> Winner | None:
        runners = [_Runner(each, self._folder / f"entry-{i}") for i, each in enumerate(entries)]
        with ExitStack() as self._processes:
            try:
                for runner in runners:
                    if runner.entry.engine == "tvm":
                        self._time(runners, self._left * _FOR_THE_FIRST_RACE)
                    self._enter(runner, runners)
                return self._winner(runners)
            except KeyboardInterrupt:
                self._stop(runners)
                return self._winner(runners)

    def _winner(self, runners: Sequence[_Runner]) -> Winner | None:
        while left := [each for each in runners if each.built]:
            if not self.interrupted:
                self._time(left, self._left * (1 - _FOR_THE_LAST_CHECK))
                self._check_against_untouched(left)
            leader, spent = min(left, key=lambda each: each.seconds), self._budget - self._left
            if judgement := self._verify(leader):
                report = _report(runners, leader, spent, self.interrupted) if self._budget else None
                return Winner(leader.entry, judgement, report)
            leader.built = None
            for each in left:  # they lost to one that is out, which does not rank them
                each.outcome = None if each.built and not self.interrupted else each.outcome
        return None

    def _stop(self, runners: Sequence[_Runner]) -> None:
        """The rounds that were finished still rank those that ran in them."""
        self.interrupted = True
        if self._race.rounds:
            last = [*self._race.rounds[-1]]
            timed = [each for each in runners if any(each in r for r in self._race.rounds)]
            self._rank(timed, sorted(last, key=self._race.times(last).__getitem__), self._race)
        for each in runners:
            if each.seconds == math.inf and not each.outcome:
                each.outcome = "not timed: the build was interrupted"

    def _enter(self, runner: _Runner, runners: Sequence[_Runner]) -> None:
        entry, others = runner.entry, [each for each in runners if each.built]
        if others and entry.engine == "tvm":
            runner.outcome = self._against_tvm(entry, others)
        elif others and self._left <= 0 and entry.form != UNTOUCHED and not entry.copied:
            runner.outcome = "not tried: the time was up"
        if runner.outcome:
            return
        progress.step(
            f"trying {entry.label}" + f" ({max(self._left, 0):.0f} s left)" * bool(self._budget)
        )
        limit = self._left * _FOR_TVM if others and entry.engine == "tvm" else None
        try:
            with watching_for_stops() as stops:
                seconds = max(self._left, 0) * _FOR_TVM
                built = entry.build(self._target, runner.folder, limit, seconds)
            if stops and limit:
                runner.outcome = "not compiled in the time that was left; give a larger --tune"
                return
            if built.part is None:
                raise NpufitError(built.findings[0].message)
            if self._budget:
                entry.manifest(self._target, runner.folder, built).write(runner.folder)
                runner.process = self._started(runner.folder)
            runner.built = built
        except (NpufitError, WorkerError, WorkerDied) as error:
            runner.outcome = f"refused: {summary(error)}"

    def _started(self, folder: Path) -> Remote:
        if not (sample := self._folder / "sample.npz").exists():
            write_npz(sample, self._reference.samples[0])
        place = {"folder": str(folder.absolute()), "sample": str(sample.absolute())}
        process = Remote(f"{__package__}.candidate", "Candidate", None, **place, threads=None)
        self._processes.callback(process.close)
        process.ask("times", seconds=0)
        return process

    def _against_tvm(self, entry: Entry, others: Sequence[_Runner]) -> str | None:
        if any(each.static_shape is None for each in specs_of(entry.model.graph.inputs)):
            return "not tried: it needs fixed shapes, from --shape"
        if min(others, key=lambda each: each.seconds).entry.copied:
            return "not tried: a copy at the speed of memory leads"
        return "not tried: too little time was left" if self._left < _LEAST_FOR_TVM else None

    def _turn(self, runner: _Runner) -> float:
        assert runner.process is not None
        ask = partial(runner.process.ask, "times", own_time=self._target.settings.threads == 1)
        try:
            times = ask(seconds=_SECONDS_A_TURN)
            while len(times) < _FEWEST_RUNS and sum(times) < _SECONDS_OF_A_SLOW_RUN:
                times += ask(seconds=0)
            if self._target.settings.threads != 1:
                runner.process.ask("rest")
        except (WorkerError, WorkerDied) as error:
            raise NpufitError(
                f"{runner.entry.label} failed while it was timed ({summary(error)}). Choose "
                "another --engine."
            ) from error
        return float(min(times))

    def _time(self, runners: Sequence[_Runner], seconds: float) -> None:
        racing = [each for each in runners if each.process and not each.outcome]
        if racing:
            progress.step(f"timing {len(racing)} candidates in turns")
            left = self._race.run(racing, seconds)
            for each in racing:
                each.outcome = None if each in left else "slower"
            self._rank([each for each in runners if each.process], left, self._race)

    def _rank(self, timed: Sequence[_Runner], left: Sequence[_Runner], race: Race[_Runner]) -> None:
        """One that never met the leader keeps its ratio to the leader before, who did."""
        earlier = min(timed, key=lambda each: each.seconds)
        before, times = earlier.seconds, race.times(left)
        for each in timed:
            if each not in times and any({each, left[0]} <= {*e} for e in race.rounds):
                pair = race.times([each, left[0]])
                # It lost, even if its quiet rounds alone say otherwise.
                ratio = max(pair[each] / pair[left[0]], math.nextafter(1, math.inf))
                times[each] = times[left[0]] * ratio
        drift = times.get(earlier, before) / before if before < math.inf else 1.0
        for each in timed:
            each.seconds = times.get(each, each.seconds * drift)

    def _check_against_untouched(self, runners: Sequence[_Runner]) -> None:
        """In new rounds, as the winner of many may only have been lucky."""
        timed = sorted((each for each in runners if each.process), key=lambda each: each.seconds)
        plain = [each for each in timed if each.entry.form == UNTOUCHED]
        if len(finalists := [*dict.fromkeys(timed[:1] + plain)]) > 1:
            progress.step("timing the fastest against the untouched model")
            race = Race(self._turn)
            self._rank(timed, race.run(finalists, self._left), race)

    def _verify(self, runner: _Runner) -> Judgement | None:
        assert runner.built is not None
        progress.step(f"comparing {runner.entry.label} with the original")
        precision, reference = self._target.settings.precision, self._reference
        (runner.folder / MANIFEST).unlink(missing_ok=True)
        try:
            with runner.entry.load(self._target, runner.folder, runner.built) as model:
                outputs = [model.run(each) for each in reference.widened().samples]
        except NpufitError as error:
            runner.outcome = f"refused: {error}"
            return None
        comparison, widened = compare_widely(reference, outputs, model.engine, precision, model.ran)
        if not comparison.agrees:
            runner.outcome = "its answers differ"
            return None
        (runner.folder / MANIFEST).unlink()
        built = replace(runner.built, outputs=outputs[: len(reference.samples)])
        made = Judgement(built, [], [comparison], runner.folder, runner.entry.model)
        return replace(made, all_outputs=outputs, widened=widened)


def _report(runners: Sequence[_Runner], winner: _Runner, seconds: float, stopped: bool) -> Tuning:
    rows = [
        Timing(
            each.entry.engine,
            each.entry.form,
            each.seconds if each.seconds < math.inf else None,
            "chosen" if each is winner else each.outcome or "slower",
        )
        for each in sorted(runners, key=lambda each: each.seconds)
    ]
    plain = [each for each in runners if each.entry.form == UNTOUCHED and each.seconds < math.inf]
    rival = min(plain, key=lambda each: each.seconds, default=winner)
    reason = f"{winner.entry.label} is the fastest that agrees"
    if stopped:
        reason = f"{winner.entry.label} was the best when the build was interrupted"
    elif rival is not winner:
        reason += f": {rival.seconds / winner.seconds:.2f} times as fast as {rival.entry.label}"
    return Tuning(reason, tuple(rows), seconds)
