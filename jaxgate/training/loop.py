"""Trains a group of seeds side by side, and decides when to stop for an epoch, a checkpoint or a signal."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import jax
import numpy as np

from jaxgate._io import signals
from jaxgate.devices import hosts, sweep
from jaxgate.errors import Interrupted
from jaxgate.runs.scoring import Batch
from jaxgate.training.feeds import TrainingFeed
from jaxgate.training.preparing import PreparedRun
from jaxgate.training.program import Carry, empty_totals
from jaxgate.training.progress import Watcher
from jaxgate.training.saving import Saver
from jaxgate.training.seeds import Seed, bring_up_to
from jaxgate.training.waiting import DataWait

# The host queues about this much work, a stretch, before it waits for the device and looks for a signal.
_SECONDS_PER_STRETCH = 1.5
_MAX_GROWTH_OF_A_STRETCH = 8


class _Decision(NamedTuple):
    stop_signal: int  # 0 if there is none
    save: bool


def _running(seeds: list[Seed]) -> list[Seed]:
    return [seed for seed in seeds if seed.is_running]


class Loop:
    """The training loop of one run.

    Args:
      run: what to train.
      saver: stores its records and checkpoints.
      watcher: is told of the progress.
      steps_left: over all the seeds that this command will train.
    """

    def __init__(self, run: PreparedRun, saver: Saver, watcher: Watcher, steps_left: int) -> None:
        self._run = run
        self._saver = saver
        self._watcher = watcher
        self._steps_left = steps_left
        self._feed = TrainingFeed(run.dataset, run.batching, run.layout)
        self._data_wait = DataWait(self._feed.advice_if_slow)
        self._last_save = time.monotonic()
        self._steps_per_stretch = 1

    def finish(self, group: list[Seed]) -> None:
        """Trains every seed of the group to its end.

        A kill between two seeds' saves leaves them at different steps. Those behind catch up first.
        """
        while running := _running(group):
            first, *later = sorted({seed.record.step for seed in running})
            cohort = [seed for seed in running if seed.record.step == first]
            self._advance(cohort, until=min([*later, self._run.program.total_steps]))

    def _advance(self, cohort: list[Seed], until: int) -> None:
        """Trains seeds that stand at one step, in stretches, until a later step."""
        layout, step = self._run.layout, cohort[0].record.step
        carry = sweep.place([(seed.state, seed.totals) for seed in cohort], layout)
        lanes = sweep.fill_lanes([seed.record.seed for seed in cohort], layout)
        with closing(self._feed.batches(lanes, range(step, until))) as batches:
            while step < until and _running(cohort):
                count = self._next_stretch(step, until)
                carry = self._run_stretch(carry, batches, count, cohort)
                step += count
                decision = self._decide(step)
                ends_epoch = step % self._run.program.steps_per_epoch == 0
                any_diverged = not all(seed.has_finite_loss for seed in _running(cohort))
                if ends_epoch or any_diverged or decision.save or step == until:
                    self._take_stock(cohort, carry, step, decision.save)
                if ends_epoch:
                    carry = carry[0], sweep.place([empty_totals()], layout)
                if decision.stop_signal:
                    raise Interrupted(decision.stop_signal)

    def _next_stretch(self, step: int, until: int) -> int:
        """A stretch never passes the end of an epoch, or a step at which a checkpoint is due."""
        limits = [self._steps_per_stretch, until - step]
        for period in (self._run.program.steps_per_epoch, self._run.checkpoint.every_steps):
            if period is not None:
                limits.append(period - step % period)
        return min(limits)

    def _run_stretch(self, carry: Carry, batches: Iterator[Batch], count: int, cohort: list[Seed]) -> Carry:
        program, layout = self._run.program, self._run.layout
        train_step = program.step(layout)
        was_compiled = layout in program.compiled_layouts
        started = time.perf_counter()
        for _ in range(count):
            carry = train_step(carry, self._data_wait.next_batch(batches, latest_result=carry[0].step))
        totals = sweep.fetch(carry[1], layout, len(cohort))
        jax.block_until_ready(carry)
        seconds = time.perf_counter() - started
        self._data_wait.end_stretch(seconds if was_compiled else None)
        program.compiled_layouts.add(layout)

        for seed, sums in zip(cohort, totals, strict=True):
            if seed.is_running:
                seed.totals = sums
                self._steps_left -= count
        if was_compiled:
            self._note_pace(cohort, count, seconds / count)
        return carry

    def _note_pace(self, cohort: list[Seed], count: int, seconds_per_step: float) -> None:
        seconds_per_seed_step = seconds_per_step / len(cohort)
        for seed in _running(cohort):
            seed.record.timed_steps += count
            seed.record.timed_seconds += count * seconds_per_seed_step
        wanted = max(1, round(_SECONDS_PER_STRETCH / seconds_per_step))
        self._steps_per_stretch = min(wanted, _MAX_GROWTH_OF_A_STRETCH * self._steps_per_stretch)
        self._watcher.stepped(self._steps_left, seconds_per_seed_step)

    def _decide(self, step: int) -> _Decision:
        """The processes agree. Any one's signal stops them all, and process 0's clock decides the rest."""
        policy = self._run.checkpoint
        is_time = time.monotonic() - self._last_save >= policy.every_seconds
        due_by_clock = is_time and not self._saver.is_busy  # slow storage gets fewer saves
        own_view = [signals.pending(), due_by_clock, self._saver.has_failed, self._steps_per_stretch]
        views = hosts.share(np.array(own_view, np.int32))
        stop_signal = int(views[:, 0].max())
        _, due_by_clock, saving_failed, self._steps_per_stretch = views[0].tolist()
        if saving_failed:
            self._saver.finish()  # raises its error
        due_by_step = policy.every_steps is not None and step % policy.every_steps == 0
        return _Decision(stop_signal, save=bool(stop_signal or due_by_clock or due_by_step))

    def _take_stock(self, cohort: list[Seed], carry: Carry, step: int, save: bool) -> None:
        """Fetches the states, updates the records, and saves the seeds that are due or have ended."""
        for seed, state in zip(cohort, sweep.fetch(carry[0], self._run.layout, len(cohort)), strict=True):
            seed.state = state
        seeds = _running(cohort)
        bring_up_to(step, self._run, seeds)
        to_save = [seed for seed in seeds if save or not seed.is_running]
        self._saver.store(seeds, to_save)
        if to_save:
            self._last_save = time.monotonic()
        ended = len(seeds) - len(_running(seeds))
        self._steps_left -= ended * (self._run.program.total_steps - step)
        if seeds[0].record.epochs:
            self._watcher.epoch_done(seeds[0].record.epochs[-1])
