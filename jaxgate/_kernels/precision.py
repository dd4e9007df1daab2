"""The floating-point type in which sums are accumulated."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped


def wide_type(x: Shaped[Array, "..."]) -> DTypeLike:
    """Chooses the type in which to accumulate an array.

    Args:
      x: The array whose entries will be summed.

    Returns:
      float64 if `x` has that type and JAX allows it, and otherwise float32.
    """
    if x.dtype == jnp.float64 and jax.config.jax_enable_x64:
        return jnp.float64
    return jnp.float32


def at_least_float32(x: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Widens an array, so that sums over it keep their precision.

    Args:
      x: An array of any real type.

    Returns:
      The same values in the type that `wide_type` chooses.
    """
    return jnp.asarray(x, wide_type(x))
