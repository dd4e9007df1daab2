"""Checks the installed libraries, the devices, and that a run could be stored."""

import os
import platform
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Literal

import jax
import loky
import numpy as np
from etils import epath

from jaxgate._io.locking import sole_writer
from jaxgate._io.machine import visible_gpus
from jaxgate._io.storage import is_remote
from jaxgate._kernels import build
from jaxgate._types import Json
from jaxgate.devices import hosts
from jaxgate.errors import InputError, RunError
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.runs.claims import check_folder_name, describe_environment
from jaxgate.runs.records import SeedRecord, verified_record

_OPTIONAL_LIBRARIES = ("tensorflow-datasets", "tensorflow", "tensorflow-cpu", "grain", "gcsfs", "libtpu")
# Only these are reported, so that a bug report cannot carry a secret.
_VARIABLES = (
    "JAX_PLATFORMS",
    "JAX_DEFAULT_MATMUL_PRECISION",
    "XLA_FLAGS",
    "CUDA_VISIBLE_DEVICES",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
)
_VALUES_SAVED = 250_000  # 1 MB
_LITTLE_SPACE = 1e9


@dataclass(frozen=True)
class Check:
    """One thing that was tried."""

    name: str
    status: Literal[
        "ok", "warning", "failed", "skipped"
    ]  # with a warning, training works but could be better
    summary: str
    advice: list[str] = field(default_factory=list)
    facts: dict[str, Json] = field(default_factory=dict)  # the findings as numbers, for a bug report


def check_versions() -> Check:
    """Lists the versions of Python and of the libraries that a run depends on."""
    versions = describe_environment()["versions"]
    for installed in metadata.distributions():
        # An interrupted installation leaves one with no name.
        name = (installed.metadata.get("Name") or "").replace("_", "-")
        if name in _OPTIONAL_LIBRARIES or name.startswith("jax-"):  # the GPU plugins
            versions[name] = installed.version
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Check("versions", "ok", f"{listed}.", facts={"system": platform.platform(), **versions})


def check_devices() -> Check:
    """Lists the devices, and notices one that JAX has missed."""
    device, cores = jax.local_devices()[0], loky.cpu_count()
    memory = (device.memory_stats() or {}).get("bytes_limit")
    summary = f"{jax.device_count()} x {device.device_kind}"
    if memory:
        summary += f" with {memory / 1e9:.0f} GB each"
    if jax.process_count() > 1:
        summary += f", in {jax.process_count()} processes"
    facts = {
        "platform": device.platform,
        "device_kind": device.device_kind,
        "devices": jax.device_count(),
        "processes": jax.process_count(),
        "bytes_per_device": memory,
        "cores": cores,
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    advice = []
    if device.platform == "cpu" and visible_gpus():
        advice = ["JAX does not use this machine's GPU. Install the 'cuda13' extra, or else 'cuda12'."]
    elif device.platform == "cpu" and not build.load():
        advice = ["The faster C++ kernels are off. Install a C++ compiler, and unset JAXGATE_NATIVE."]
    return Check("devices", "warning" if advice else "ok", f"{summary}. CPU cores: {cores}.", advice, facts)


@contextmanager
def _scratch_folder(out: epath.Path) -> Iterator[epath.Path]:
    """A new folder in `out`. It goes afterwards, with any folders that had to be made for it."""
    scratch = out / hosts.on_primary(lambda: f".doctor-{uuid.uuid4().hex}")
    missing = [] if is_remote(out) else [folder for folder in scratch.parents if not folder.exists()]
    try:
        yield scratch
    finally:
        if hosts.is_primary():
            with suppress(OSError):
                scratch.rmtree()
                for folder in missing:
                    Path(folder).rmdir()


def _save_and_verify(folder: epath.Path) -> float:
    """Returns the seconds that one save takes."""
    checkpoints = SeedCheckpoints(folder, seed=0)
    arrays = {"values": np.random.default_rng(0).random(_VALUES_SAVED, np.float32)}
    with sole_writer(folder):
        checkpoints.save(arrays, SeedRecord(0, step=1), keep=2)  # the first save also imports Orbax
        started = time.perf_counter()
        checkpoints.save(arrays, SeedRecord(0, step=2), keep=2)
        seconds = time.perf_counter() - started
        verified_record(checkpoints.path(2))
    return seconds


def check_output(out: epath.Path) -> Check:
    """Locks a folder within `out`, saves a small checkpoint there, and has every process look for it."""
    check_folder_name(out)
    with _scratch_folder(out) as scratch:
        try:
            seconds = hosts.on_primary(lambda: _save_and_verify(scratch))
        except (InputError, RunError, OSError) as error:
            problem = str(error).replace(str(scratch), str(out))  # the user has never heard of that folder
            return Check("output", "failed", problem, ["Choose an --out that this user can write to."])
        is_seen_here = bool(SeedCheckpoints(scratch, seed=0).complete())
        is_shared = bool(hosts.share(np.array([is_seen_here])).all())
        free = None if is_remote(out) else hosts.on_primary(lambda: shutil.disk_usage(scratch).free)
    facts = {"seconds_per_save": seconds, "free_bytes": free, "remote": is_remote(out)}
    summary = f"A checkpoint of 1 MB was saved in {seconds:.1f} s, and read back."
    if not is_shared:
        advice = "Not every process sees it. Choose an --out on a shared file system, or under gs://."
        return Check("output", "failed", summary, [advice], facts)
    if free is not None and free < _LITTLE_SPACE:
        advice = f"Only {free / 1e6:,.0f} MB are free. Make room, or choose another --out."
        return Check("output", "warning", summary, [advice], facts)
    return Check("output", "ok", summary, facts=facts)
