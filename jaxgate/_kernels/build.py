"""Builds the C++ kernels in `cpp/` for this CPU, and registers them with XLA.

They are built on first use and not at install time, so that the package stays one wheel, and so that
hosts which share a disk each get their own vector instructions.
"""

import atexit
import ctypes
import logging
import os
import shlex
import signal
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

import jax
import jaxlib
from filelock import FileLock

from jaxgate._io.cache import mark_used, private_folder
from jaxgate._io.storage import digest, write_file
from jaxgate.errors import RunError

_KERNELS = (
    "conv",
    "conv_input_gradient",
    "conv_kernel_gradient",
    "pooled_conv",
    "pooled_conv_kernel_gradient",
    "unpool",
    "moments",
    "affine_gradients",
    "attention",
    "attention_gradients",
    "identity",
)
_MAIN = Path(__file__).parent / "cpp" / "kernels.cc"
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", "-fPIC", "-w")
_FAILURES = (OSError, ValueError, RuntimeError)

log = logging.getLogger(__name__)


def _is_wanted() -> bool:
    return os.environ.get("JAXGATE_NATIVE") != "0" and jax.default_backend() == "cpu"


@cache
def begin() -> None:
    """Builds in the background, while workers start. Their `load` waits for it, and reports any failure."""

    def build() -> None:
        with suppress(*_FAILURES):
            open_library()

    if _is_wanted():
        threading.Thread(target=build, daemon=True).start()


@cache
def load() -> bool:
    """Registers the kernels with XLA, once in a process, and builds them first if need be.

    A failed build is only a warning, because training can take XLA's slower forms.
    """
    if not _is_wanted():
        return False
    try:
        library = open_library()
        for name in _KERNELS:
            symbol = f"jaxgate_{name}"
            jax.ffi.register_ffi_target(symbol, jax.ffi.pycapsule(library[symbol]))
    except _FAILURES as error:
        log.warning(
            "Training will be slower, because the CPU kernels could not be built (%s). Install a C++ "
            "compiler, or name one in CXX. JAXGATE_NATIVE=0 silences this.",
            error,
        )
        return False
    return True


def open_library() -> ctypes.CDLL:
    """Opens the compiled kernels from the cache, and builds them if they are not there.

    A cache that cannot be written, or that is not private to this user, costs a build in each process.
    """
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS]
    build_key = _build_key(compiler)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        try:
            folder = private_folder("kernels") / build_key
            folder.mkdir(exist_ok=True)
            stack.enter_context(FileLock(folder / "lock"))
        except OSError:
            folder = scratch
        mark_used(folder)
        if cached := _find(folder):
            return ctypes.CDLL(str(cached))
        log.info("Building the CPU kernels, once for this machine")
        built = scratch / "kernels.so"
        _run(*compiler, "-shared", "-isystem", jax.ffi.include_dir(), _MAIN, "-o", built)
        with suppress(OSError, RunError):
            write_file(folder / _checked_name(built), built.read_bytes())
        return ctypes.CDLL(str(_find(folder) or built))


def _build_key(compiler: list[str]) -> str:
    """A digest of all that decides what the compiler will produce."""
    # The predefined macros name the compiler's version and this CPU's instruction sets.
    macros = _run(*compiler, "-dM", "-E", "-x", "c++", os.devnull)
    target = sorted(macros.splitlines())
    headers = sorted(_MAIN.parent.glob("*.h"))
    sources = [path.read_text("utf-8") for path in (_MAIN, *headers)]
    return digest([compiler, target, sources, jaxlib.__version__])[:32]


def _checked_name(library: Path) -> str:
    """A library is named by its checksum, since loading a damaged one would crash the process."""
    return f"{sha256(library.read_bytes()).hexdigest()}.so"


def _find(folder: Path) -> Path | None:
    for library in folder.glob("*.so"):
        if library.name == _checked_name(library):
            return library
    return None


def _run(*command: str | Path) -> str:
    # In its own session, so that the Ctrl-C which asks for a checkpoint does not also fail the build.
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdout=pipe, stderr=pipe, errors="replace", start_new_session=True)
    atexit.register(_end, process)
    output, messages = process.communicate()
    if process.returncode:
        errors = [line for line in messages.splitlines() if "error" in line]
        raise RunError(errors[0] if errors else f"{command[0]} ended with status {process.returncode}")
    return output


def _end(process: subprocess.Popen[str]) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGTERM)
