"""Attention in tiles that fit the cache, for training on a CPU without the C++ kernels.

In the comments, p_ij is the weight that query i gives to key j, o_i is the output, and g_i is the
output's gradient. `log_total` is the logarithm of softmax's denominator, from which the backward pass
makes the weights again.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxgate._kernels.chunks import largest_divisor
from jaxgate._kernels.precision import wide_type

Heads: TypeAlias = Float[Array, "batch heads positions size"]
"""Queries, keys or values, split into heads."""

_SCORES_PER_TILE = 2**20
_THIN_HEAD = 2


def by_tile(query: Heads, key: Heads, value: Heads) -> Heads:
    """Computes softmax(Q K^T) V for as many heads at once as fit the cache, and never the whole batch.

    Args:
      query: The queries, already scaled.
      key: The keys.
      value: The values.

    Returns:
      The attended values, in the type of `value`.
    """
    batch, heads, positions, size = query.shape
    limit = min(_SCORES_PER_TILE // positions**2, batch * heads // 2)
    heads_per_tile = largest_divisor(batch * heads, limit)
    # An axis of size 1 would keep XLA from fusing exp into the products.
    tile_shape = (heads_per_tile, positions, size) if heads_per_tile > 1 else (positions, size)
    wide = wide_type(query)
    tiles = [a.reshape(-1, *tile_shape).astype(wide) for a in (query, key, value)]
    attend = _thin if size <= _THIN_HEAD else _tiled
    return attend(*tiles).reshape(query.shape).astype(value.dtype)


def _pairs(a: Array, b: Array) -> Array:
    """The dot product of each row of `a` with each row of `b`."""
    return jnp.einsum("...qd,...kd->...qk", a, b)


def _append(a: Array, column: Array | int) -> Array:
    """Adds a last column. Rows [a, 1] and [b, -c] have the dot product a . b - c, with no further pass."""
    full_column = jnp.broadcast_to(column, (*a.shape[:-1], 1)).astype(a.dtype)
    return jnp.concatenate([a, full_column], -1)


def _signal(grad: Array, output: Array) -> Array:
    """Rows [g_i, -g_i . o_i]. The gradient of score ij is p_ij times their dot product with [v_j, 1]."""
    return _append(grad, -(grad * output).sum(-1, keepdims=True))


@jax.custom_vjp
def _tiled(query: Array, key: Array, value: Array) -> Array:
    return _tiled_forward(query, key, value)[0]


def _tiled_forward(query: Array, key: Array, value: Array) -> tuple[Array, tuple[Array, ...]]:
    output, log_total = lax.map(_attend_tile, (query, key, value))
    return output, (query, key, value, output, log_total)


def _tiled_backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array, Array, Array]:
    return lax.map(_tile_gradients, (*saved, grad))


_tiled.defvjp(_tiled_forward, _tiled_backward)


def _attend_tile(tile: tuple[Array, ...]) -> tuple[Array, Array]:
    query, key, value = tile
    scores = _pairs(query, key)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return weights @ value / total, peak + jnp.log(total)


def _tile_gradients(tile: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    """Here the scores have a row for each key and a column for each query."""
    query, key, value, output, log_total, grad = tile
    weights = jnp.exp(_pairs(_append(key, 1), _append(query, -log_total)))
    score_grad = weights * _pairs(_append(value, 1), _signal(grad, output))
    query_grad = (key.mT @ score_grad).mT  # so that XLA transposes the thin operand and not the scores
    key_grad = score_grad @ query
    value_grad = weights @ grad
    return query_grad, key_grad, value_grad


@jax.custom_vjp
def _thin(query: Array, key: Array, value: Array) -> Array:
    """The form for tiny heads, where the time goes on passes over the scores and not on arithmetic.

    The score gradient is p_ij (g_i . v_j - g_i . o_i): the weights times a matrix of rank size + 1. So
    every gradient is the weights times a few outer products, and each direction needs one pass.
    """
    means, _ = lax.map(_weighted_means, (query, key, _append(value, 1)))
    return means[..., :-1]


def _thin_forward(query: Array, key: Array, value: Array) -> tuple[Array, tuple[Array, ...]]:
    size = query.shape[-1]
    key = key - key.mean(-2, keepdims=True)  # softmax ignores the mean, which would cost precision
    products = _outer(_append(value, 1), _append(key, 1))
    moments, log_total = lax.map(_weighted_means, (query, key, products))
    # Each query's weighted mean of the matrices [v_j, 1] [k_j, 1]^T. Its last column holds the output.
    moments = moments.reshape(*query.shape[:-1], -1, size + 1)
    output = moments[..., :-1, -1]
    return output, (query, key, value, moments, log_total)


def _thin_backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array, Array, Array]:
    query, key, value, moments, log_total = saved
    output = moments[..., :-1, -1]
    signal = _signal(grad, output)
    keys = _append(key, 1)
    queries = _append(query, -log_total)
    products = _outer(signal, _append(query, 1))
    # Each key's weighted sum of the matrices signal_i [q_i, 1]^T.
    sums = lax.map(_sum_over_queries, (keys, queries, products)).reshape(moments.shape)
    query_grad = (signal[..., None] * moments[..., :-1]).sum(-2)
    key_grad = (_append(value, 1)[..., None] * sums[..., :-1]).sum(-2)
    value_grad = sums[..., :-1, -1]
    return query_grad, key_grad, value_grad


_thin.defvjp(_thin_forward, _thin_backward)


def _outer(a: Array, b: Array) -> Array:
    """The outer product of each row of `a` with the same row of `b`, flattened into a row."""
    return (a[..., :, None] * b[..., None, :]).reshape(*a.shape[:-1], -1)


def _weighted_means(tile: tuple[Array, ...]) -> tuple[Array, Array]:
    """Attends to `columns`. The last of them is all ones, so its sum is softmax's denominator."""
    query, key, columns = tile
    scores = _pairs(query, key)
    peak = scores.max(-1, keepdims=True)
    sums = jnp.exp(scores - peak) @ columns
    return sums / sums[..., -1:], peak + jnp.log(sums[..., -1:])


def _sum_over_queries(tile: tuple[Array, ...]) -> Array:
    keys, queries, columns = tile
    weights = jnp.exp(_pairs(keys, queries))
    return weights @ columns
