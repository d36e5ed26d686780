"""The one search: from the best trial so far, try what the repairs propose, while there is time."""

import shutil
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from npufit import progress
from npufit.building.search.builder import Builder
from npufit.building.search.checkpoint import Checkpoint
from npufit.building.search.plan import Plan, Trial
from npufit.verdict.comparisons import is_only_imprecise

# An engine in this process cannot be stopped, so a trial starts only if it should end by then.
_GRACE_SECONDS = 5.0
# Writing a bundle and comparing it take about as long as this many trials.
_TRIALS_TO_FINISH = 2

# Words that complete "trying ...", and the plan. A trial is the given one with more exact findings.
Proposals = Generator[tuple[str, Plan] | Trial, None, None]


def no_worse(old: Trial, new: Trial) -> bool:
    return new.score <= old.score


def always(old: Trial, new: Trial) -> bool:
    """For a step on the way, after which the next failure shows."""
    return True


@dataclass(frozen=True)
class Repair:
    # Repairs with lower numbers are asked first.
    order: int
    propose: Callable[["Search", Trial], Proposals]
    # Whether the search goes on from the new trial, and not from the old one.
    keeps: Callable[[Trial, Trial], bool] = no_worse
    # Gives the final trial, with a word on what could not be repaired.
    conclude: Callable[["Search", Trial], Trial] | None = None
    # It is asked once, when the others are done or out of time, and it minds the time itself.
    last: bool = False


class _OutOfTime(Exception):
    pass


class Search:
    def __init__(self, builder: Builder, repairs: Sequence[Repair]) -> None:
        self.builder, self.job, self._repairs = builder, builder.job, repairs
        self.trials: list[Trial] = []
        # Each plan that has been tried, by an earlier run too.
        self.tried: list[Plan] = []
        # After Ctrl-C, the caller writes the result and then raises that again.
        self.interrupted = False
        # A repair sets this if it leaves out a plan that would take too long.
        self.lacks_time = False
        self._kept: list[Trial] = []
        self._seconds = 0.0

    def run(self) -> Trial:
        """The best trial."""
        notices = self._repair()
        while not self._kept[-1].works and any(trial.works for trial in self._kept):
            self._kept.pop()
        try:
            for repair in self._repairs:
                if repair.last and not self.interrupted:
                    self._ask(repair)
        except KeyboardInterrupt:
            self.interrupted = True
        best = self._kept[-1]
        for repair in self._repairs:
            best = repair.conclude(self, best) if repair.conclude else best
        return best.noted(*notices)

    def raise_if_interrupted(self, written: Path | None) -> None:
        if self.interrupted:
            progress.announce(f"wrote {written}, the best result so far; run again to continue")
            raise KeyboardInterrupt

    def _repair(self) -> list[str]:
        """Until no repair has a better plan. It returns what to tell the user of the time."""
        budget, checkpoint = self.job.budget, Checkpoint(self.job)
        first, self.tried = checkpoint.read() or (Plan(self.job.allowed.approximate), [])
        resumed = bool(self.tried)
        notices = ["the search continued where an earlier run had stopped"] * resumed
        self._kept.append(self._try(first))
        budget.after_first_build(resumed=resumed)
        if resumed:  # it tries one new plan, however long that takes
            self._seconds = 0.0
        try:
            with budget.cutting():
                while self._improve():
                    pass
            if self.lacks_time:
                raise _OutOfTime
            checkpoint.forget()
            # Its user may accept it with --tolerance, which should then take no second search.
            if self._kept[1:] and (built := self._kept[-1].built) and is_only_imprecise(built):
                checkpoint.write(self._kept[-1].plan, self.tried)
        except _OutOfTime:
            budget.is_ample = False
            checkpoint.write(self._kept[-1].plan, self.tried)
            notices.append(
                f"the search stopped at its budget of {budget.given or round(budget.seconds):g} s; "
                "run the same command again to continue, or give a larger --budget"
            )
        except KeyboardInterrupt:
            checkpoint.write(self._kept[-1].plan, self.tried)
            if not any(trial.works for trial in self._kept):
                progress.announce("no result works yet; run the same command again to continue")
                raise
            self.interrupted = True
        return notices

    def _improve(self) -> bool:
        self._require_time_or_success()  # even to propose a plan can take long
        if any(self._ask(repair) for repair in self._repairs if not repair.last):
            return True
        self._require_time_or_success()  # a repair may have given up for lack of time
        return False

    def _require_time_or_success(self) -> None:
        if self.job.budget.left <= 0 and not self._kept[-1].works:
            raise _OutOfTime

    def _ask(self, repair: Repair) -> bool:
        """Whether one of its plans gave a better trial."""
        with closing(repair.propose(self, self._kept[-1])) as proposals:
            for proposal in proposals:
                best = self._kept[-1]
                if isinstance(proposal, Trial):
                    self._kept[-1] = proposal
                    self.trials = [proposal if old is best else old for old in self.trials]
                elif proposal[1] not in self.tried:
                    new = self._try_last(*proposal) if repair.last else self._try_in_time(*proposal)
                    if repair.keeps(best, new):
                        self._kept.append(new)
                        return True
                    if new.judgement:
                        with suppress(OSError):
                            shutil.rmtree(new.judgement.folder)
        return False

    def _try_in_time(self, words: str, plan: Plan) -> Trial:
        budget, best = self.job.budget, self._kept[-1]
        needed = self._seconds * (1 + _TRIALS_TO_FINISH * self.job.bundles)
        if budget.left < max(needed - _GRACE_SECONDS, 0):
            raise _OutOfTime
        progress.step(f"trying {words} (best so far: {best}; {budget.left:.0f} s left)")
        new = self._try(plan)
        if budget.left <= 0 and new.judgement and not new.built:  # it was stopped
            del self.tried[-1], self.trials[-1]
            raise _OutOfTime
        return new

    def _try_last(self, words: str, plan: Plan) -> Trial:
        progress.step(f"trying {words}")
        return self.builder.build(plan)

    def _try(self, plan: Plan) -> Trial:
        budget, start = self.job.budget, self.job.budget.spent
        trial = self.builder.build(plan)
        self.tried.append(plan)
        self.trials.append(trial)
        # The first trial also fits and calibrates, and a compiler in a process can be stopped.
        seconds = budget.spent - start if self._kept else self.builder.own_seconds
        self._seconds = 0.0 if budget.longest_call else seconds
        if trial.built:
            budget.after_success()
        return trial
