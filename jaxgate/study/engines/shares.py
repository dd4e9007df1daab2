"""Divides a machine's cores and GPUs among local workers."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import loky

from jaxgate._io.machine import has_accelerator_plugin, visible_gpus

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


@dataclass(frozen=True)
class Share:
    """One worker's part of the machine.

    Attributes:
        cores: The cores that it may run on. Empty where the system cannot bind a process to cores.
        variables: What it finds in its environment, before any library loads.
    """

    cores: tuple[int, ...]
    variables: dict[str, str]


def automatic_workers(arms: int) -> int:
    """A worker for each core, but no more than there are arms.

    An accelerator, and processes that train together, are left to the study's own process.
    """
    jax = sys.modules.get("jax")  # it is not imported for this
    has_accelerator = has_accelerator_plugin() or visible_gpus()
    if has_accelerator or (jax is not None and jax.distributed.is_initialized()):
        return 1
    return min(loky.cpu_count(), arms)


def share_machine(workers: int) -> list[Share]:
    """Gives each worker its cores and one GPU. With too few of either, workers share them in turn.

    Args:
        workers: The number of shares.

    Returns:
        A share for each worker.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    threads = max(1, loky.cpu_count() // workers)  # loky also knows a container's quota
    gpus = visible_gpus()
    shares = []
    for index in range(workers):
        variables = {name: _at_most(threads, name) for name in THREAD_VARIABLES}
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        if 0 < len(gpus) < workers and "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ:
            variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or the first worker takes most memory
        shares.append(Share(_cores_of(index, workers, cores), variables))
    return shares


def _cores_of(index: int, workers: int, cores: Sequence[int]) -> tuple[int, ...]:
    first = index * len(cores) // workers
    end = (index + 1) * len(cores) // workers
    return tuple(cores[first : max(end, first + 1)])


def _at_most(threads: int, variable: str) -> str:
    """The thread count, unless the user has set the variable lower."""
    chosen = os.environ.get(variable, "")
    return chosen if chosen.isdecimal() and 0 < int(chosen) < threads else str(threads)
