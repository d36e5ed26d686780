"""Progress on stderr: one changing line on a terminal, and elsewhere a line a kind of step."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from npufit.progress import logger

_SECONDS_BETWEEN_REPEATS = 30


class _Steps(logging.Handler):
    def __init__(self, display: Progress, *, verbose: bool) -> None:
        super().__init__()
        self._display, self._verbose = display, verbose
        self._printed: dict[str, float] = {}
        self._task = display.add_task("", total=None)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno > logging.INFO:
            self._display.console.print(Text(message), soft_wrap=True)
        elif self._display.disable:
            kind = re.sub(r"[\d.,]+", "", message)  # such as one sample after another
            if (
                self._verbose
                or record.created - self._printed.get(kind, 0) > _SECONDS_BETWEEN_REPEATS
            ):
                self._printed[kind] = record.created
                self._display.console.print(Text(f"... {message}"), soft_wrap=True)
        else:
            self._display.reset(self._task, description=message)


@contextmanager
def showing_progress(*, verbose: bool = False) -> Iterator[None]:
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    display = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    handler = _Steps(display, verbose=verbose)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with nullcontext() if display.disable else display:
            yield
    finally:
        logger.removeHandler(handler)
