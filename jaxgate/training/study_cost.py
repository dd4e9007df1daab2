"""The time and memory that the trainer needs for a study.

One arm is compiled and timed. The others are scaled from it: their steps by their operation counts, their
memory by the sizes of their arrays, and their compilation by their numbers of arrays.
"""

import math

import jax

from jaxgate.study.objective import Needs
from jaxgate.study.workers import core_count
from jaxgate.training.preparing import PreparedRun
from jaxgate.training.timing import Time, time_run


def _operations(run: PreparedRun) -> float:
    """In a step, on each device. A model with no matrix product counts as one, for the divisions."""
    images = run.layout.seeds_per_device * run.batching.images / run.layout.data_shards
    return max(1.0, images * run.program.cost.flops_per_image)


def _traced_bytes(run: PreparedRun) -> float:
    """On each device. It ignores what the compiler saves, so it serves only to compare arms."""
    return run.layout.seeds_per_device * run.program.cost.bytes_per_seed(
        run.batching.images / run.layout.data_shards
    )


def _arrays(run: PreparedRun) -> int:
    return len(jax.tree.leaves(run.program.variable_shapes))


def estimate_needs(runs_by_arm: list[list[PreparedRun]], workers: int) -> Needs:
    """Each arm's runs end with its test run. The arm of median cost is timed, with the machine to itself."""
    timed = sorted((runs[-1] for runs in runs_by_arm), key=_operations)[(len(runs_by_arm) - 1) // 2]
    times = time_run(timed)

    def training_time(run: PreparedRun) -> Time:
        step_ratio = _operations(run) / _operations(timed)
        image_ratio = step_ratio * timed.batching.images / run.batching.images
        scored = run.program.recipe.epochs * len(run.dataset.validation or ()) + len(run.dataset.test or ())
        one_group = times.step * (run.program.total_steps * step_ratio) + times.scored_image * (
            scored * image_ratio
        )
        saves = len(run.seeds) * (1 + one_group.seconds // run.checkpoint.every_seconds)
        return one_group * math.ceil(len(run.seeds) / run.layout.lanes) + times.checkpoint * (
            saves * _arrays(run) / _arrays(timed)
        )

    arms, total, compiling = [], Time(), 0.0
    for runs in runs_by_arm:
        programs = {(run.program.recipe.identity, run.layout): run for run in runs}
        compilation = times.compilation * (sum(map(_arrays, programs.values())) / _arrays(timed))
        time = sum(map(training_time, runs), compilation)
        device_bytes = times.device_bytes * max(map(_traced_bytes, runs)) / _traced_bytes(timed)
        arms.append((runs[-1].program.parameters, time.seconds, device_bytes))
        total, compiling = total + time, compiling + compilation.seconds
    seconds = (
        max(total.seconds / workers, total.core_seconds / core_count()) if workers > 1 else total.seconds
    )
    return Needs(arms, _operations(timed) / times.step.seconds, seconds, compiling / total.seconds)
