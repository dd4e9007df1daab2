"""Attention through cuDNN's fused kernel, for training on GPUs."""

from typing import Literal

import jax
import jax.numpy as jnp

from jaxgate._kernels.attention import Heads


def applies(query: Heads) -> bool:
    """Says whether cuDNN can attend with some queries on this machine.

    Args:
      query: The queries. Only their shape and type are read.

    Returns:
      True for half precision, heads of 8 to 128 in eights and an even length, on Ampere or later.
    """
    *_, positions, size = query.shape
    half_precision = query.dtype in (jnp.bfloat16, jnp.float16)
    shape_fits = size % 8 == 0 and size <= 128 and positions % 2 == 0
    if not (half_precision and shape_fits):
        return False
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8


def attend(
    query: Heads, key: Heads, value: Heads, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Heads:
    """Computes softmax(Q K^T) V in one fused kernel.

    Args:
      query: The queries, already scaled.
      key: The keys.
      value: The values.
      implementation: "xla" lets a machine with no GPU check the layout of the operands.

    Returns:
      The attended values.
    """
    # JAX wants the positions before the heads.
    query, key, value = (a.swapaxes(1, 2) for a in (query, key, value))
    output = jax.nn.dot_product_attention(query, key, value, scale=1.0, implementation=implementation)
    return output.swapaxes(1, 2)
