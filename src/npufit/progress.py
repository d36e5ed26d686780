"""Progress goes to the `npufit` logger, which is silent until a program listens."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("npufit")
logger.addHandler(logging.NullHandler())
_muted = ContextVar("muted", default=False)


def step(message: str) -> None:
    """Say which long step starts now."""
    if not _muted.get():
        logger.info(message)


@contextmanager
def muted() -> Iterator[None]:
    """For a step made of many small ones, which are not worth a line each."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


def announce(message: str) -> None:
    """Say something that must stay on the screen while the work goes on."""
    logger.warning(message)


@contextmanager
def silenced(library: str, below: int = logging.ERROR) -> Iterator[None]:
    """Keeps another library's warnings off the terminal."""
    other = logging.getLogger(library)
    level = other.level
    other.setLevel(below)
    try:
        yield
    finally:
        other.setLevel(level)
