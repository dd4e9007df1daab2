"""The switch for kernels that only reverse-mode differentiation can pass through.

The training step turns it on while it traces. Everywhere else layers keep their plain forms, so that
`jvp` and Hessian products work.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

_FORMS: ContextVar[Literal["plain", "fast", "native"]] = ContextVar("jaxgate_forms", default="plain")


@contextmanager
def fast_paths(on: bool = True, native: bool = False) -> Iterator[None]:
    """`native` says that the C++ kernels are registered with XLA, and that this trace is for a CPU alone."""
    token = _FORMS.set("plain" if not on else "native" if native else "fast")
    try:
        yield
    finally:
        _FORMS.reset(token)


def enabled() -> bool:
    return _FORMS.get() != "plain"


def native() -> bool:
    return _FORMS.get() == "native"


def largest_divisor(count: int, limit: int) -> int:
    """The largest divisor of `count` that is at most `limit`, and at least 1."""
    return max(size for size in range(1, max(1, min(count, limit)) + 1) if count % size == 0)
