"""Trains a group of seeds side by side, and stops for each epoch's scores, a checkpoint or a signal."""

import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import jax
import numpy as np
from etils import epath

from jaxgate._io import signals
from jaxgate._io.background import Background
from jaxgate._types import Json, Variables
from jaxgate.devices import hosts, sweep
from jaxgate.errors import Interrupted
from jaxgate.runs.checkpoints import SeedCheckpoints, restore_into
from jaxgate.runs.ledger import Ledger
from jaxgate.runs.records import Predictions, SeedFiles, SeedRecord
from jaxgate.runs.scoring import Batch
from jaxgate.runs.shapes import Epoch, Score
from jaxgate.training.feeds import DataWait, TrainingFeed
from jaxgate.training.preparing import PreparedRun
from jaxgate.training.program import Carry, Totals, empty_totals
from jaxgate.training.step import TrainState

# The host queues about this much work, a stretch, before it waits for the device and looks for a signal.
_SECONDS_PER_STRETCH = 1.5
_MAX_GROWTH_OF_A_STRETCH = 8
_BATCHES_FOR_STATISTICS = 50

OnMetrics = Callable[[dict[str, Json]], object]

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


@dataclass
class Seed:
    """One seed on the host."""

    record: SeedRecord
    state: TrainState  # as of `record.step`
    totals: Totals
    best: Variables | None = None  # of `record.best_epoch`
    predictions: Predictions | None = None  # on the test split, once it has finished

    @property
    def has_finite_loss(self) -> bool:
        """Whether every step of the epoch so far gave a finite loss."""
        return bool(np.isfinite(np.asarray(self.totals["loss"])))

    def diverge(self, step: int) -> None:
        """Ends the seed, with no score."""
        self.record.status, self.record.diverged_at_step = "diverged", step
        log.warning("Seed %d diverged at step %d: its loss is not finite", self.record.seed, step)


def _running(seeds: list[Seed]) -> list[Seed]:
    return [seed for seed in seeds if seed.record.status == "running"]


def _beats_best(epoch: Epoch, record: SeedRecord) -> bool:
    """Higher validation accuracy wins, and then lower loss. With no validation split, the latest does."""
    if record.best_epoch is None or "validation_accuracy" not in epoch:
        return True
    best = record.epochs[record.best_epoch - 1]
    if epoch["validation_accuracy"] != best["validation_accuracy"]:
        return epoch["validation_accuracy"] > best["validation_accuracy"]
    return (epoch["validation_loss"] or 0.0) < (best["validation_loss"] or 0.0)


def _report(on_metrics: OnMetrics, seeds: list[Seed]) -> None:
    for seed in seeds:
        on_metrics({"seed": seed.record.seed, **copy.deepcopy(seed.record.epochs[-1])})


class Saver(Background):
    """Stores epochs and checkpoints while training goes on. Every process calls it alike; process 0 writes.

    Nothing else may use the ledger until `finish` has returned.
    """

    def __init__(self, folder: epath.Path, ledger: Ledger, keep: int) -> None:
        super().__init__()
        self.folder, self._ledger, self._keep = folder, ledger, keep

    def store(self, seeds: list[Seed], save: bool) -> None:
        """Starts to store the new epochs, and a checkpoint of each ended seed, or if `save` of all."""
        # Training replaces a seed's arrays, but adds to its record.
        copies = [
            replace(seed, record=replace(seed.record, epochs=list(seed.record.epochs))) for seed in seeds
        ]
        to_save = [seed for seed in copies if save or seed.record.status != "running"]
        if to_save:
            self.finish()  # so that copies of the states do not pile up in memory
        if hosts.is_primary():
            for seed in copies:
                self.submit(partial(self._ledger.add_epochs, seed.record))
            for seed in to_save:
                self.submit(partial(self._save_now, seed))

    def finish(self) -> None:
        """Waits until everything is stored. If something could not be, every process raises the error."""
        hosts.on_primary(self.wait)

    def _save_now(self, seed: Seed) -> None:
        record = seed.record
        # What the checkpoint implies is written before it.
        self._ledger.before_checkpoint(record)
        if seed.predictions is not None:
            SeedFiles(self.folder, record.seed).write_predictions(seed.predictions)
        arrays = {"state": seed.state, "totals": seed.totals, "best": seed.best or {}}
        SeedCheckpoints(self.folder, record.seed).save(arrays, record, self._keep)
        if record.status != "running":
            self._ledger.end(record)


