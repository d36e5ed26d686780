"""`build --tune`: candidates timed in turns on this machine, the fastest first."""

import math
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from npufit import progress
from npufit.backends.worker import WorkerDied, WorkerError, watching_for_stops
from npufit.building.search.builder import Builder
from npufit.building.search.engines import COPIED, UNTOUCHED, EngineBuild, EngineChoice
from npufit.building.search.plan import Plan
from npufit.building.speed.race import Race
from npufit.building.speed.stopwatch import SECONDS_A_TURN, Stopwatch
from npufit.errors import NpufitError, summary
from npufit.graph.queries import specs_of
from npufit.job.job import Job
from npufit.timings import Timing, Tuning
from npufit.transforms.placement.constraints import NPU

_FEWEST_RUNS, _SECONDS_OF_A_SLOW_RUN = 3, 1.0
# Of the time that is left: for TVM, for the race before it, and for the last check.
_FOR_TVM, _FOR_THE_FIRST_RACE, _FOR_THE_LAST_CHECK, _LEAST_FOR_TVM = 0.8, 0.1, 0.3, 10.0


def require_tunable(job: Job) -> None:
    seconds = job.options.search.tune
    if seconds is not None and not 0 < seconds < math.inf:
        raise NpufitError(f"--tune is {seconds}. Give a number of seconds, such as 120.")
    whole_on_cpu = job.target.profile.chip == "cpu" and not job.options.placement.place
    if seconds and not (job.compiles and (whole_on_cpu or job.target.default_device == NPU)):
        raise NpufitError(
            "--tune times a whole model on this machine, or asks an NPU's compiler for its "
            "figures. Give --target cpu without --place, or an NPU whose compiler is installed; "
            "and leave out --no-compiler."
        )


@dataclass(eq=False)
class _Runner:
    plan: Plan
    engine: EngineChoice
    build: EngineBuild
    # None: it has not been built, or its answers differ.
    process: Stopwatch | None = None
    seconds: float = math.inf
    # Why it is out.
    outcome: str | None = None


