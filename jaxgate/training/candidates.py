"""Tries a layout on the real devices: the memory that its step needs, and the time that it takes."""

import time
from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np

from jaxgate._io.machine import host_memory
from jaxgate.devices import hosts, sweep
from jaxgate.devices.mesh import Layout
from jaxgate.runs.scoring import Batch
from jaxgate.training.preparing import PreparedRun
from jaxgate.training.program import Carry, empty_totals

# The rest is for the data that stays on the device, for scoring, and for gaps between the arrays.
_USABLE_MEMORY = 0.75
_SECONDS_TIMED = 1.0
_STEPS_TIMED = (2, 100)  # the fewest and the most


def usable_bytes() -> float:
    """The memory that a step may take on each device. A CPU's is that of its host."""
    device = jax.local_devices()[0]
    stated = (device.memory_stats() or {}).get("bytes_limit", np.inf)
    limit = host_memory() if device.platform == "cpu" else stated
    return _USABLE_MEMORY * float(hosts.share(np.array([limit], np.float32)).min())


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
            return program.step(layout).lower(carry, self.batch()).compile()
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
        run = self.run
        (state,) = run.program.initial_states(run.seeds[:1], run.learning_rate)
        return sweep.place([(state, empty_totals())], self.layout)

    @cached_property
    def seconds_per_step(self) -> float:
        """The time of one step of all the lanes, in the slowest process. Reading data is no part of it."""
        step, carry, batch = self.run.program.step(self.layout), self.first_carry(), self.batch()

        def time_steps(count: int) -> float:
            nonlocal carry
            started = time.perf_counter()
            for _ in range(count):
                carry = step(carry, batch)
            jax.block_until_ready(carry)
            return hosts.largest((time.perf_counter() - started) / count)

        fewest, most = _STEPS_TIMED
        time_steps(1)  # loads the program
        roughly = time_steps(fewest)
        count = min(most, int(_SECONDS_TIMED / roughly))
        return time_steps(count) if count > fewest else roughly

    @property
    def seconds_for_all_seeds(self) -> float:
        """The time in which every seed of the run gets one step further."""
        return self.layout.turns(len(self.run.seeds)) * self.seconds_per_step
