"""The activation of the Quotient Network (arXiv 2506.00992)."""

import math

import jax
import jax.numpy as jnp


def quotient_activation(x: jax.Array, alpha: float | jax.Array) -> jax.Array:
    """alpha * sigmoid(x - ln(alpha - 1)): 1 at zero, with range (0, alpha).

    >>> round(float(quotient_activation(jnp.zeros(()), 1.8)), 5)
    1.0

    `alpha` must exceed 1. A traced alpha cannot be checked, and gives NaN below that.
    """
    if isinstance(alpha, jax.core.Tracer):
        return alpha * jax.nn.sigmoid(x - jnp.log(alpha - 1))
    alpha = float(alpha)
    if not 1 < alpha < math.inf:
        raise ValueError(f"alpha must be a finite number greater than 1; got {alpha}")
    return alpha * jax.nn.sigmoid(x - math.log(alpha - 1))
