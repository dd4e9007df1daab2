"""The switch for kernels that only reverse-mode differentiation can pass through.

The training step turns it on while it traces. Everywhere else layers keep their plain forms, so that
`jvp` and Hessian products work.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

_ENABLED = ContextVar("jaxgate_fast_paths", default=False)
_NATIVE = ContextVar("jaxgate_native_kernels", default=False)


@contextmanager
def fast_paths(on: bool = True, native: bool = False) -> Iterator[None]:
    """`native` says that the C++ kernels have been registered with XLA."""
    enabled_token, native_token = _ENABLED.set(on), _NATIVE.set(on and native)
    try:
        yield
    finally:
        _ENABLED.reset(enabled_token)
        _NATIVE.reset(native_token)


def enabled() -> bool:
    return _ENABLED.get()


def native_applies(*arrays: jax.Array) -> bool:
    """The C++ kernels compute in float32, and assume that no axis is empty."""
    return _NATIVE.get() and all(a.size and a.dtype in (jnp.float32, jnp.bfloat16) for a in arrays)


def call_native(name: str, shapes: Sequence[tuple[int, ...]], *arrays: jax.Array, **options: Any) -> Any:
    """Returns a result for each shape, in float32."""
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    call = jax.ffi.ffi_call(f"jaxgate_{name}", results, vmap_method="sequential")
    return call(*(a.astype(jnp.float32) for a in arrays), **options)


def largest_divisor(count: int, limit: int) -> int:
    """The largest divisor of `count` that is at most `limit`, and at least 1."""
    return max(size for size in range(1, max(1, min(count, limit)) + 1) if count % size == 0)
