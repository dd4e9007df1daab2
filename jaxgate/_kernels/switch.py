"""The switch for forms that only reverse-mode differentiation can pass through, and what those share.

The training step turns it on while it traces. Everywhere else layers keep their plain forms, so that
`jvp` and Hessian products work.

The settings are JAX's own kind of context, which is part of the key of its trace cache. Otherwise a layer
under `jit` would keep the forms of its first trace, and could carry a CPU's kernels to a GPU.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

_FORMS = jax.make_user_context(default_value="plain")
_BATCH_SHARDS = jax.make_user_context(default_value=1)


@contextmanager
def fast_paths(on: bool = True, native: bool = False) -> Iterator[None]:
    """Chooses the forms of the layers traced inside. `native` needs `build.load`, and a trace for a CPU."""
    with _FORMS("plain" if not on else "native" if native else "fast"):
        yield


def enabled() -> bool:
    """Returns whether the current trace may use the fast forms."""
    return _FORMS.value != "plain"


def native() -> bool:
    """Returns whether the current trace may call the C++ kernels."""
    return _FORMS.value == "native"


def sharding_the_batch(shards: int) -> AbstractContextManager[None]:
    """Tells the layers that are traced inside this context how many devices share the batch."""
    return _BATCH_SHARDS(shards)


def batch_shards() -> int:
    """Returns how many devices share the batch. With several, a form that walks along it would gather it."""
    return _BATCH_SHARDS.value


def wide_type(x: Shaped[Array, "..."]) -> DTypeLike:
    """The type in which to sum `x`: float64 if it has that type and JAX allows it, or else float32."""
    return jax.dtypes.canonicalize_dtype(jnp.float64) if x.dtype == jnp.float64 else jnp.float32


def at_least_float32(x: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Widens an array, so that sums over it keep their precision."""
    return jnp.asarray(x, wide_type(x))


def largest_divisor(count: int, limit: int) -> int:
    """The largest chunk of at most `limit` that leaves nothing over, as a compiled loop needs."""
    return next((size for size in range(min(count, limit), 1, -1) if count % size == 0), 1)
