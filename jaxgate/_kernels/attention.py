"""Every form of softmax(Q K^T) V, and the choice among them. None holds a large batch's scores at once.

Queries arrive already scaled.
"""

from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxgate._kernels import native, switch
from jaxgate._kernels.switch import largest_divisor, wide_type

_SCORES_PER_BLOCK = 2**27  # on each device
_MIN_BLOCKS = 4
_MAX_BLOCKS_WITHOUT_A_LOOP = 8
_SCORES_PER_TILE = 2**20
_THIN_HEAD = 2

Heads: TypeAlias = Float[Array, "batch heads positions size"]
"""Queries, keys or values, split into heads."""


def attend(query: Heads, key: Heads, value: Heads) -> Heads:
    """Computes softmax(Q K^T) V in the form that suits the platform."""
    if native.applies(query):
        return native.attend(query, key, value)
    by_platform = {}
    if switch.batch_shards() == 1:
        by_platform["cpu"] = by_tile if switch.enabled() else by_image
    if switch.enabled() and suits_cudnn(query):
        by_platform["cuda"] = by_cudnn
    return lax.platform_dependent(query, key, value, default=by_query_block, **by_platform)


def _dense(query: Array, key: Array, value: Array, visible: Array | None = None) -> Array:
    scores = jnp.einsum("...qd,...kd->...qk", query, key, preferred_element_type=wide_type(query))
    if visible is not None:
        # Not -inf, which would give NaN for a query that sees no key.
        scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min)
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
    positions = query.shape[2]
    rows = max(1, min(_rows_that_fit(query), positions // _MIN_BLOCKS))
    return _in_blocks(lambda block, _first_row: _dense(block, key, value), query, rows)


def attend_to_visible(
    query: Heads, key: Heads, value: Heads, kept: Bool[Array, "batch positions"] | None, causal: bool
) -> Heads:
    """Does as `attend`, with the keys that are `kept`. A query that sees none gets finite, idle values."""
    positions = query.shape[2]

    def attend_block(block: Heads, first_row: Int[Array, ""]) -> Heads:
        visible = jnp.ones((1, 1, 1, positions), bool) if kept is None else kept[:, None, None]
        if causal:
            query_positions = first_row + jnp.arange(block.shape[2])
            visible &= (jnp.arange(positions)[None] <= query_positions[:, None])[None, None]
        return _dense(block, key, value, visible)

    return _in_blocks(attend_block, query, rows=max(1, min(_rows_that_fit(query), positions)))


def _in_blocks(attend_block: Callable[[Heads, Int[Array, ""]], Heads], query: Heads, rows: int) -> Heads:
    """Calls `attend_block(queries, first_row)` on each block, and makes its scores again for the gradient."""
    batch, heads, positions, size = query.shape
    padded = jnp.pad(query, [(0, 0), (0, 0), (0, -positions % rows), (0, 0)])
    blocks = jnp.moveaxis(padded.reshape(batch, heads, -1, rows, size), 2, 0)
    first_rows = jnp.arange(0, positions, rows)
    if len(blocks) <= _MAX_BLOCKS_WITHOUT_A_LOOP:  # an accelerator can overlap these, but not a loop's turns
        recomputed = jax.checkpoint(attend_block, prevent_cse=len(blocks) > 1)
        attended = jnp.stack(list(map(recomputed, blocks, first_rows)))
    else:
        recomputed = jax.checkpoint(attend_block, prevent_cse=False)
        attended = lax.map(lambda pair: recomputed(*pair), (blocks, first_rows))
    return jnp.moveaxis(attended, 0, 2).reshape(batch, heads, -1, size)[:, :, :positions]


def _rows_that_fit(query: Heads) -> int:
    batch, heads, positions, _ = query.shape
    return _SCORES_PER_BLOCK * switch.batch_shards() // (batch * heads * positions)


def suits_cudnn(query: Heads) -> bool:
    """True for half precision, heads of 8 to 128 in eights and an even length, on Ampere or later."""
    *_, positions, size = query.shape
    half_precision = query.dtype in (jnp.bfloat16, jnp.float16)
    shape_fits = size % 8 == 0 and size <= 128 and positions % 2 == 0
    if not (half_precision and shape_fits):
        return False
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version.lower() and float(device.compute_capability) >= 8


def by_cudnn(
    query: Heads, key: Heads, value: Heads, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Heads:
    """Does as `attend`, in one fused kernel. With "xla", a machine with no GPU can check the layout."""
    # JAX wants the positions before the heads.
    query, key, value = (a.swapaxes(1, 2) for a in (query, key, value))
    output = jax.nn.dot_product_attention(query, key, value, scale=1.0, implementation=implementation)
    return output.swapaxes(1, 2)


def by_tile(query: Heads, key: Heads, value: Heads) -> Heads:
    """Does as `attend` for as many heads at once as fit the cache, on a CPU without the C++ kernels.

    In the helpers below, p_ij is the weight that query i gives to key j, o_i is the output, and g_i is its
    gradient. `log_total` is the logarithm of softmax's denominator, from which the weights are made again.
    """
    batch, heads, positions, size = query.shape
    limit = min(_SCORES_PER_TILE // positions**2, batch * heads // 2)
    heads_per_tile = largest_divisor(batch * heads, limit)
    # An axis of size 1 would keep XLA from fusing exp into the products.
    tile_shape = (heads_per_tile, positions, size) if heads_per_tile > 1 else (positions, size)
    wide = wide_type(query)
    tiles = [a.reshape(-1, *tile_shape).astype(wide) for a in (query, key, value)]
    return (_thin if size <= _THIN_HEAD else _tiled)(*tiles).reshape(query.shape).astype(value.dtype)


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
    return jnp.exp(_pairs(keys, queries)) @ columns
