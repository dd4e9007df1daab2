"""Tries a run on the real devices: the memory that its step needs, and the time that its pieces take."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Self

import jax
import numpy as np
from etils import epath

from jaxgate._kernels import build
from jaxgate.devices import hosts, sweep
from jaxgate.devices.mesh import Layout
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.runs.records import SeedRecord
from jaxgate.runs.scoring import Batch
from jaxgate.training.feeds import TrainingFeed
from jaxgate.training.preparing import PreparedRun
from jaxgate.training.program import Carry, empty_totals
from jaxgate.training.sizes import device_memory
from jaxgate.training.step import TrainState

# The rest is for the data that stays on the device, for scoring, and for gaps between the arrays.
_USABLE_MEMORY = 0.75
_SECONDS_TIMED = 1.5
_FEWEST_STEPS_TIMED, _MOST_STEPS_TIMED = 2, 100
_BATCHES_SCORED = 4


@dataclass(frozen=True)
class Time:
    """The time that something takes."""

    seconds: float = 0.0
    core_seconds: float = 0.0  # on all the cores together, which limits how much can run side by side

    def __add__(self, other: Self) -> "Time":
        return Time(self.seconds + other.seconds, self.core_seconds + other.core_seconds)

    def __mul__(self, factor: float) -> "Time":
        return Time(factor * self.seconds, factor * self.core_seconds)


@dataclass(frozen=True)
class RunTimes:
    """What the pieces of one run take."""

    compilation: Time  # of the initialiser, the step and the scoring
    step: Time  # of all the layout's lanes
    scored_image: Time  # in all the lanes
    checkpoint: Time  # of one seed
    device_bytes: float


def _time(action: Callable[[], object]) -> Time:
    started, cores_started = time.perf_counter(), time.process_time()
    action()
    return Time(time.perf_counter() - started, time.process_time() - cores_started)


def usable_bytes() -> float:
    """The memory that a step may take on each device."""
    return _USABLE_MEMORY * float(hosts.share(np.array([device_memory()], np.float32)).min())


@dataclass(frozen=True)
class Candidate:
    """One layout for a run. With several processes, each must ask it the same things in the same order."""

    run: PreparedRun
    layout: Layout

    def batch(self) -> Batch:
        """The first training images, for each lane, in the form that the feed gives."""
        train, batching, layout = self.run.dataset.train, self.run.batching, self.layout
        rows = np.arange(batching.images) % len(train)
        columns = {"image": train.images(rows), "label": train.labels[rows].astype(np.int32)}
        if batching.alternate_flips:
            columns["mirrored"] = rows % 2 == 0

        def for_each_lane(column: np.ndarray) -> jax.Array:
            stacked = np.broadcast_to(column, (layout.lanes, *column.shape))
            return layout.put(stacked.shape, stacked.__getitem__, "seed", "data")

        return jax.tree.map(for_each_lane, columns)

    @cached_property
    def compiled(self) -> jax.stages.Compiled | None:
        """The training step, or None if the compiler finds that it cannot fit. It allocates no state."""
        program, layout = self.run.program, self.layout

        def for_each_lane(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = (layout.lanes, *leaf.shape)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=layout.sharding("seed"))

        carry = jax.tree.map(for_each_lane, (program.state_shapes, empty_totals()))
        try:
            return program.shared_step(layout).compiled(carry, self.batch())
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                return None
            raise

    @cached_property
    def device_bytes(self) -> float:
        """The memory that the step needs on each device, by the compiler's count."""
        needed = np.inf
        if self.compiled is not None and (memory := self.compiled.memory_analysis()) is not None:
            # The state is updated in place, so most of the results take no more room.
            results = memory.output_size_in_bytes - memory.alias_size_in_bytes
            needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes + results
        return hosts.largest(needed)

    def first_carry(self) -> Carry:
        """The first seed's initial state, in every lane."""
        (state,) = self.run.program.initial_states(self.run.seeds[:1], self.run.learning_rate)
        return sweep.place([(state, empty_totals())], self.layout)

    def time_steps(self, carry: Carry, batches: Iterator[Batch]) -> tuple[Time, Time]:
        """The time of the first step, which may compile, and the mean of the next few."""
        step = self.run.program.shared_step(self.layout)

        def take_steps(count: int) -> None:
            nonlocal carry
            for _ in range(count):
                carry = step(carry, next(batches))
            jax.block_until_ready(carry)

        first = _time(lambda: take_steps(1))
        mean = _time(lambda: take_steps(_FEWEST_STEPS_TIMED)) * (1 / _FEWEST_STEPS_TIMED)
        count = min(_MOST_STEPS_TIMED, int(_SECONDS_TIMED / hosts.largest(mean.seconds)))
        if count > _FEWEST_STEPS_TIMED:
            mean = _time(lambda: take_steps(count)) * (1 / count)
        return first, mean

    @cached_property
    def seconds_per_step(self) -> float:
        """The time of one step of all the lanes, in the slowest process. Reading data is no part of it."""
        return hosts.largest(self.time_steps(self.first_carry(), repeat(self.batch()))[1].seconds)

    @property
    def seconds_for_all_seeds(self) -> float:
        """The time in which every seed of the run gets one step further."""
        return self.layout.turns(len(self.run.seeds)) * self.seconds_per_step


def _time_checkpoint(state: TrainState) -> Time:
    arrays = {"state": state, "best": state.variables}
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = SeedCheckpoints(epath.Path(folder), 0)
        checkpoints.save(arrays, SeedRecord(0, step=1), keep=2)  # the first save also imports Orbax
        return _time(lambda: checkpoints.save(arrays, SeedRecord(0, step=2), keep=2))


def time_run(run: PreparedRun) -> RunTimes:
    """Compiles a run's functions and times them, on training images alone. Nothing is kept."""
    program, train, layout = run.program, run.dataset.train, run.layout
    candidate = Candidate(run, layout)
    states: list[TrainState] = []

    def score(images: int) -> Time:
        sample = train.subset(np.arange(images) % len(train))
        return _time(lambda: program.scorer.evaluate([states[0].variables], sample, layout))

    build.load()  # once for each machine, so it is no part of a run's time
    with ExitStack() as stack:
        # Nothing is written to the compilation cache, so the study that follows compiles what was timed.
        setting = "jax_persistent_cache_min_compile_time_secs"
        stack.callback(jax.config.update, setting, getattr(jax.config, setting))
        jax.config.update(setting, float("inf"))
        initialiser = _time(lambda: states.extend(program.initial_states([0], run.learning_rate)))
        steps = range(1 + _FEWEST_STEPS_TIMED + _MOST_STEPS_TIMED)
        with closing(
            TrainingFeed(run.dataset, run.batching, layout).batches([0] * layout.lanes, steps)
        ) as batches:
            first_step, step = candidate.time_steps(
                sweep.place([(states[0], empty_totals())], layout), batches
            )
        first_score, images = score(1), _BATCHES_SCORED * program.scorer.batch_size
        scored_image = score(images) * (1 / images)
        device_bytes = candidate.device_bytes
    # Only process 0 saves, and the processes have to agree on the estimate.
    checkpoint = _time_checkpoint(states[0]) if jax.process_count() == 1 else Time()
    return RunTimes(initialiser + first_step + first_score, step, scored_image, checkpoint, device_bytes)
