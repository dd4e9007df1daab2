"""A seed's life on the host: its start, the end of each epoch, and its final score."""

import logging
from dataclasses import dataclass

import jax
import numpy as np
from etils import epath

from jaxgate._types import Variables
from jaxgate.runs.checkpoints import SeedCheckpoints, restore_into
from jaxgate.runs.records import Predictions, SeedRecord
from jaxgate.runs.shapes import Epoch, Score
from jaxgate.training.preparing import PreparedRun
from jaxgate.training.program import Totals, empty_totals
from jaxgate.training.state import TrainState

log = logging.getLogger(__name__)


@dataclass
class Seed:
    """One seed on the host.

    Attributes:
      record: its progress and its scores.
      state: its variables and its optimizer's state, as of `record.step`.
      totals: the sums of the epoch so far.
      best: the variables of `record.best_epoch`.
      predictions: its answers on the test split, once it has finished.
    """

    record: SeedRecord
    state: TrainState
    totals: Totals
    best: Variables | None = None
    predictions: Predictions | None = None

    @property
    def is_running(self) -> bool:
        """Whether it has neither finished nor diverged."""
        return self.record.status == "running"

    @property
    def has_finite_loss(self) -> bool:
        """Whether every step of the epoch so far gave a finite loss."""
        return bool(np.isfinite(self.totals["loss"]))


def start_seeds(run: PreparedRun, folder: epath.Path, records: list[SeedRecord]) -> list[Seed]:
    """Initialises the seeds that have not begun, and restores the others from their checkpoints."""
    fresh = [record for record in records if record.step == 0]
    states = run.program.initial_states([record.seed for record in fresh], run.learning_rate, run.layout)
    seeds = []
    for record, state in zip(fresh, states, strict=True):
        if run.starter is not None:
            state = state.with_variables(run.starter(state.variables))
        seeds.append(Seed(record, state, empty_totals()))
    return seeds + [_restore(run, folder, record) for record in records if record.step > 0]


def _restore(run: PreparedRun, folder: epath.Path, record: SeedRecord) -> Seed:
    log.info("Resuming seed %d from step %d", record.seed, record.step)
    stored = SeedCheckpoints(folder, record.seed).load(record.step)
    return Seed(
        record,
        state=restore_into(run.program.state_shapes, stored["state"]),
        totals=restore_into(empty_totals(), stored["totals"]),
        best=restore_into(run.program.variable_shapes, stored["best"]) if "best" in stored else None,
    )


def bring_up_to(step: int, run: PreparedRun, seeds: list[Seed]) -> None:
    """Updates the records of running seeds whose states have reached `step`."""
    per_epoch = run.program.steps_per_epoch
    for seed in seeds:
        seed.record.step = step
        if not seed.has_finite_loss:
            epoch_start = (step - 1) // per_epoch * per_epoch
            _mark_diverged(seed, epoch_start + int(seed.totals["finite_steps"]) + 1)
    sound = [seed for seed in seeds if seed.is_running]
    if sound and step % per_epoch == 0:
        _end_epoch(run, sound)
    if sound and step == run.program.total_steps:
        _conclude(run, sound)


def _mark_diverged(seed: Seed, step: int) -> None:
    seed.record.status = "diverged"
    seed.record.diverged_at_step = step
    log.warning("Seed %d diverged at step %d: its loss is not finite", seed.record.seed, step)


def _describe_epoch(run: PreparedRun, seed: Seed, validation: Score | None) -> Epoch:
    step, per_epoch = seed.record.step, run.program.steps_per_epoch
    pace = seed.record.seconds_per_step
    epoch = Epoch(
        epoch=step // per_epoch,
        step=step,
        learning_rate=float(run.schedule(step - 1)),  # type: ignore[arg-type]
        train_loss=float(seed.totals["loss"]) / per_epoch,
        train_accuracy=float(seed.totals["accuracy"]) / per_epoch,
        seconds=None if pace is None else pace * step,
    )
    if validation is not None:
        epoch["validation_accuracy"] = validation["accuracy"]
        epoch["validation_loss"] = validation["loss"]
        epoch["validation_top5_accuracy"] = validation["top5_accuracy"]
        epoch["validation_balanced_accuracy"] = validation["balanced_accuracy"]
    return epoch


def _beats_best(epoch: Epoch, record: SeedRecord) -> bool:
    """Higher validation accuracy wins, and then lower loss. With no validation split, the latest does."""
    if record.best_epoch is None or "validation_accuracy" not in epoch:
        return True
    best = record.epochs[record.best_epoch - 1]
    if epoch["validation_accuracy"] != best["validation_accuracy"]:
        return epoch["validation_accuracy"] > best["validation_accuracy"]
    return (epoch["validation_loss"] or 0.0) < (best["validation_loss"] or 0.0)


def _end_epoch(run: PreparedRun, seeds: list[Seed]) -> None:
    scores: list[Score | None] = [None] * len(seeds)
    if run.dataset.validation:
        variables = [seed.state.variables for seed in seeds]
        scores = [e.score for e in run.program.scorer.evaluate(variables, run.dataset.validation, run.layout)]
    for seed, score in zip(seeds, scores, strict=True):
        epoch = _describe_epoch(run, seed, score)
        has_finite_variables = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(seed.state.variables))
        if has_finite_variables and (score is None or score["loss"] is not None):
            gates = run.probes.gates(seed.state.variables)
            if gates is not None:
                epoch["gates"] = gates
            if _beats_best(epoch, seed.record):
                seed.record.best_epoch = epoch["epoch"]
                seed.best = seed.state.variables
        seed.record.epochs.append(epoch)
        seed.totals = empty_totals()


def _conclude(run: PreparedRun, seeds: list[Seed]) -> None:
    """The only place that reads the test split."""
    finished, best = [], []
    for seed in seeds:
        if seed.best is None:
            _mark_diverged(seed, seed.record.step)
        else:
            finished.append(seed)
            best.append(seed.best)
    if finished and run.dataset.test:
        evaluations = run.program.scorer.evaluate(best, run.dataset.test, run.layout)
        for seed, evaluation in zip(finished, evaluations, strict=True):
            seed.record.test = evaluation.score
            seed.predictions = evaluation.predictions
    for seed, variables in zip(finished, best, strict=True):
        seed.record.noise = run.probes.noise(variables)
        seed.record.status = "finished"
