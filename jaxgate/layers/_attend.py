"""softmax(Q K^T) V, a piece of the score matrices at a time.

Arrays are [batch, heads, positions, head size], and queries arrive already scaled.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgate._kernels import attention as _fast_attention
from jaxgate._kernels import native as _fast_native
from jaxgate._kernels import switch as _fast
from jaxgate.layers.moments import wide_type

_SCORES_PER_BLOCK = 2**25
_MIN_BLOCKS = 4


def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    if _fast_native.applies(query):
        return _fast_native.attend(query, key, value)
    kernels = {"cpu": _fast_attention.by_tile if _fast.enabled() else by_image}
    if _fast.enabled() and _fast_attention.fused_applies(query):
        kernels["cuda"] = _fast_attention.fused
    return lax.platform_dependent(query, key, value, default=by_query_block, **kernels)


def _dense(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    wide = wide_type(query)
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=wide)
    return jnp.einsum("...qk,...kd->...qd", jax.nn.softmax(scores).astype(value.dtype), value)


_recomputed = jax.checkpoint(_dense, prevent_cse=False)


def by_image(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """One image's scores stay in a CPU's cache."""
    return lax.map(lambda image: _recomputed(*image), (query, key, value))


def by_query_block(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """The batch axis stays whole, so it keeps its sharding and fills an accelerator."""
    batch, heads, positions, size = query.shape
    rows = max(1, min(_SCORES_PER_BLOCK // (batch * heads * positions), positions // _MIN_BLOCKS))
    padded = jnp.pad(query, [(0, 0), (0, 0), (0, -positions % rows), (0, 0)])
    blocks = jnp.moveaxis(padded.reshape(batch, heads, -1, rows, size), 2, 0)
    attended = lax.map(lambda block: _recomputed(block, key, value), blocks)
    return jnp.moveaxis(attended, 0, 2).reshape(batch, heads, -1, size)[:, :, :positions]
