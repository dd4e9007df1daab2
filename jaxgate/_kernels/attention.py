"""Attention for training: cuDNN on GPUs, and for a CPU without the C++ kernels, tiles in XLA."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgate._kernels import switch as _fast
from jaxgate.layers.moments import wide_type

_SCORES_PER_TILE = 2**20
_THIN_HEAD = 2


def by_tile(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Works on as many heads at once as fit the cache, and never on the whole batch."""
    batch, heads, positions, size = query.shape
    limit = min(_SCORES_PER_TILE // positions**2, batch * heads // 2)
    per_tile = _fast.largest_divisor(batch * heads, limit)
    wide = wide_type(query)
    stack = (
        (per_tile,) if per_tile > 1 else ()
    )  # an axis of size 1 keeps XLA from fusing exp into the products
    tiles = [a.reshape(-1, *stack, positions, size).astype(wide) for a in (query, key, value)]
    return (_thin if size <= _THIN_HEAD else _tiled)(*tiles).reshape(query.shape).astype(value.dtype)


def _pairs(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum("...qd,...kd->...qk", a, b)


def _append(a: jax.Array, column: Any) -> jax.Array:
    return jnp.concatenate([a, jnp.broadcast_to(column, (*a.shape[:-1], 1)).astype(a.dtype)], -1)


def _tile_forward(tile: Any) -> tuple[jax.Array, jax.Array]:
    query, key, value = tile
    scores = _pairs(query, key)
    peak = scores.max(-1, keepdims=True)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return weights @ value / total, peak + jnp.log(total)


def _tile_backward(tile: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Scores are keys by queries, and an extra column does each subtraction within its product."""
    query, key, value, output, log_total, grad = tile
    weights = jnp.exp(_pairs(_append(key, 1), _append(query, -log_total)))
    score_grad = weights * _pairs(_append(value, 1), _append(grad, -(grad * output).sum(-1, keepdims=True)))
    # Written so that XLA transposes the thin operand and not the scores.
    return (key.mT @ score_grad).mT, score_grad @ query, weights @ grad


def _forward(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, Any]:
    output, log_total = lax.map(_tile_forward, (query, key, value))
    return output, (query, key, value, output, log_total)


@jax.custom_vjp
def _tiled(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return _forward(query, key, value)[0]


_tiled.defvjp(_forward, lambda saved, grad: lax.map(_tile_backward, (*saved, grad)))


def _outer(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a[..., :, None] * b[..., None, :]).reshape(*a.shape[:-1], -1)


def _weighted_sums(tile: Any) -> tuple[jax.Array, jax.Array]:
    query, key, columns = tile
    scores = _pairs(query, key)
    peak = scores.max(-1, keepdims=True)
    sums = jnp.exp(scores - peak) @ columns
    return sums / sums[..., -1:], peak + jnp.log(sums[..., -1:])


@jax.custom_vjp
def _thin(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """For tiny heads, where the time goes on passes over the scores and not on arithmetic.

    The score gradient is p_ij (g_i . v_j - g_i . o_i): the weights times a matrix of rank size + 1. So
    every gradient is the weights times a few outer products, and each direction needs one pass.
    """
    return lax.map(_weighted_sums, (query, key, _append(value, 1)))[0][..., :-1]


def _thin_forward(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, Any]:
    key = key - key.mean(-2, keepdims=True)  # softmax ignores it, and it would cost the moments precision
    moments, log_total = lax.map(_weighted_sums, (query, key, _outer(_append(value, 1), _append(key, 1))))
    moments = moments.reshape(*query.shape[:-1], -1, query.shape[-1] + 1)
    return moments[..., :-1, -1], (query, key, value, moments, log_total)


def _thin_backward(saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    query, key, value, moments, log_total = saved
    signal = _append(grad, -(grad * moments[..., :-1, -1]).sum(-1, keepdims=True))
    operands = _append(key, 1), _append(query, -log_total), _outer(signal, _append(query, 1))
    sums = lax.map(lambda tile: jnp.exp(_pairs(tile[0], tile[1])) @ tile[2], operands).reshape(moments.shape)
    query_grad = (signal[..., None] * moments[..., :-1]).sum(-2)
    return query_grad, (_append(value, 1)[..., None] * sums[..., :-1]).sum(-2), sums[..., :-1, -1]


_thin.defvjp(_thin_forward, _thin_backward)


def fused_applies(query: jax.Array) -> bool:
    """cuDNN's limits: Ampere or later, half precision, heads of 8 to 128 in eights, an even length."""
    *_, positions, size = query.shape
    if query.dtype not in (jnp.bfloat16, jnp.float16) or size % 8 or size > 128 or positions % 2:
        return False
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8


def fused(query: jax.Array, key: jax.Array, value: jax.Array, implementation: Any = "cudnn") -> jax.Array:
    query, key, value = (a.swapaxes(1, 2) for a in (query, key, value))
    output = jax.nn.dot_product_attention(query, key, value, scale=1.0, implementation=implementation)
    return output.swapaxes(1, 2)
