"""Chooses how to compute softmax(Q K^T) V, and holds the plain forms.

No form holds the whole batch's score matrices at once.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxgate._kernels import cudnn, native, switch
from jaxgate._kernels.attention import Heads, by_tile
from jaxgate._kernels.precision import wide_type

_SCORES_PER_BLOCK = 2**25
_MIN_BLOCKS = 4


def attend(query: Heads, key: Heads, value: Heads) -> Heads:
    """Computes softmax(Q K^T) V in the form that suits the platform.

    Args:
      query: The queries, already scaled.
      key: The keys.
      value: The values.

    Returns:
      The attended values.
    """
    if native.applies(query):
        return native.attend(query, key, value)
    by_platform = {"cpu": by_tile if switch.enabled() else by_image}
    if switch.enabled() and cudnn.applies(query):
        by_platform["cuda"] = cudnn.attend
    return lax.platform_dependent(query, key, value, default=by_query_block, **by_platform)


def _dense(query: Array, key: Array, value: Array) -> Array:
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=wide_type(query))
    weights = jax.nn.softmax(scores).astype(value.dtype)
    return jnp.einsum("...qk,...kd->...qd", weights, value)


# The scores are made again for the gradient, so that they need not be kept.
_recomputed = jax.checkpoint(_dense, prevent_cse=False)


def by_image(query: Heads, key: Heads, value: Heads) -> Heads:
    """Does as `attend`, one image at a time, so that the scores stay in a CPU's cache."""
    return lax.map(lambda image: _recomputed(*image), (query, key, value))


def by_query_block(query: Heads, key: Heads, value: Heads) -> Heads:
    """Does as `attend`, a block of queries at a time.

    The batch axis stays whole, so it keeps its sharding and fills an accelerator.
    """
    batch, heads, positions, size = query.shape
    rows_that_fit = _SCORES_PER_BLOCK // (batch * heads * positions)
    rows = max(1, min(rows_that_fit, positions // _MIN_BLOCKS))
    missing_rows = -positions % rows
    padded = jnp.pad(query, [(0, 0), (0, 0), (0, missing_rows), (0, 0)])
    blocks = jnp.moveaxis(padded.reshape(batch, heads, -1, rows, size), 2, 0)
    attended = lax.map(lambda block: _recomputed(block, key, value), blocks)
    joined = jnp.moveaxis(attended, 0, 2).reshape(batch, heads, -1, size)
    return joined[:, :, :positions]
