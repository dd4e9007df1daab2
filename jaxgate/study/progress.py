"""One display for a whole study: trials done and left, the time left, and each comparison so far."""

import sys
import time
from datetime import timedelta
from importlib import import_module
from typing import Self

from rich.live import Live
from rich.text import Text

from jaxgate._io.console import errors
from jaxgate.report import Units
from jaxgate.runs.shapes import Epoch
from jaxgate.runs.studies import Direction, LoggedVerdict

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_REDRAWS = 0.5


class StudyProgress:
    """Redrawn in place on a terminal and in a notebook, and written as plain lines anywhere else.

    Args:
      name: the study's.
      units: how its metric is written.
      direction: whether more of it is better.
      shown: False keeps it silent.
    """

    def __init__(self, name: str, units: Units, direction: Direction, shown: bool) -> None:
        self._name = name
        self._units = units
        self._goal = f"{'higher' if direction == 'maximize' else 'lower'} {units.name} is better"
        self._shown = shown
        self._stage = "checking the arms"
        self._verdicts: list[LoggedVerdict] = []
        self._done = 0  # trials, with those that an earlier command finished
        self._left = 0
        self._may_end_early = False
        self._said: set[str] = set()
        self._run_here = 0.0  # trials that this command has run
        self._under_way = 0.0  # the part of the present run that is done, in trials
        self._started: float | None = None
        self._pace: float | None = None  # seconds for a trial's steps alone, as the trainer has timed them
        self._last_shown = time.monotonic()
        self._live: Live | None = None
        self._notebook_cell = None

    def __enter__(self) -> Self:
        if self._shown and errors.is_jupyter:
            display = import_module("IPython.display").display
            self._notebook_cell = display({"text/plain": self._headline()}, raw=True, display_id=True)
        elif self._shown and errors.is_terminal and not errors.is_dumb_terminal:
            self._live = Live(
                console=errors, transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()
            )
            self._live.start()
            self._show(now=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live is not None:
            self._live.stop()

    def begin(self, stage: str, trials_left: int, may_end_early: bool) -> None:
        """Starts a stage. `trials_left` counts to the study's end, should no comparison settle on the way."""
        self._stage, self._left, self._may_end_early = stage, trials_left, may_end_early

    def skip(self, trials: int, more_to_run: bool) -> None:
        """Counts the stage's trials that were finished before this command began."""
        self._done += trials
        self._left -= trials
        if more_to_run:
            self._started = self._started or time.monotonic()
            self._show(now=True)

    def finish(self, trials: int) -> None:
        """Counts trials that have just ended."""
        self._done += trials
        self._left -= trials
        self._run_here += trials
        self._under_way = 0.0
        if self._left:  # or else the last look is about to be shown
            self._show()

    def say_once(self, text: str) -> None:
        """Prints a line above the display, unless it has been printed before."""
        if self._shown and text not in self._said:
            self._said.add(text)
            errors.print(text)

    def note_part(self, trials_done: float, seconds_per_trial: float) -> None:
        """Counts the part of the present run that is done, and notes its pace."""
        self._under_way, self._pace = trials_done, seconds_per_trial
        self._show()

    def looked(self, verdicts: list[LoggedVerdict], trials_left: int) -> None:
        """Shows the comparisons as they stand after a look."""
        self._verdicts, self._left = verdicts, trials_left
        self._show(now=True, with_verdicts=True)

    def _headline(self) -> str:
        if not self._done and not self._left:
            return f"{self._name}: {self._stage}"
        at_most = "at most " if self._may_end_early and self._left else ""
        line = f"{self._name}: {self._stage}. {self._done} trials done, {at_most}{self._left} left"
        seconds_per_trial = self._seconds_per_trial()
        if seconds_per_trial is not None and self._left:
            seconds = seconds_per_trial * (self._left - self._under_way)
            line += f", about {timedelta(seconds=round(seconds))} to go"
        return line

    def _seconds_per_trial(self) -> float | None:
        # Until a run has ended, the clock would charge all of the start-up to its first few steps.
        if self._started is None or not self._run_here:
            return self._pace
        return (time.monotonic() - self._started) / (self._run_here + self._under_way)

    def _describe(self, row: LoggedVerdict) -> str:
        line = f"  {row['candidate']} against {row['reference']}: {row['verdict']} after {row['seeds']} seeds"
        return line if row["low"] is None else f"{line} ({self._units.interval(row['low'], row['high'])})"

    def _show(self, now: bool = False, with_verdicts: bool = False) -> None:
        in_place = self._live is not None or self._notebook_cell is not None
        pause = _SECONDS_BETWEEN_REDRAWS if in_place else _SECONDS_BETWEEN_LINES
        if not self._shown or (not now and time.monotonic() - self._last_shown < pause):
            return
        self._last_shown = time.monotonic()
        lines = [self._headline()]
        if self._verdicts and (in_place or with_verdicts):
            lines.append(f"  ({self._goal})")
            lines += map(self._describe, self._verdicts)
        text = "\n".join(lines)
        if self._notebook_cell is not None:
            self._notebook_cell.update({"text/plain": text}, raw=True)
        elif self._live is not None:
            self._live.update(Text(text), refresh=True)
        else:
            errors.print(text)


class RunWatcher:
    """Tells a study's display how far a run in this process has come.

    Args:
      progress: the display.
      trials: the seeds that the run has to train.
      steps_per_trial: the steps of each.
    """

    def __init__(self, progress: StudyProgress, trials: int, steps_per_trial: int) -> None:
        self._progress = progress
        self._trials = trials
        self._steps_per_trial = steps_per_trial

    def laid_out(self, description: str) -> None:
        self._progress.say_once(description)

    def stepped(self, steps_left: int, seconds_per_step: float) -> None:
        trials_done = self._trials - steps_left / self._steps_per_trial
        self._progress.note_part(trials_done, seconds_per_trial=seconds_per_step * self._steps_per_trial)

    def epoch_done(self, epoch: Epoch) -> None:
        """The study's display shows no epochs."""
