"""Settings for a whole process. The command line applies them; importing jaxgate never does."""

import ctypes
import os
import platform
import warnings

import jax

from jaxgate._io.cache import private_folder, prune_cache
from jaxgate._io.machine import has_accelerator_plugin

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def cache_compilations() -> None:
    """Keeps compiled programs between commands, unless JAX's own cache is already set up.

    Processes that train together keep none, since their hosts do not share this cache.

    It also brings jaxgate's whole cache back within its size limit.
    """
    prune_cache()
    if jax.distributed.is_initialized():
        return  # if one host found a program in its own cache, those that compile it could wait for ever
    try:
        folder = private_folder("compiled")
    except OSError:
        return
    if jax.config.values["jax_compilation_cache_dir"] is None and os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        # A full disk is reported where it matters, when the run is saved.
        warnings.filterwarnings("ignore", "Error writing persistent compilation cache")


def keep_freed_memory() -> None:
    """On CPU, XLA allocates a step's scratch memory anew each time, and glibc would map and zero it anew.

    Call this before JAX starts its threads, each of which would take an arena that cannot hold a large
    block. So the platform is judged from what is installed.
    """
    accelerated = has_accelerator_plugin() and jax.config.values["jax_platforms"] != "cpu"
    if platform.libc_ver()[0] == "glibc" and not accelerated:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Queued steps would take turns among three or four scratch blocks. Steps run in line reuse one.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
