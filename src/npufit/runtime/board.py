"""What the executors of all boards share."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable

from npufit.errors import NpufitError
from npufit.kinds import Engine, Ran
from npufit.runtime.executor import Executor

UNTESTED = "npufit's board support is untested on hardware"


class BoardExecutor(Executor):
    engine: Engine = "board"
    ran: Ran = "board"
    notices: tuple[str, ...] = (UNTESTED,)


def load_library(files: Iterable[str], vendor: str, fix: str) -> ctypes.CDLL:
    """The first of the files that loads."""
    reasons = []
    for file in files:
        try:
            return ctypes.CDLL(file)
        except OSError as error:
            reasons.append(error)
    raise NpufitError(f"this board lacks {vendor}'s runtime ({reasons[0]}). {fix}.")


def version_notices(runtime: str | None, toolkit: str | None, library: str) -> tuple[str, ...]:
    if not runtime:
        return (f"the board's runtime gave no version; it should be {toolkit} or newer",)
    if _numbers(runtime) >= _numbers(toolkit or ""):
        return ()
    return (
        f"the board's runtime ({runtime}) is older than the toolkit that built the model "
        f"({toolkit}), which can give wrong answers: update {library}",
    )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
