"""A dry run: checks every arm against the data and the devices, and estimates the cost."""

import time
from dataclasses import dataclass
from datetime import timedelta

import jax
import jax.numpy as jnp

from jaxgate._kernels import build
from jaxgate.config.files import Overrides
from jaxgate.study.plan import Plan, StudySource, load_study
from jaxgate.study.runner import Datasets, check_arm

# The share of the matrix-product rate that training reaches. The CPU's are ResNet-20's, from the benchmarks.
_NATIVE_EFFICIENCY, _XLA_CPU_EFFICIENCY, _GUESSED_EFFICIENCY = 0.9, 0.4, 0.1


@dataclass(frozen=True)
class ArmEstimate:
    name: str
    parameters: int
    runs: int
    seconds: float
    device_bytes: float


@dataclass(frozen=True)
class Estimate:
    arms: list[ArmEstimate]
    flops_per_second: float

    def table(self) -> tuple[tuple[str, ...], list[tuple[object, ...]]]:
        return ("arm", "parameters", "runs", "time", "memory per device"), [
            (
                arm.name,
                f"{arm.parameters:,}",
                arm.runs,
                _duration(arm.seconds),
                f"{arm.device_bytes / 1e6:,.0f} MB",
            )
            for arm in self.arms
        ]

    def summary(self) -> str:
        total, rate = _duration(sum(arm.seconds for arm in self.arms)), self.flops_per_second / 1e9
        return (
            f"All {len(self.arms)} arms can run. From scratch: about {total} plus compilation. That is "
            f"rough: operation counts over a measured {rate:,.0f} GFLOP/s per device."
        )


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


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


def dry_run(study: StudySource | Plan, overrides: Overrides = ()) -> Estimate:
    plan = study if isinstance(study, Plan) else load_study(study, overrides)
    datasets, rate, estimates = Datasets(), matrix_product_rate(), []
    for arm in plan.arms:
        jobs = [(values, plan.tuning_seeds) for values in arm.trials if len(arm.trials) > 1]
        seconds = memory = 0.0
        for values, seeds in (*jobs, (arm.trials[0], plan.file.seeds)):
            config, program, layout = check_arm(arm, values, seeds, datasets)
            share = config.images_per_batch / layout.data_shards
            turns = -(-len(seeds) // layout.lanes) * layout.seeds_per_device
            operations = turns * program.total_steps * share * program.cost.flops_per_image
            seconds += operations / (rate * _efficiency())
            memory = max(memory, layout.seeds_per_device * program.cost.bytes_per_seed(share))
        runs = len(jobs) * len(plan.tuning_seeds) + len(plan.file.seeds)
        estimates.append(ArmEstimate(arm.name, program.parameters, runs, seconds, memory))
    return Estimate(estimates, rate)
