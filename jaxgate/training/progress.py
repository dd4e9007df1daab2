"""What the user sees while a group of seeds trains: a bar on a terminal, and plain lines elsewhere."""

import logging
import time
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from jaxgate._io.console import errors
from jaxgate.devices import hosts

_SECONDS_BETWEEN_LINES = 10

log = logging.getLogger(__name__)


class ProgressView:
    def __init__(self, label: str, total_steps: int) -> None:
        self._label, self._total, self._note, self._last_line = label, total_steps, "", time.monotonic()
        self._as_bar = errors.is_terminal and hosts.is_primary() and log.isEnabledFor(logging.INFO)
        text = {"markup": False}
        self._bar = Progress(
            TextColumn("{task.description}", **text),  # type: ignore[arg-type]
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", **text),  # type: ignore[arg-type]
            console=errors,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(label, total=total_steps, detail="compiling")

    def __enter__(self) -> Self:
        if self._as_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._as_bar:
            self._bar.stop()

    def epoch_done(self, epoch: dict[str, Any]) -> None:
        self._note = f", epoch {epoch['epoch']} loss {epoch['train_loss']:.3f}"
        if epoch.get("validation_accuracy") is not None:
            self._note += f" validation {epoch['validation_accuracy']:.1%}"

    def update(self, done: int, images_per_second: float, seconds_left: float) -> None:
        detail = (
            f"{images_per_second:,.0f} images/s, {timedelta(seconds=round(seconds_left))} left{self._note}"
        )
        self._bar.update(self._task, completed=done, detail=detail)
        if not self._as_bar and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            log.info("%s: %.0f%%, %s", self._label, 100 * done / self._total, detail)
