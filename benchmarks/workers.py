"""Each implementation runs in its own process, so that its peak memory and its settings are its own."""

import math
import multiprocessing
import os
import platform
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
# Ways to run jaxgate on an accelerator, and the keywords of `ours.make_step` for each.
ACCELERATOR_MODES = {"jaxgate bf16": {"bfloat16": True}, "jaxgate vmap": {"vmap": True}}
# A model in plain Flax with jaxgate's kernels: in the trainer, and in its own step.
OWN_MODEL = {"flax in the trainer": {"own_model": True}, "flax with fast_paths": {"fast_paths": True}}
# The ways to run PyTorch, and the keywords of `plain_torch.make_step` for each.
TORCH_MODES = {
    "torch": {},
    "torch.compile": {"compiled": True},
    "torch bf16": {"bfloat16": True},
    "torch.compile bf16": {"compiled": True, "bfloat16": True},
}
MODULES = (
    {"flax": "plain_flax", "flax with fast_paths": "plain_flax", "flax in the trainer": "ours"}
    | dict.fromkeys(TORCH_MODES, "plain_torch")
    | dict.fromkeys(("jaxgate", *VARIANTS, *ACCELERATOR_MODES), "ours")
)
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


def torch_has_a_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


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
    make_step = import_module(f"benchmarks.{MODULES[implementation]}").make_step
    started = time.perf_counter()
    keywords = (TORCH_MODES | ACCELERATOR_MODES | OWN_MODEL).get(implementation, {})
    _step = make_step(network, weights, images, labels, **keywords)
    compiled_in = 0.0
    if "compile" in implementation:  # it has compiled by now, once for each memory format that it tried
        from benchmarks.plain_torch import memory_formats

        compiled_in = (time.perf_counter() - started) / len(memory_formats(compiled=True))
    losses, times = [], []
    for _ in range(3):
        started = time.perf_counter()
        losses.append(_wait(_step()))
        times.append(time.perf_counter() - started)
    if MODULES[implementation] == "ours":
        losses = np.diff([0, *losses]).tolist()
    return losses, compiled_in + max(0.0, times[0] - min(times[1:]))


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


def matrix_product_rate() -> float:
    """The best float32 rate, in operations per second, of one local device."""
    import jax
    import jax.numpy as jnp

    size = 1536 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size))  # a GPU multiplies constants faster
    product, times = jax.jit(jnp.dot), []
    for _ in range(6):
        started = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def _processor() -> tuple[str, set[str]]:
    """The CPU's name and its instruction sets, where Linux tells them."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return fields.get("model name", platform.machine()), set(fields.get("flags", "").split())


def has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 itself. Where it does not, PyTorch's emulation is no rival."""
    return bool(_processor()[1] & {"avx512_bf16", "amx_bf16"})


def describe_machine(names: list[str]) -> tuple[str, float, dict[str, float]]:
    """The device, its matrix-product rate, and each network's operations per image."""
    import jax

    from benchmarks.ours import program_for
    from jaxgate._kernels import build

    processor, flags = _processor()
    vectors = next((name for name in ("avx512f", "avx2") if name in flags), "no AVX2")
    device = f"{jax.devices()[0].device_kind} ({processor}, {vectors})"
    kernels = "with" if build.load() else "without"  # built here, so that no compile time includes it
    flops = {name: program_for(NETWORKS[name]).cost.flops_per_image for name in names}
    return (
        f"{device}, JAX {jax.__version__}, {kernels} the C++ kernels",
        max(matrix_product_rate() for _ in range(3)),
        flops,
    )
