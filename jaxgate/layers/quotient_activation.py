"""The activation of the Quotient Network (arXiv 2506.00992)."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def quotient_activation(x: Float[Array, "*shape"], alpha: float | Float[Array, ""]) -> Float[Array, "*shape"]:
    """A sigmoid that is 1 at zero and lies between 0 and alpha (the Quotient Network, arXiv 2506.00992).

        y = alpha * sigmoid(x - ln(alpha - 1))

    Args:
      x: The input.
      alpha: The upper bound, which must exceed 1. The paper uses 1.5 to 1.8, and less in deeper networks.
        A traced alpha cannot be checked, and gives NaN below 1.

    Returns:
      The activation of each entry.

    Raises:
      ValueError: `alpha` is not a finite number greater than 1.

    Examples:
      >>> y = quotient_activation(jnp.array([-20.0, 0.0, 20.0]), alpha=1.8)
      >>> [round(value, 3) for value in y.tolist()]
      [0.0, 1.0, 1.8]
    """
    if isinstance(alpha, jax.core.Tracer):
        return alpha * jax.nn.sigmoid(x - jnp.log(alpha - 1))
    alpha = float(alpha)
    if not 1 < alpha < math.inf:
        raise ValueError(f"alpha must be a finite number greater than 1; got {alpha}")
    return alpha * jax.nn.sigmoid(x - math.log(alpha - 1))
