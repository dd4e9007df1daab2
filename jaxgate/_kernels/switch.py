"""The switch for kernels that only reverse-mode differentiation can pass through.

The training step turns it on while it traces. Everywhere else layers keep their plain forms, so that
`jvp` and Hessian products work.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

_Forms = Literal["plain", "fast", "native"]

_FORMS: ContextVar[_Forms] = ContextVar("jaxgate_forms", default="plain")


@contextmanager
def fast_paths(on: bool = True, native: bool = False) -> Iterator[None]:
    """Chooses the forms that layers take while they are traced inside this context.

    Args:
      on: Whether to use the fast forms at all.
      native: Whether to use the C++ kernels too. They must be registered with XLA by `build.load`, and the
        trace must be for a CPU alone.

    Yields:
      Nothing. The earlier choice is restored when the context ends.
    """
    forms: _Forms = "plain"
    if on:
        forms = "native" if native else "fast"
    token = _FORMS.set(forms)
    try:
        yield
    finally:
        _FORMS.reset(token)


def enabled() -> bool:
    """Returns whether the current trace may use the fast forms."""
    return _FORMS.get() != "plain"


def native() -> bool:
    """Returns whether the current trace may call the C++ kernels."""
    return _FORMS.get() == "native"
