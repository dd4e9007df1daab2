"""The time and memory that the built-in trainer needs for an arm, from its operation counts."""

import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
from etils import epath

from jaxgate._kernels import build
from jaxgate.study.arms import Arm
from jaxgate.study.objective import Task
from jaxgate.study.plan import Plan
from jaxgate.study.trainer_objective import TrainerObjective

# The share of the matrix-product rate that training reaches. The CPU's are ResNet-20's, from the benchmarks.
_NATIVE_EFFICIENCY, _XLA_CPU_EFFICIENCY, _GUESSED_EFFICIENCY = 0.9, 0.4, 0.1


class Needs(NamedTuple):
    """What an arm's tuning and first round take."""

    parameters: int
    seconds: float
    device_bytes: float


def matrix_product_rate() -> float:
    """The best float32 rate, in operations per second, of one local device."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    matrix, product, times = jnp.ones((size, size)), jax.jit(jnp.dot), []
    for _ in range(6):
        started = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def _efficiency() -> float:
    if jax.default_backend() != "cpu":
        return _GUESSED_EFFICIENCY
    return _NATIVE_EFFICIENCY if build.load() else _XLA_CPU_EFFICIENCY


class TrainingCost:
    """Estimates the arms of `plan` on this machine's devices."""

    def __init__(self, plan: Plan) -> None:
        self.objective = TrainerObjective(plan, epath.Path())
        self.flops_per_second = matrix_product_rate()
        self._plan = plan

    def of_arm(self, arm: Arm) -> Needs:
        """The first point of the arm's grid stands in for the one that tuning will choose."""
        plan = self._plan
        tasks = [Task(arm, values, plan.tuning_seeds, "validation") for values in arm.trials if plan.is_tuned]
        seconds = memory = 0.0
        for task in (*tasks, Task(arm, arm.trials[0], plan.file.seeds, "test")):
            run = self.objective.prepare(task)
            layout, cost = run.layout, run.program.cost
            images_per_device = run.batching.images / layout.data_shards
            seeds_per_device = math.ceil(len(task.seeds) / layout.lanes) * layout.seeds_per_device
            operations = seeds_per_device * run.program.total_steps * images_per_device * cost.flops_per_image
            seconds += operations / (self.flops_per_second * _efficiency())
            memory = max(memory, layout.seeds_per_device * cost.bytes_per_seed(images_per_device))
        return Needs(run.program.parameters, seconds, memory)
