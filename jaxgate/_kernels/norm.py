"""Batch norm's sums through the C++ kernels, which read an image once in each direction.

The batch is the first axis and the channels are the last. The centred image is never stored.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgate._kernels import native as _fast_native
from jaxgate.layers.moments import Moments, Pool, pooled_moments


def _per_example(name: str, count: int, x: jax.Array, *others: jax.Array) -> Any:
    """`count` results for each example and channel. The kernels see the pixels as one axis."""
    shape = (len(x), *(1,) * (x.ndim - 2), x.shape[-1])
    flat = (a.reshape(len(x), -1, x.shape[-1]) for a in (x, *others))
    return tuple(_fast_native.call(name, [shape] * count, *flat))


def _sums_forward(x: jax.Array) -> Any:
    sums = _per_example("moments", 3, x)
    return sums, (x, sums[0])


def _sums_backward(saved: Any, grads: Any) -> Any:
    (x, centre), (_, first_grad, second_grad) = saved, grads
    return (first_grad + 2 * second_grad * (x - centre),)


# A centre for each example, to be taken as a constant, and the sums of x - centre and of its square.
_sums = jax.custom_vjp(lambda x: _sums_forward(x)[0])
_sums.defvjp(_sums_forward, _sums_backward)


def batch_moments(x: jax.Array, pool: Pool) -> Moments:
    centre, first, second = _sums(x)
    centre = lax.stop_gradient(centre)
    counts = jnp.full_like(centre, x.size // centre.size)
    shift = pool.total(centre) / pool.total(jnp.ones_like(centre))
    gap = centre - shift
    first, second = first + counts * gap, second + gap * (2 * first + counts * gap)
    return pooled_moments(shift, counts, first, second, pool)


def _affine_forward(x: jax.Array, shift: jax.Array, multiplier: jax.Array, bias: jax.Array) -> Any:
    return (x - shift) * multiplier + bias, (x, shift, multiplier)


def _affine_backward(saved: Any, grad: jax.Array) -> Any:
    (x, shift, multiplier), grad = saved, _fast_native.stored(grad)
    return grad * multiplier, None, *_per_example("affine_gradients", 2, x, shift, grad)


_affine = jax.custom_vjp(lambda *arguments: _affine_forward(*arguments)[0])
_affine.defvjp(_affine_forward, _affine_backward)


def normalise(x: jax.Array, moments: Moments, multiplier: jax.Array, bias: jax.Array) -> jax.Array:
    """(x - moments.shift) * multiplier + bias"""
    # Under shard_map these zeros also mark each operand as varying like x.
    zeros = jnp.zeros_like(moments.example_mean)
    return _affine(x, moments.shift + zeros, multiplier + zeros, bias + zeros)
