"""Checks the devices and the installed libraries."""

import os
import platform
from importlib import metadata

import jax
import loky

from jaxgate._io.machine import visible_gpus
from jaxgate._kernels import build
from jaxgate.doctor.check import Check
from jaxgate.runs.claims import describe_environment

_OPTIONAL_LIBRARIES = ("tensorflow-datasets", "tensorflow", "tensorflow-cpu", "grain", "gcsfs", "libtpu")
# Only these are reported, so that a bug report cannot carry a secret.
_VARIABLES = (
    "JAX_PLATFORMS",
    "JAX_DEFAULT_MATMUL_PRECISION",
    "XLA_FLAGS",
    "CUDA_VISIBLE_DEVICES",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
)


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


def _advice_on_devices() -> list[str]:
    if jax.default_backend() != "cpu":
        return []
    if visible_gpus():
        return ["JAX does not use this machine's GPU. Install the 'cuda13' extra, or else 'cuda12'."]
    if not build.load():
        return ["The faster C++ kernels are off. Install a C++ compiler, and unset JAXGATE_NATIVE."]
    return []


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
    advice = _advice_on_devices()
    return Check("devices", "warning" if advice else "ok", f"{summary}. CPU cores: {cores}.", advice, facts)
