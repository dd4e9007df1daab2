"""The switch for kernels that only reverse-mode differentiation can pass through.

The training step turns it on while it traces. Everywhere else layers keep their plain forms, so that
`jvp` and Hessian products work.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_ENABLED = ContextVar("jaxgate_fast_paths", default=False)


def enabled() -> bool:
    return _ENABLED.get()


@contextmanager
def fast_paths(on: bool = True) -> Iterator[None]:
    token = _ENABLED.set(on)
    try:
        yield
    finally:
        _ENABLED.reset(token)


def largest_divisor(count: int, limit: int) -> int:
    """The largest divisor of `count` that is at most `limit`, and at least 1."""
    return max(size for size in range(1, max(1, min(count, limit)) + 1) if count % size == 0)
