"""One display for a whole study: trials done and left, the time left, and each comparison so far."""

import sys
import time
from datetime import timedelta
from importlib import import_module
from typing import Self

from rich.live import Live
from rich.text import Text

from jaxgate._io.console import errors
from jaxgate.report.metrics import Units
from jaxgate.report.verdicts import Judged
from jaxgate.report.wording import better_way, on_task
from jaxgate.study.plan import Plan

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_REDRAWS = 0.5


class StudyProgress:
    """Redrawn in place on a terminal and in a notebook, and written as plain lines anywhere else."""

    def __init__(self, plan: Plan, shown: bool) -> None:
        self._name, self._metric, self._rule, self._shown = plan.name, plan.file.metric, plan.rule, shown
        self._stage = "checking the arms"
        self._verdicts: list[Judged] = []
        self._shares = False  # whether every score so far lies between 0 and 1
        self._done = 0  # trials, with those that an earlier command finished
        self._left = 0  # to the study's end, should no comparison settle on the way
        self._later = 0  # those of them that belong to later stages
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

    def begin(self, stage: str, later: int) -> None:
        """Starts a stage, after which up to `later` trials remain."""
        self._stage, self._later = stage, later

    def plan(self, trials: int, to_run: int) -> None:
        """Counts trials that are wanted now. An earlier command has finished all but `to_run` of them."""
        self._done += trials - to_run
        self._left = self._later + to_run
        if to_run:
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

    def looked(self, verdicts: list[Judged], shares: bool, later: int) -> None:
        """Shows the comparisons as they stand after a look."""
        self._verdicts, self._shares, self._left = verdicts, shares, later
        self._show(now=True, with_verdicts=True)

    def _headline(self) -> str:
        if not self._done and not self._left:
            return f"{self._name}: {self._stage}"
        line = (
            f"{self._name}: {self._stage}. {self._done} trials done, "
            f"{'about ' * bool(self._left)}{self._left} left"
        )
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

    def _describe(self, judged: Judged) -> str:
        pair, outcome = judged.pair, judged.outcome
        line = (
            f"  {pair['candidate']} against {pair['reference']}{on_task(pair)}: {outcome.word} after "
            f"{outcome.seeds} seeds"
        )
        if outcome.low is None or outcome.high is None:
            return line
        units = Units.for_metric(self._metric, self._shares, resolution=(outcome.high - outcome.low) or 1)
        return f"{line} ({units.interval(outcome.low, outcome.high)})"

    def _show(self, now: bool = False, with_verdicts: bool = False) -> None:
        in_place = self._live is not None or self._notebook_cell is not None
        pause = _SECONDS_BETWEEN_REDRAWS if in_place else _SECONDS_BETWEEN_LINES
        if not self._shown or (not now and time.monotonic() - self._last_shown < pause):
            return
        self._last_shown = time.monotonic()
        lines = [self._headline()]
        if self._verdicts and (in_place or with_verdicts):
            lines.append(f"  ({better_way(self._rule.direction)} {self._metric} is better)")
            lines += map(self._describe, self._verdicts)
        text = "\n".join(lines)
        if self._notebook_cell is not None:
            self._notebook_cell.update({"text/plain": text}, raw=True)
        elif self._live is not None:
            self._live.update(Text(text), refresh=True)
        else:
            errors.print(text)
