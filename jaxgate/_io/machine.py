"""What can be known about the machine without starting JAX."""

import os
import subprocess
from importlib.util import find_spec
from itertools import takewhile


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
