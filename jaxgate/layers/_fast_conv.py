"""A convolution whose kernel gradient, on CPU, is a matrix product over cache-sized chunks.

XLA's own form first transposes both operands, and fuses the norm's backward pass into that strided
copy, which then takes half of a training step. Other platforms keep XLA's form.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgate.layers import _fast

_PIXELS_PER_CHUNK = 8192


def conv_general_dilated(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any
) -> jax.Array:
    """Stands in for `lax.conv_general_dilated` in the convolutions of `common.conv`."""
    size, stride = kernel.shape[0], strides[0]
    if not _fast.enabled() or options["feature_group_count"] != 1 or (size > 3 and stride > 1):
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    # Under shard_map this marks the kernel as varying like x, which its gradient will be.
    kernel = kernel + jnp.zeros_like(x)[0, 0, 0, 0]
    return _conv(x, kernel, stride)


def _plain(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def _windows(x: jax.Array, axis: int, size: int, stride: int) -> list[jax.Array]:
    """What each of a kernel's `size` taps sees along one axis."""
    length = x.shape[axis]
    padded = jnp.pad(x, [(size // 2,) * 2 if a == axis else (0, 0) for a in range(x.ndim)])
    return [lax.slice_in_dim(padded, tap, tap + length, stride, axis) for tap in range(size)]


def _contract_pixels(left: list[jax.Array], right: list[jax.Array]) -> jax.Array:
    a, b = (jnp.concatenate(parts, -1) for parts in (left, right))
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())), preferred_element_type=_wide(a))


def _wide(x: jax.Array) -> Any:
    return jnp.float64 if x.dtype == jnp.float64 else jnp.float32


def _chunk_gradient(x: jax.Array, grad: jax.Array, size: int, stride: int) -> jax.Array:
    channels = x.shape[-1]
    rows = _windows(x, 1, size, stride)
    if stride > 1:
        patches = [patch for row in rows for patch in _windows(row, 2, size, stride)]
        return _contract_pixels(patches, [grad]).reshape(size, size, channels, -1)
    # Shifting x by rows and the gradient by columns copies 2k images where im2col copies k * k.
    product = _contract_pixels(rows, _windows(grad, 2, size, 1)[::-1])
    return product.reshape(size, channels, size, -1).transpose(0, 2, 1, 3)


def _chunked_gradient(x: jax.Array, kernel: jax.Array, grad: jax.Array, stride: int) -> jax.Array:
    images = _fast.largest_divisor(len(x), _PIXELS_PER_CHUNK // (x.shape[1] * x.shape[2]))
    chunks = [a.reshape(-1, images, *a.shape[1:]) for a in (x, grad)]
    parts = lax.map(lambda pair: _chunk_gradient(pair[0], pair[1], len(kernel), stride), chunks)
    return parts.sum(0).astype(kernel.dtype)


def _xla_gradient(x: jax.Array, kernel: jax.Array, grad: jax.Array, stride: int) -> jax.Array:
    return jax.vjp(lambda k: _plain(x, k, stride), kernel)[1](grad)[0]


def _forward(x: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, Any]:
    return _plain(x, kernel, stride), (x, kernel)


def _backward(stride: int, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    (x_grad,) = jax.vjp(lambda x: _plain(x, kernel, stride), x)[1](grad)
    cpu, default = partial(_chunked_gradient, stride=stride), partial(_xla_gradient, stride=stride)
    return x_grad, lax.platform_dependent(x, kernel, grad, cpu=cpu, default=default)


_conv = jax.custom_vjp(_plain, nondiff_argnums=(2,))
_conv.defvjp(_forward, _backward)
