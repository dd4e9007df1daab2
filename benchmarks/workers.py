"""Each implementation runs in its own process, so that its peak memory and its settings are its own."""

import math
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.networks import NETWORKS

# Other ways to run jaxgate, and the environment that asks for each.
VARIANTS = {
    "no C++": {"JAXGATE_NATIVE": "0"},
    "seed per core": {"JAX_NUM_CPU_DEVICES": str(math.gcd(os.cpu_count() or 1, NETWORKS["sweep"].seeds))},
}
MODULES = {"flax": "plain_flax", "torch": "plain_torch"} | dict.fromkeys(("jaxgate", *VARIANTS), "ours")
_step: Callable[[], Any]


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def peak_gigabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss includes the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def _wait(loss: Any) -> float:
    return float(loss.reshape(-1)[0])


def make_weights(names: list[str]) -> dict[str, Any]:
    from benchmarks.plain_torch import initial_weights

    return {name: initial_weights(NETWORKS[name]) for name in names}


def prepare(implementation: str, name: str, weights: dict[str, Any]) -> tuple[list[float], float]:
    """Builds the step and takes three. Returns their losses, and how much longer the first took."""
    global _step
    os.environ.update(VARIANTS.get(implementation, {}))
    network, random = NETWORKS[name], np.random.RandomState(0)
    images = random.randn(network.batch_size, 32, 32, 3).astype(np.float32)
    labels = random.randint(10, size=network.batch_size).astype(np.int32)
    _step = import_module(f"benchmarks.{MODULES[implementation]}").make_step(network, weights, images, labels)
    losses, times = [], []
    for _ in range(3):
        started = time.perf_counter()
        losses.append(_wait(_step()))
        times.append(time.perf_counter() - started)
    if MODULES[implementation] == "ours":
        losses = np.diff([0, *losses]).tolist()
    return losses, max(0.0, times[0] - min(times[1:]))


def seconds_for(steps: int) -> float:
    """With one wait for the device, at the end."""
    started = time.perf_counter()
    _wait([_step() for _ in range(steps)][-1])
    return time.perf_counter() - started


def seconds_per_step(window: float) -> float:
    """A process wakes with cold caches, so its first step is not counted, unless that step is long."""
    first = seconds_for(1)
    if first >= 2 * window:
        return first
    steps = math.ceil(window / first)
    return seconds_for(steps) / steps


def describe_machine(names: list[str]) -> tuple[str, float, dict[str, float]]:
    """The device, its matrix-product rate, and each network's operations per image."""
    import jax

    from benchmarks.ours import program_for
    from jaxgate._kernels import build
    from jaxgate.study.training_cost import matrix_product_rate

    kernels = "with" if build.load() else "without"  # built here, so that no compile time includes it
    flops = {name: program_for(NETWORKS[name]).cost.flops_per_image for name in names}
    return (
        f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {kernels} the C++ kernels",
        max(matrix_product_rate() for _ in range(3)),
        flops,
    )
