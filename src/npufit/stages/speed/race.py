"""Which of several is the fastest, on a machine whose speed changes while they are timed.

Each round times every one once, in a new order. Only times from the same round are compared, and
only those of the quieter rounds, as another program can only ever slow a run down.
"""

import random
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Generic, TypeVar

_T = TypeVar("_T", bound=Hashable)
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 60
# One is out when it has lost so many rounds more than it has won against the leader. If it were
# the faster in two rounds of three, that would happen once in 2 ** _BEHIND times.
_BEHIND = 8
# Or sooner, if it takes so many times as long in every round.
_HOPELESS = 1.5


@dataclass
class Race(Generic[_T]):
    """`turn` gives the time of one's fastest run in a short turn."""

    turn: Callable[[_T], float]
    rounds: list[Mapping[_T, float]] = field(default_factory=list)

    def run(self, runners: Sequence[_T], seconds: float) -> list[_T]:
        """Those that are not shown to be slower, the fastest first."""
        left, end = [*runners], time.monotonic() + seconds
        for number in range(_MOST_ROUNDS):
            start, order = time.monotonic(), random.Random(number).sample(left, len(left))
            self.rounds.append({each: self.turn(each) for each in order})
            times, own = self.times(left), self.rounds[-number - 1 :]
            left.sort(key=times.__getitem__)
            if len(own) >= _FEWEST_ROUNDS:
                left[1:] = [each for each in left[1:] if not _has_lost(each, left[0], own)]
            late = 2 * time.monotonic() - start > end
            if len(left) == 1 or (late and len(own) >= _FEWEST_ROUNDS):
                break
        return left

    def times(self, runners: Sequence[_T]) -> dict[_T, float]:
        """From the quieter half of the rounds that had them all."""
        rounds = [{each: e[each] for each in runners} for e in self.rounds if {*runners} <= {*e}]
        rounds.sort(key=lambda each: geometric_mean(each.values()))
        quiet = [(e, geometric_mean(e.values())) for e in rounds[: (len(rounds) + 1) // 2]]
        pace = median(own for _, own in quiet)
        return {each: pace * median(e[each] / own for e, own in quiet) for each in runners}


def _has_lost(one: _T, leader: _T, rounds: Sequence[Mapping[_T, float]]) -> bool:
    own, leaders = ([each[runner] for each in rounds] for runner in (one, leader))
    if min(own) <= min(leaders):  # it may be the faster when nothing disturbs it
        return False
    ratios = [mine / other for mine, other in zip(own, leaders, strict=True)]
    return min(ratios) > _HOPELESS or sum(1 if each > 1 else -1 for each in ratios) >= _BEHIND