class Tuner:
    def __init__(self, builder: Builder, plans: Sequence[Plan], seconds: float) -> None:
        builds = ((plan, plan.engine, builder.engine_build(plan)) for plan in plans)
        self._runners = [_Runner(plan, own, build) for plan, own, build in builds if own and build]
        self._job, self._start, self._budget = builder.job, time.monotonic(), seconds
        self._race = Race(self._turn)
        # After Ctrl-C, the first is the best of those that were built by then.
        self.interrupted = False

    @property
    def _left(self) -> float:
        return self._budget - (time.monotonic() - self._start)

    def fastest_first(self) -> Generator[Plan, None, None]:
        """The next one is asked for only if the answers of the last one differ."""
        runners = self._runners
        with ExitStack() as self._processes:
            with self._until_interrupted():
                for runner in runners:
                    if runner.engine.name == "tvm":
                        self._time(runners, self._left * _FOR_THE_FIRST_RACE)
                    self._enter(runner, runners)
            while left := [runner for runner in runners if runner.process]:
                with self._until_interrupted():
                    if not self.interrupted:
                        self._time(left, self._left * (1 - _FOR_THE_LAST_CHECK))
                        self._check_against_untouched(left)
                leader, spent = min(left, key=lambda r: r.seconds), self._budget - self._left
                yield replace(leader.plan, tuning=_report(runners, leader, spent, self.interrupted))
                for runner in () if self.interrupted else left:
                    runner.outcome = None  # it lost to one that is out, which does not rank it
                leader.process, leader.outcome = None, "its answers differ"

    @contextmanager
    def _until_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._stop(self._runners)

    def _stop(self, runners: Sequence[_Runner]) -> None:
        """The rounds that were finished still rank those that ran in them."""
        self.interrupted = True
        if self._race.rounds:
            last = [*self._race.rounds[-1]]
            timed = [runner for runner in runners if any(runner in r for r in self._race.rounds)]
            self._rank(timed, sorted(last, key=self._race.times(last).__getitem__), self._race)
        for runner in runners:
            if runner.seconds == math.inf and not runner.outcome:
                runner.outcome = "not timed: the build was interrupted"

    def _enter(self, runner: _Runner, runners: Sequence[_Runner]) -> None:
        engine, others = runner.engine, [other for other in runners if other.process]
        if others and engine.name == "tvm":
            runner.outcome = self._against_tvm(runner.build, others)
        elif others and self._left <= 0 and engine.form not in (UNTOUCHED, COPIED):
            runner.outcome = "not tried: the time was up"
        if runner.outcome:
            return
        progress.step(f"trying {engine.label} ({max(self._left, 0):.0f} s left)")
        limit = self._left * _FOR_TVM if others and engine.name == "tvm" else None
        try:
            with watching_for_stops() as stops:
                built = runner.build.compile(limit, max(self._left, 0) * _FOR_TVM)
            if stops and limit:
                runner.outcome = "not compiled in the time that was left; give a larger --tune"
                return
            if built.part is None:
                raise NpufitError(built.findings[0].message)
            with runner.build.as_bundle() as bundle:
                runner.process = Stopwatch(bundle, self._job.reference.samples[0], None)
            self._processes.callback(runner.process.close)
        except (NpufitError, WorkerError, WorkerDied) as error:
            runner.outcome = f"refused: {summary(error)}"

    def _against_tvm(self, build: EngineBuild, others: Sequence[_Runner]) -> str | None:
        if any(spec.static_shape is None for spec in specs_of(build.model.graph.inputs)):
            return "not tried: it needs fixed shapes, from --shape"
        if min(others, key=lambda runner: runner.seconds).engine.form == COPIED:
            return "not tried: a copy at the speed of memory leads"
        return "not tried: too little time was left" if self._left < _LEAST_FOR_TVM else None

    def _turn(self, runner: _Runner) -> float:
        assert runner.process is not None
        ask = partial(runner.process.ask, "times", own_time=self._job.target.settings.threads == 1)
        try:
            times = ask(seconds=SECONDS_A_TURN)
            while len(times) < _FEWEST_RUNS and sum(times) < _SECONDS_OF_A_SLOW_RUN:
                times += ask(seconds=0)
            if self._job.target.settings.threads != 1:
                runner.process.ask("rest")
        except (WorkerError, WorkerDied) as error:
            raise NpufitError(
                f"{runner.engine.label} failed while it was timed ({summary(error)}). Choose "
                "another --engine."
            ) from error
        return float(min(times))

    def _time(self, runners: Sequence[_Runner], seconds: float) -> None:
        racing = [runner for runner in runners if runner.process and not runner.outcome]
        if racing:
            progress.step(f"timing {len(racing)} candidates in turns")
            left = self._race.run(racing, seconds)
            for runner in racing:
                runner.outcome = None if runner in left else "slower"
            self._rank([runner for runner in runners if runner.process], left, self._race)

    def _rank(self, timed: Sequence[_Runner], left: Sequence[_Runner], race: Race[_Runner]) -> None:
        """One that never met the leader keeps its ratio to the leader before, who did."""
        earlier = min(timed, key=lambda runner: runner.seconds)
        before, times = earlier.seconds, race.times(left)
        for runner in timed:
            if runner not in times and any({runner, left[0]} <= {*own} for own in race.rounds):
                pair = race.times([runner, left[0]])
                # It lost, even if its quiet rounds alone say otherwise.
                ratio = max(pair[runner] / pair[left[0]], math.nextafter(1, math.inf))
                times[runner] = times[left[0]] * ratio
        drift = times.get(earlier, before) / before if before < math.inf else 1.0
        for runner in timed:
            runner.seconds = times.get(runner, runner.seconds * drift)

    def _check_against_untouched(self, runners: Sequence[_Runner]) -> None:
        """In new rounds, as the winner of many may only have been lucky."""
        timed = sorted((r for r in runners if r.process), key=lambda runner: runner.seconds)
        plain = [runner for runner in timed if runner.engine.form == UNTOUCHED]
        if len(finalists := [*dict.fromkeys(timed[:1] + plain)]) > 1:
            progress.step("timing the fastest against the untouched model")
            race = Race(self._turn)
            self._rank(timed, race.run(finalists, self._left), race)


def _report(runners: Sequence[_Runner], winner: _Runner, seconds: float, stopped: bool) -> Tuning:
    rows = [
        Timing(
            runner.engine.name,
            runner.engine.form,
            runner.seconds if runner.seconds < math.inf else None,
            "chosen" if runner is winner else runner.outcome or "slower",
        )
        for runner in sorted(runners, key=lambda runner: runner.seconds)
    ]
    plain = [r for r in runners if r.engine.form == UNTOUCHED and r.seconds < math.inf]
    rival = min(plain, key=lambda runner: runner.seconds, default=winner)
    reason = f"{winner.engine.label} is the fastest that agrees"
    if stopped:
        reason = f"{winner.engine.label} was the best when the build was interrupted"
    elif rival is not winner:
        reason += f": {rival.seconds / winner.seconds:.2f} times as fast as {rival.engine.label}"
    return Tuning(reason, tuple(rows), seconds)
