"""Trains a group of seeds side by side: steps, epochs, divergence and checkpoints."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jax
import numpy as np
from etils import epath

from jaxgate.config import Config
from jaxgate.data import Dataset
from jaxgate.devices import hosts, signals, sweep
from jaxgate.devices.mesh import Layout
from jaxgate.errors import Interrupted
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.runs.records import SeedRecord
from jaxgate.training.feeds import TrainingFeed
from jaxgate.training.optimizers import make_schedule
from jaxgate.training.probing import RunProbes
from jaxgate.training.program import Program, empty_totals
from jaxgate.training.progress import ProgressView
from jaxgate.training.state import TrainState

# The host queues about this much work before it waits for the device and looks for a signal.
_SECONDS_PER_STRETCH = 1.5

log = logging.getLogger(__name__)


@dataclass
class Seed:
    """One seed on the host."""

    record: SeedRecord
    state: TrainState
    totals: dict[str, np.ndarray]
    best: Any = None  # the variables of `record.best_epoch`


def _rank(epoch: dict[str, Any]) -> tuple[float, float]:
    """Higher is better. With no validation split, the latest epoch wins."""
    if "validation_accuracy" not in epoch:
        return epoch["epoch"], 0
    return epoch["validation_accuracy"], -epoch["validation_loss"]


@dataclass
class Loop:
    config: Config
    dataset: Dataset
    program: Program
    layout: Layout
    folder: epath.Path
    view: ProgressView
    publish: Callable[[], Any]
    steps_done: int  # over all seeds of the run

    def __post_init__(self) -> None:
        self._feed = TrainingFeed(self.dataset, self.config, self.layout)
        self._probes = RunProbes(self.config, self.program.model, self.dataset)
        self._schedule = make_schedule(
            self.config.optimizer, self.program.steps_per_epoch, self.config.train.epochs
        )
        self._last_save, self._stretch = time.monotonic(), 1

    def finish(self, group: list[Seed]) -> None:
        """Trains every seed of the group to its end.

        A kill between two seeds' saves leaves them at different steps. Those behind catch up first.
        """
        while running := [seed for seed in group if seed.record.status == "running"]:
            first, *later = sorted({seed.record.step for seed in running})
            self._advance([seed for seed in running if seed.record.step == first], later)

    def _advance(self, cohort: list[Seed], later_steps: list[int]) -> None:
        layout, per_epoch, every = (
            self.layout,
            self.program.steps_per_epoch,
            self.config.checkpoint.every_steps,
        )
        step, until = cohort[0].record.step, min([*later_steps, self.program.total_steps])
        carry = sweep.place([(seed.state, seed.totals) for seed in cohort], layout)
        lanes = sweep.fill_lanes([seed.record.seed for seed in cohort], layout)
        with closing(self._feed.batches(lanes, range(step, until))) as batches:
            while step < until and any(seed.record.status == "running" for seed in cohort):
                limits = (
                    self._stretch,
                    until - step,
                    per_epoch - step % per_epoch,
                    every and every - step % every,
                )
                count = min(limit for limit in limits if limit)
                carry = self._run_stretch(carry, batches, count, cohort)
                step += count
                stop_signal, save = self._agree(step)

                ends_epoch = step % per_epoch == 0
                broken = any(
                    s.record.status == "running" and not np.isfinite(s.totals["loss"]) for s in cohort
                )
                if not (ends_epoch or save or broken or step == until):
                    continue
                for seed, state in zip(cohort, sweep.fetch(carry[0], layout, len(cohort)), strict=True):
                    seed.state = state
                self._settle([seed for seed in cohort if seed.record.status == "running"], step, save)
                if ends_epoch:
                    carry = carry[0], sweep.place([empty_totals()], layout)
                if stop_signal:
                    raise Interrupted(stop_signal)

    def _run_stretch(self, carry: Any, batches: Any, count: int, cohort: list[Seed]) -> Any:
        train_step, _ = self.program.lifted(self.layout)
        compiled = self.layout in self.program.compiled_layouts
        started = time.perf_counter()
        for batch in islice(batches, count):
            carry = train_step(carry, batch)
        totals = sweep.fetch(carry[1], self.layout, len(cohort))
        jax.block_until_ready(carry)
        pace = (time.perf_counter() - started) / count
        self.program.compiled_layouts.add(self.layout)

        for seed, sums in zip(cohort, totals, strict=True):
            if seed.record.status == "running":
                seed.totals = sums
                self.steps_done += count
                if compiled:
                    seed.record.timed_steps += count
                    seed.record.timed_seconds += pace * count / len(cohort)
        if compiled:
            self._stretch = min(max(1, round(_SECONDS_PER_STRETCH / pace)), 8 * self._stretch)
            left = len(self.config.seeds) * self.program.total_steps - self.steps_done
            rate = len(cohort) / pace
            self.view.update(self.steps_done, rate * self.config.train.batch_size, left / rate)
        return carry

    def _agree(self, step: int) -> tuple[int, bool]:
        """Any process's signal stops them all, and process 0's clock decides the rest."""
        policy = self.config.checkpoint
        due = time.monotonic() - self._last_save >= policy.every_seconds
        votes = hosts.share(np.array([signals.pending(), due, self._stretch], np.int32))
        stop_signal, self._stretch = int(votes[:, 0].max()), int(votes[0, 2])
        return stop_signal, bool(
            stop_signal or votes[0, 1] or (policy.every_steps and step % policy.every_steps == 0)
        )

    def _settle(self, seeds: list[Seed], step: int, save: bool) -> None:
        """Brings the records up to `step`, and saves those that are due or have ended."""
        per_epoch = self.program.steps_per_epoch
        for seed in seeds:
            seed.record.step = step
            if not np.isfinite(seed.totals["loss"]):
                epoch_start = (step - 1) // per_epoch * per_epoch
                self._mark_diverged(seed, epoch_start + int(seed.totals["finite_steps"]) + 1)
        sound = [seed for seed in seeds if seed.record.status == "running"]
        if sound and step % per_epoch == 0:
            self._end_epoch(sound, step)
        if sound and step == self.program.total_steps:
            self._conclude(sound)
        for seed in seeds:
            if save or seed.record.status != "running":
                arrays = {"state": seed.state, "totals": seed.totals, "best": seed.best or {}}
                checkpoints = SeedCheckpoints(self.folder, seed.record.seed)
                checkpoints.save(arrays, seed.record.to_json(), self.config.checkpoint.keep)
                self._last_save = time.monotonic()
        self.publish()

    def _mark_diverged(self, seed: Seed, step: int) -> None:
        seed.record.status, seed.record.diverged_at_step = "diverged", step
        self.steps_done += self.program.total_steps - seed.record.step
        log.warning("Seed %d diverged at step %d: its loss is not finite", seed.record.seed, step)

    def _end_epoch(self, seeds: list[Seed], step: int) -> None:
        per_epoch, validation = self.program.steps_per_epoch, self.dataset.validation
        variables = [seed.state.variables for seed in seeds]
        scores = self.program.evaluate(variables, validation, self.layout) if validation else None
        for index, seed in enumerate(seeds):
            record = seed.record
            epoch = {
                "epoch": step // per_epoch,
                "step": step,
                "learning_rate": float(self._schedule(step - 1)),
                "train_loss": float(seed.totals["loss"]) / per_epoch,
                "train_accuracy": float(seed.totals["accuracy"]) / per_epoch,
                "seconds": record.seconds_per_step and record.seconds_per_step * step,
            }
            if scores:
                epoch |= {f"validation_{key}": scores[index][key] for key in ("accuracy", "loss")}
            finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(variables[index]))
            if finite and epoch.get("validation_loss", 0) is not None:
                epoch |= self._probes.each_epoch(variables[index])
                if record.best_epoch is None or _rank(epoch) > _rank(record.epochs[record.best_epoch - 1]):
                    record.best_epoch, seed.best = step // per_epoch, variables[index]
            record.epochs.append(epoch)
            seed.totals = empty_totals()
        self.view.epoch_done(seeds[0].record.epochs[-1])

    def _conclude(self, seeds: list[Seed]) -> None:
        """The only place that reads the test split."""
        for seed in seeds:
            if seed.best is None:
                self._mark_diverged(seed, seed.record.step)
        seeds = [seed for seed in seeds if seed.best is not None]
        if seeds and self.dataset.test:
            scores = self.program.evaluate([seed.best for seed in seeds], self.dataset.test, self.layout)
            for seed, score in zip(seeds, scores, strict=True):
                seed.record.test = score
        for seed in seeds:
            seed.record.status, seed.record.noise = "finished", self._probes.at_end(seed.best)
