"""The one search: from the best trial so far, try what the repairs propose, while there is time."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from npufit import progress
from npufit.building.search.builder import Builder
from npufit.building.search.checkpoint import Checkpoint
from npufit.building.search.plan import Plan, Trial
from npufit.building.search.repair import all_repairs
from npufit.job.job import Job

# An engine in this process cannot be stopped, so a trial starts only if it should end by then.
_GRACE_SECONDS = 5.0


class _OutOfTime(Exception):
    pass


class Search:
    def __init__(
        self,
        job: Job,
        scratch: Path,
        file_name: str | None = None,
        *,
        compiles: bool | None = None,
        review: Callable[[Job, Trial], Trial] | None = None,
    ) -> None:
        """`review` may judge a trial again, by more than its single calls."""
        self.job, self._review = job, review
        self.builder = Builder(
            job, scratch, file_name, compiles=job.compiles if compiles is None else compiles
        )
        self.trials: list[Trial] = []
        # Each plan that has been tried, by an earlier run too.
        self.tried: list[Plan] = []
        # After Ctrl-C, the caller writes the result and then raises that again.
        self.interrupted = False
        self._kept: list[Trial] = []
        self._seconds = 0.0

    def best(self) -> Trial:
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
                while better := self._improved(self._kept[-1]):
                    self._kept.append(better)
            checkpoint.forget()
        except _OutOfTime:
            budget.is_ample = False
            checkpoint.write(self._kept[-1].plan, self.tried)
            notices.append(
                f"the search stopped at its budget of {budget.given or round(budget.seconds):g} s; "
                "run the same command again to continue, or give a larger --budget"
            )
        except KeyboardInterrupt:
            checkpoint.write(self._kept[-1].plan, self.tried)
            if not any(each.works for each in self._kept):
                progress.announce("no result works yet; run the same command again to continue")
                raise
            self.interrupted = True
        best = next((each for each in reversed(self._kept) if each.works), self._kept[-1])
        for repair in all_repairs():
            if repair.conclude:
                repair.conclude(self, best)
        best.notices += notices
        return best

    def raise_if_interrupted(self, written: Path | None) -> None:
        if self.interrupted:
            progress.announce(f"wrote {written}, the best result so far; run again to continue")
            raise KeyboardInterrupt

    def _improved(self, best: Trial) -> Trial | None:
        budget = self.job.budget
        if budget.left <= 0 and not best.works:  # even to propose a plan can take long
            raise _OutOfTime
        for repair in all_repairs():
            for words, plan in repair.propose(self, best):
                if plan in self.tried:
                    continue
                if budget.left < max(self._seconds - _GRACE_SECONDS, 0):
                    raise _OutOfTime
                progress.step(f"trying {words} (best so far: {best}; {budget.left:.0f} s left)")
                new = self._try(plan)
                if budget.left <= 0 and new.judgement and not new.built:  # it was stopped
                    del self.tried[-1], self.trials[-1]
                    raise _OutOfTime
                if repair.keeps(best, new):
                    return new
                if new.judgement:
                    with suppress(OSError):
                        shutil.rmtree(new.judgement.folder)
        if budget.left <= 0 and not best.works:  # a repair may have given up for lack of time
            raise _OutOfTime
        return None

    def _try(self, plan: Plan) -> Trial:
        budget, start = self.job.budget, self.job.budget.spent
        trial = self.builder.build(plan)
        trial = self._review(self.job, trial) if self._review else trial
        self.tried.append(plan)
        self.trials.append(trial)
        # The first trial also fits and calibrates, and a compiler in a process can be stopped.
        seconds = budget.spent - start if self._kept else self.builder.own_seconds
        self._seconds = 0.0 if budget.longest_call else seconds
        if trial.built:
            budget.after_success()
        return trial
