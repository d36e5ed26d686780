"""Which of several is the fastest, on a machine whose speed changes while they are timed.

Each round times every one once, in a new order. Only times from the same round are compared, and
only those of the quieter rounds, as another program can only ever slow a run down.
"""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Generic, TypeVar

from npufit.building.speed.stopwatch import take_turns

_T = TypeVar("_T", bound=Hashable)
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 60
# One is out when it has lost so many rounds more than it has won against the leader. If it were
# the faster in two rounds of three, that would happen once in 2 ** _BEHIND times.
_BEHIND = 8
# Or sooner, if it takes so many times as long in every round.
_HOPELESS = 1.5
# While so few rounds disagree on who leads, a race goes on this long past its time.
_ENOUGH_ROUNDS, _GRACE_SECONDS = 12, 4.0


@dataclass
class Race(Generic[_T]):
    """`turn` gives the time of one's fastest run in a short turn."""

    turn: Callable[[_T], float]
    rounds: list[Mapping[_T, float]] = field(default_factory=list)

    def run(self, runners: Sequence[_T], seconds: float) -> list[_T]:
        """Those that are not shown to be slower, the fastest first."""
        left, end = [*runners], time.monotonic() + max(seconds, 0)
        for number in range(_MOST_ROUNDS):
            start = time.monotonic()
            self.rounds.append(take_turns(left, self.turn, number))
            times, own = self.times(left), self.rounds[-number - 1 :]
            left.sort(key=times.__getitem__)
            if len(own) >= _FEWEST_ROUNDS:
                left[1:] = [runner for runner in left[1:] if not _has_lost(runner, left[0], own)]
            mixed = any(min(left, key=r.__getitem__) != left[0] for r in own)
            grace = _GRACE_SECONDS * (mixed and len(own) < _ENOUGH_ROUNDS)
            late = 2 * time.monotonic() - start > end + grace
            if len(left) == 1 or (late and len(own) >= _FEWEST_ROUNDS):
                break
        return left

    def times(self, runners: Sequence[_T]) -> dict[_T, float]:
        """Each against the one with the fastest turn, so that a newcomer voids no earlier round."""
        best = min(runners, key=lambda one: min(t[one] for t in self.rounds if one in t))
        pace = median(times[best] for times in self._quiet(best, best))
        return {
            runner: pace * median(r[runner] / r[best] for r in self._quiet(runner, best))
            for runner in runners
        }

    def _quiet(self, one: _T, other: _T) -> list[Mapping[_T, float]]:
        """The quieter half of the rounds that had both."""
        rounds = [times for times in self.rounds if one in times and other in times]
        return sorted(rounds, key=lambda times: times[one] * times[other])[: (len(rounds) + 1) // 2]


def _has_lost(one: _T, leader: _T, rounds: Sequence[Mapping[_T, float]]) -> bool:
    own, leaders = ([times[runner] for times in rounds] for runner in (one, leader))
    if min(own) <= min(leaders):  # it may be the faster when nothing disturbs it
        return False
    ratios = [mine / other for mine, other in zip(own, leaders, strict=True)]
    return min(ratios) > _HOPELESS or sum(1 if ratio > 1 else -1 for ratio in ratios) >= _BEHIND
