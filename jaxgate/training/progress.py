"""What the user sees while a run trains."""

import logging
from datetime import timedelta
from typing import Protocol

from jaxgate._io.console import ProgressLine
from jaxgate.runs.shapes import Epoch

log = logging.getLogger(__name__)


class Watcher(Protocol):
    """Whatever wants to know how a run is getting on."""

    def laid_out(self, description: str) -> None:
        """Called before the first step, with the layout that was chosen and the reason."""

    def stepped(self, steps_left: int, seconds_per_step: float) -> None:
        """Called about once a second. Both figures count the steps of single seeds."""

    def epoch_done(self, epoch: Epoch) -> None:
        """Called with the latest epoch of one of the seeds."""


class Unwatched:
    """The watcher of a run that nobody watches."""

    def laid_out(self, description: str) -> None:
        """Does nothing."""

    def stepped(self, steps_left: int, seconds_per_step: float) -> None:
        """Does nothing."""

    def epoch_done(self, epoch: Epoch) -> None:
        """Does nothing."""


class RunProgress:
    """Shows one run's progress."""

    def __init__(self, line: ProgressLine, total_steps: int, batch_size: int) -> None:
        self._line = line
        self._total_steps = total_steps
        self._batch_size = batch_size
        self._latest_epoch = ""

    def laid_out(self, description: str) -> None:
        log.info(description)

    def epoch_done(self, epoch: Epoch) -> None:
        self._latest_epoch = f", epoch {epoch['epoch']} loss {epoch['train_loss']:.3f}"
        if "validation_accuracy" in epoch:
            self._latest_epoch += f" validation {epoch['validation_accuracy']:.1%}"

    def stepped(self, steps_left: int, seconds_per_step: float) -> None:
        rate = self._batch_size / seconds_per_step
        time_left = timedelta(seconds=round(steps_left * seconds_per_step))
        share_done = 1 - steps_left / self._total_steps
        self._line.update(share_done, f"{rate:,.0f} images/s, {time_left} left{self._latest_epoch}")
