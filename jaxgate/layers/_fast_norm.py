"""Batch norm's sums through the C++ kernels, which read an image once in each direction.

The batch is the first axis and the channels are the last. The centred image is never stored.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgate.layers import _fast
from jaxgate.layers._fast_store import stored
from jaxgate.layers.moments import Moments, Pool, pooled_moments


def _per_example(name: str, count: int, plain: Any, *arrays: jax.Array) -> Any:
    """`count` results for each example and channel. The kernels see the pixels as one axis."""
    shape = (len(arrays[0]), *(1,) * (arrays[0].ndim - 2), arrays[0].shape[-1])

    def native(*arrays: jax.Array) -> Any:
        flat = (a.reshape(len(a), -1, a.shape[-1]) for a in arrays)
        return tuple(_fast.call_native(name, [shape] * count, *flat))

    return lax.platform_dependent(*arrays, cpu=native, default=plain)


def _sum_pixels(x: jax.Array) -> jax.Array:
    return x.sum(range(1, x.ndim - 1), keepdims=True)


def _plain_sums(x: jax.Array) -> Any:
    mean = _sum_pixels(x) / x[0, ..., 0].size
    return mean, _sum_pixels(x - mean), _sum_pixels(jnp.square(x - mean))


def _sums_forward(x: jax.Array) -> Any:
    sums = _per_example("moments", 3, _plain_sums, x)
    return sums, (x, sums[0])


def _sums_backward(saved: Any, grads: Any) -> Any:
    x, centre = saved
    return (grads[1] + 2 * grads[2] * (x - centre),)


# A centre for each example, to be taken as a constant, and the sums of x - centre and of its square.
_sums = jax.custom_vjp(lambda x: _sums_forward(x)[0])
_sums.defvjp(_sums_forward, _sums_backward)


def batch_moments(x: jax.Array, pool: Pool) -> Moments:
    centre, first, second = _sums(x)
    centre = lax.stop_gradient(centre)
    counts = jnp.full_like(centre, x.size // centre.size)
    shift = pool.total(centre) / pool.total(jnp.ones_like(centre))
    gap = centre - shift
    return pooled_moments(
        shift, counts, first + counts * gap, second + gap * (2 * first + counts * gap), pool
    )


@jax.custom_vjp
def _affine(x: jax.Array, shift: jax.Array, multiplier: jax.Array, bias: jax.Array) -> jax.Array:
    return (x - shift) * multiplier + bias


def _affine_forward(x: jax.Array, shift: jax.Array, multiplier: jax.Array, bias: jax.Array) -> Any:
    return _affine(x, shift, multiplier, bias), (x, shift, multiplier)


def _plain_affine_gradients(x: jax.Array, shift: jax.Array, grad: jax.Array) -> Any:
    return _sum_pixels(grad * (x - shift)), _sum_pixels(grad)


def _affine_backward(saved: Any, grad: jax.Array) -> Any:
    x, shift, multiplier = saved
    grad = stored(grad)
    return (
        grad * multiplier,
        None,
        *_per_example("affine_gradients", 2, _plain_affine_gradients, x, shift, grad),
    )


_affine.defvjp(_affine_forward, _affine_backward)


def normalise(x: jax.Array, moments: Moments, multiplier: jax.Array, bias: jax.Array) -> jax.Array:
    # Under shard_map these zeros also mark each operand as varying like x.
    zeros = jnp.zeros_like(moments.example_mean)
    return _affine(x, moments.shift + zeros, multiplier + zeros, bias + zeros)
