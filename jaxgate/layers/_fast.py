"""The switch for kernels that only reverse-mode differentiation can pass through.

The training step turns it on while it traces. Everywhere else layers keep their plain forms, so that
`jvp` and Hessian products work.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ENABLED = ContextVar("jaxgate_fast_paths", default=False)
_NATIVE = ContextVar("jaxgate_native_kernels", default=False)


@contextmanager
def fast_paths(on: bool = True, native: bool = False) -> Iterator[None]:
    """`native` says that the C++ kernels are registered with XLA, and that this trace is for a CPU alone."""
    enabled_token, native_token = _ENABLED.set(on), _NATIVE.set(on and native)
    try:
        yield
    finally:
        _ENABLED.reset(enabled_token)
        _NATIVE.reset(native_token)


def enabled() -> bool:
    return _ENABLED.get()


def native() -> bool:
    return _NATIVE.get()


def largest_divisor(count: int, limit: int) -> int:
    """The largest divisor of `count` that is at most `limit`, and at least 1."""
    return max(size for size in range(1, max(1, min(count, limit)) + 1) if count % size == 0)
