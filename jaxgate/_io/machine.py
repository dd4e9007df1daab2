"""What can be known about the machine without starting JAX."""

import os
import subprocess
from importlib.util import find_spec
from itertools import takewhile

import psutil

from jaxgate.errors import InputError


def has_accelerator_plugin() -> bool:
    """Whether a build of JAX for GPUs or TPUs is installed."""
    return any(find_spec(name) for name in ("jax_plugins", "libtpu"))


def visible_gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, by the names that CUDA_VISIBLE_DEVICES takes."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = (name.strip() for name in listed.split(","))
        return list(takewhile(lambda name: name not in ("", "-1"), names))  # CUDA stops at an invalid entry
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def host_memory() -> float:
    """The machine's memory and swap in bytes, or the limit that `ulimit -v` sets if that is lower."""
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    if hasattr(psutil, "RLIMIT_AS"):
        limit, _ = psutil.Process().rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            return min(memory, limit)
    return memory


def check_fits(what: str, needed: float, memory: float, keys: str) -> None:
    """Raises InputError if `what` needs more bytes than `memory`. The message says to lower `keys`."""
    if needed > memory:
        raise InputError(
            f"{what} needs at least {needed / 1e9:,.1f} GB of memory, and the limit here is "
            f"{memory / 1e9:,.1f} GB; lower {keys}"
        )