class Loop:
    """The training loop of one run. `steps_left` counts over all the seeds that it will be given."""

    def __init__(
        self, run: PreparedRun, saver: Saver, watcher: Watcher, steps_left: int, on_metrics: OnMetrics | None
    ) -> None:
        self._run, self._saver, self._watcher, self._on_metrics = run, saver, watcher, on_metrics
        self._step = run.program.shared_step(run.layout)
        self._gather_statistics = run.program.shared_step(run.layout, learns=False)
        self._has_stepped = False  # the first step may compile, so it is not timed
        self._steps_left = steps_left
        self._feed = TrainingFeed(run.dataset, run.batching, run.layout)
        self._data_wait = DataWait(self._feed.advice_if_slow)
        self._last_save = time.monotonic()
        self._steps_per_stretch = 1

    def finish(self, records: list[SeedRecord]) -> None:
        """Trains these seeds, at most one for each lane, to their end."""
        group = self._start([record for record in records if record.step == 0])
        group += [self._restore(record) for record in records if record.step > 0]
        # A kill between two seeds' saves leaves them at different steps. Those behind catch up first.
        while running := _running(group):
            first, *later = sorted({seed.record.step for seed in running})
            cohort = [seed for seed in running if seed.record.step == first]
            self._advance(cohort, until=min([*later, self._run.program.total_steps]))

    def _start(self, records: list[SeedRecord]) -> list[Seed]:
        run = self._run
        states = run.program.initial_states(
            [record.seed for record in records], run.learning_rate, run.starter
        )
        return [Seed(record, state, empty_totals()) for record, state in zip(records, states, strict=True)]

    def _restore(self, record: SeedRecord) -> Seed:
        log.info("Resuming seed %d from step %d", record.seed, record.step)
        program = self._run.program
        stored = SeedCheckpoints(self._saver.folder, record.seed).load(record.step)
        return Seed(
            record,
            state=restore_into(
                program.state_shapes, stored["state"] | {"weight_decay": program.weight_decay}
            ),
            totals=restore_into(empty_totals(), stored["totals"]),
            best=restore_into(program.variable_shapes, stored["best"]) if "best" in stored else None,
        )

    def _advance(self, cohort: list[Seed], until: int) -> None:
        """Trains seeds that stand at one step, in stretches, until a later step."""
        layout, per_epoch, step = self._run.layout, self._run.program.steps_per_epoch, cohort[0].record.step
        carry = sweep.place([(seed.state, seed.totals) for seed in cohort], layout)
        lanes = sweep.fill_lanes([seed.record.seed for seed in cohort], layout)
        periods = [period for period in (per_epoch, self._run.checkpoint.every_steps) if period]
        with closing(self._feed.batches(lanes, range(step, until))) as batches:
            while step < until and _running(cohort):
                count = min(self._steps_per_stretch, until - step, *(each - step % each for each in periods))
                carry = self._run_stretch(carry, batches, count, cohort)
                step += count
                stop_signal, save = self._agree(step)
                ends_epoch = step % per_epoch == 0
                any_diverged = not all(seed.has_finite_loss for seed in _running(cohort))
                if ends_epoch or any_diverged or save or step == until:
                    for seed, state in zip(cohort, sweep.fetch(carry[0], layout, len(cohort)), strict=True):
                        seed.state = state
                    self._take_stock(_running(cohort), step, save)
                if ends_epoch:
                    carry = carry[0], sweep.place([empty_totals()], layout)
                if stop_signal:
                    raise Interrupted(stop_signal)

    def _run_stretch(self, carry: Carry, batches: Iterator[Batch], count: int, cohort: list[Seed]) -> Carry:
        layout, is_timed = self._run.layout, self._has_stepped
        started = time.perf_counter()
        for _ in range(count):
            carry = self._step(carry, self._data_wait.next_batch(batches, latest_result=carry[0].step))
        for seed, totals in zip(cohort, sweep.fetch(carry[1], layout, len(cohort)), strict=True):
            seed.totals = totals
        jax.block_until_ready(carry)
        seconds = time.perf_counter() - started
        self._has_stepped = True
        self._data_wait.end_stretch(seconds if is_timed else None)
        self._steps_left -= count * len(_running(cohort))
        if is_timed:
            for seed in _running(cohort):
                seed.record.timed_steps += count
                seed.record.timed_seconds += seconds / len(cohort)
            wanted = max(1, round(_SECONDS_PER_STRETCH * count / seconds))
            self._steps_per_stretch = min(wanted, _MAX_GROWTH_OF_A_STRETCH * self._steps_per_stretch)
            self._watcher.stepped(self._steps_left, seconds / count / len(cohort))
        return carry

    def _agree(self, step: int) -> tuple[int, bool]:
        """Any process's signal or else 0, and whether to save. Process 0's clock decides for them all."""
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
        return stop_signal, bool(stop_signal or due_by_clock or due_by_step)

    def _take_stock(self, seeds: list[Seed], step: int, save: bool) -> None:
        """Updates and stores the records of running seeds whose states have reached `step`."""
        per_epoch, total = self._run.program.steps_per_epoch, self._run.program.total_steps
        for seed in seeds:
            seed.record.step = step
            if not seed.has_finite_loss:
                seed.diverge((step - 1) // per_epoch * per_epoch + int(seed.totals["finite_steps"]) + 1)
        sound = _running(seeds) if step % per_epoch == 0 else []
        if sound:
            self._end_epoch(sound, step)
            if step == total:
                self._conclude(sound)
        try:
            if sound and self._on_metrics is not None:
                hosts.on_primary(partial(_report, self._on_metrics, sound))
        except Exception:
            self._saver.store(seeds, save=True)  # a tracker's fault must cost no training
            self._saver.finish()
            raise
        self._saver.store(seeds, save)
        ended = len(seeds) - len(_running(seeds))
        if save or ended:
            self._last_save = time.monotonic()
        self._steps_left -= ended * (total - step)
        if seeds[0].record.epochs:
            self._watcher.epoch_done(seeds[0].record.epochs[-1])

    def _variables_to_score(self, seeds: list[Seed], step: int) -> list[Variables]:
        """The weights that the optimizer has averaged, if any, with batch statistics that suit them."""
        program, layout = self._run.program, self._run.layout
        states = [state for seed in seeds if (state := program.averaged(seed.state))]
        if not states or not states[0].batch_stats:
            return [state.variables for state in states or [seed.state for seed in seeds]]
        carry = sweep.place([(state, empty_totals()) for state in states], layout)
        lanes = sweep.fill_lanes([seed.record.seed for seed in seeds], layout)
        with closing(self._feed.batches(lanes, range(step, step + _BATCHES_FOR_STATISTICS))) as batches:
            for batch in batches:
                carry = self._gather_statistics(carry, batch)
        return sweep.fetch(carry[0].variables, layout, len(seeds))

    def _end_epoch(self, seeds: list[Seed], step: int) -> None:
        run, per_epoch = self._run, self._run.program.steps_per_epoch
        scored = self._variables_to_score(seeds, step)
        scores: list[Score | None] = [None] * len(seeds)
        if run.dataset.validation:
            scores = [
                each.score for each in run.program.scorer.evaluate(scored, run.dataset.validation, run.layout)
            ]
        for seed, variables, score in zip(seeds, scored, scores, strict=True):
            pace = seed.record.seconds_per_step
            epoch = Epoch(
                epoch=step // per_epoch,
                step=step,
                learning_rate=float(run.schedule(step - 1)),  # type: ignore[arg-type]
                train_loss=float(seed.totals["loss"]) / per_epoch,
                train_accuracy=float(seed.totals["accuracy"]) / per_epoch,
                seconds=None if pace is None else pace * step,
            )
            if score is not None:
                epoch["validation_accuracy"] = score["accuracy"]
                epoch["validation_loss"] = score["loss"]
                epoch["validation_top5_accuracy"] = score["top5_accuracy"]
                epoch["validation_balanced_accuracy"] = score["balanced_accuracy"]
            is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(variables))
            if is_finite and (score is None or score["loss"] is not None):
                if (gates := run.probes.gates(variables)) is not None:
                    epoch["gates"] = gates
                if _beats_best(epoch, seed.record):
                    seed.record.best_epoch, seed.best = epoch["epoch"], variables
            seed.record.epochs.append(epoch)
            seed.totals = empty_totals()

    def _conclude(self, seeds: list[Seed]) -> None:
        """The only place that reads the test split."""
        run, best = self._run, [seed.best for seed in seeds if seed.best is not None]
        for seed in seeds:
            if seed.best is None:
                seed.diverge(seed.record.step)
        if best and run.dataset.test:
            evaluations = run.program.scorer.evaluate(best, run.dataset.test, run.layout)
            for seed, evaluation in zip(_running(seeds), evaluations, strict=True):
                seed.record.test, seed.predictions = evaluation.score, evaluation.predictions
        for seed, variables in zip(_running(seeds), best, strict=True):
            seed.record.noise, seed.record.status = run.probes.noise(variables), "finished"
