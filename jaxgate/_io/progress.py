"""A progress bar on a terminal, and plain lines in a log."""

import logging
import time
from typing import Self

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from jaxgate._io.console import errors

_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger(__name__)


class ProgressLine:
    """Shows progress while its `with` block runs, if jaxgate's logger is set to INFO.

    Args:
      label: what is being done.
      detail: what to show until the first update.
    """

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
