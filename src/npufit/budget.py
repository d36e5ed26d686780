"""The time that a command may take: for its search, and for each call to a compiler."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from npufit.errors import NpufitError

# Without --budget a search has this long, or this many times its first build if that is more.
_DEFAULT_SECONDS, _TIMES_THE_FIRST_BUILD = 600.0, 8.0
# A compile has these seconds: in any case, for each node, for each MB of weights, and at most.
_LEAST, _FOR_A_NODE, _FOR_A_MEGABYTE, LONGEST_CALL = 120.0, 2.0, 10.0, 1800.0
# Once the model has been built, a compile that takes this many times as long has hung.
_TIMES_THE_LONGEST, _LEAST_SHARE = 10.0, 0.25


class Budget:
    def __init__(self, seconds: float | None = None) -> None:
        if seconds is not None and not 0 < seconds < math.inf:
            raise NpufitError(f"--budget is {seconds}. Give a number of seconds, such as 300.")
        self.given, self.seconds, self._start = seconds, seconds or math.inf, time.monotonic()
        self.call_seconds = self._by_size = LONGEST_CALL
        # The longest call to a compiler so far. Those that the cache answered take no time.
        self.longest_call = 0.0
        # The time of the calls that gave no answer within their limit.
        self._lost = 0.0
        self._cut = math.inf
        # False once a search has had to stop for it.
        self.is_ample = True

    @property
    def spent(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.spent

    @property
    def until_cut(self) -> float:
        """How long a call to a compiler may still take, whatever its own limit."""
        return max(self._cut - self.spent, 0.0)

    def expect(self, nodes: int, weight_bytes: int) -> None:
        seconds = _LEAST + _FOR_A_NODE * nodes + _FOR_A_MEGABYTE * weight_bytes / 1e6
        self.call_seconds = self._by_size = min(seconds, LONGEST_CALL)
        if self.given:  # a hang in the first build would pass a small budget many times over
            self.call_seconds = min(self._by_size, max(self.given, self._short_limit))

    @property
    def _short_limit(self) -> float:
        return self._by_size - _LEAST * (1 - _LEAST_SHARE)

    def after_first_build(self, *, resumed: bool) -> None:
        """A search that continues has only rebuilt its best plan, and so its time starts now."""
        worked = self.spent - self._lost
        self.seconds = self.given or max(_DEFAULT_SECONDS, _TIMES_THE_FIRST_BUILD * worked)
        self.seconds += self.spent * resumed

    def after_hang(self, seconds: float) -> None:
        """A hang earns no larger budget, and the search for its cause will meet more of them."""
        self._lost += seconds
        self.call_seconds = min(self.call_seconds, self._short_limit)

    def after_success(self) -> None:
        if self.longest_call:
            seconds = max(_TIMES_THE_LONGEST * self.longest_call, _LEAST_SHARE * self._by_size)
            self.call_seconds = min(max(seconds, _LEAST / 2), LONGEST_CALL)

    @contextmanager
    def running(self) -> Iterator["Budget"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    @contextmanager
    def cutting(self, seconds: float = math.inf) -> Iterator[None]:
        """In here, a compiler is stopped when the budget ends, or after `seconds`."""
        earlier, self._cut = self._cut, min(self.seconds, self.spent + seconds)
        try:
            yield
        finally:
            self._cut = earlier


_current: ContextVar[Budget] = ContextVar("budget")


def current() -> Budget:
    return _current.get(None) or Budget()
