"""Progress on stderr: one changing line on a terminal, and a line a step elsewhere."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from npufit.progress import logger


class _Steps(logging.Handler):
    def __init__(self, display: Progress) -> None:
        super().__init__()
        self._display = display
        self._task = display.add_task("", total=None)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno > logging.INFO:
            self._display.console.print(Text(message), soft_wrap=True)
        elif self._display.disable:
            self._display.console.print(Text(f"... {message}"), soft_wrap=True)
        else:
            self._display.reset(self._task, description=message)


@contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    display = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    handler = _Steps(display)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with nullcontext() if display.disable else display:
            yield
    finally:
        logger.removeHandler(handler)
