"""The terminal. Markup is off, so that users' names print as they were typed."""

import logging
import time
from collections.abc import Iterable, Sequence
from typing import Self

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table

_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger(__name__)
output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


class LogHandler(logging.Handler):
    """Prints above a running progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        errors.print(record.getMessage())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints the rows under the header, in aligned columns."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    # In a file or a pipe, each row stays on one line.
    width = None if output.is_terminal else 1000
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def percent(value: float | None) -> str:
    """A share as a percentage, or a dash where there is none."""
    return "-" if value is None else f"{value:.2%}"


class ProgressLine:
    """A bar on a terminal and plain lines in a log, while its `with` block runs and INFO is logged."""

    def __init__(self, label: str, detail: str) -> None:
        self._label = label
        self._last_line = time.monotonic()
        self._as_bar = errors.is_terminal and log.isEnabledFor(logging.INFO)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=errors,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(label, total=1, detail=detail)

    def __enter__(self) -> Self:
        if self._as_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._as_bar:
            self._bar.stop()

    def update(self, share_done: float, detail: str) -> None:
        """`share_done` runs from 0 to 1."""
        self._bar.update(self._task, completed=share_done, detail=detail)
        if not self._as_bar and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%s: %.0f%%, %s", self._label, 100 * share_done, detail)
