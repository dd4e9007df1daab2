"""A convolution whose kernel gradient, on CPU, is a matrix product over cache-sized chunks.

XLA's own form first transposes both operands, and fuses the norm's backward pass into that strided
copy, which then takes half of a training step. It serves where the C++ kernels do not. Other
platforms keep XLA's form.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgate._kernels import native as _fast_native
from jaxgate._kernels import switch as _fast
from jaxgate.layers.moments import wide_type

_PIXELS_PER_CHUNK = 4096
_LAYOUT = ("NHWC", "HWIO", "NHWC")


def conv_general_dilated(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, **options: Any
) -> jax.Array:
    """Stands in for `lax.conv_general_dilated` in the convolutions of `common.conv`."""
    stride, native = strides[0], _fast_native.applies(x, kernel)
    suits = native or (x.size and (len(kernel) <= 3 or stride == 1))
    if not (_fast.enabled() and suits and options["feature_group_count"] == 1):
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    # Under shard_map this marks the kernel as varying like x, which its gradient will be.
    kernel = kernel + jnp.zeros_like(x)[0, 0, 0, 0]
    return (_fast_native.conv if native else _conv)(x, kernel, stride)


def _plain(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=_LAYOUT)


def _patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    """Each output pixel's window, laid along the channels."""
    _, height, width, _ = x.shape
    padded = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    corners = product(range(size), repeat=2)
    return jnp.concatenate(
        [padded[:, i : i + height : stride, j : j + width : stride] for i, j in corners], -1
    )


def _is_tiny(x: jax.Array, kernel: jax.Array) -> bool:
    """Given maps smaller than the kernel, XLA swaps the two, and then runs a very slow loop."""
    return min(x.shape[1:3]) < len(kernel) <= 3


def _as_product(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return _patches(x, len(kernel), stride) @ kernel.reshape(-1, kernel.shape[-1])


def _value(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    if not _is_tiny(x, kernel):
        return _plain(x, kernel, stride)
    cpu, default = partial(_as_product, stride=stride), partial(_plain, stride=stride)
    return lax.platform_dependent(x, kernel, cpu=cpu, default=default)


def _contract_pixels(a: jax.Array, b: jax.Array) -> jax.Array:
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())), preferred_element_type=wide_type(a))


def _write_shifts(buffer: jax.Array, x: jax.Array, first: jax.Array, axis: int, shifts: range) -> jax.Array:
    """Copies a chunk of x once for each shift along `axis`, side by side. The borders keep their zeros."""
    for slot, shift in enumerate(shifts):
        if abs(shift) < x.shape[axis]:
            source: list[Any] = [first, 0, 0, 0]
            target, sizes = [0, 0, 0, slot * x.shape[-1]], [len(buffer), *x.shape[1:]]
            source[axis], target[axis], sizes[axis] = max(shift, 0), max(-shift, 0), sizes[axis] - abs(shift)
            buffer = lax.dynamic_update_slice(buffer, lax.dynamic_slice(x, source, sizes), target)
    return buffer


def _dense_kernel_gradient(x: jax.Array, grad: jax.Array, size: int, images: int) -> jax.Array:
    """Shifting x by rows and the gradient by columns copies 2k images where im2col copies k * k."""
    shifts = range(-(size // 2), size // 2 + 1)

    def add_chunk(index: jax.Array, carry: Any) -> Any:
        total, rows, columns = carry
        rows = _write_shifts(rows, x, index * images, 1, shifts)
        columns = _write_shifts(columns, grad, index * images, 2, shifts[::-1])
        return total + _contract_pixels(rows, columns), rows, columns

    rows, columns = (jnp.tile(jnp.zeros_like(a)[:images], (1, 1, 1, size)) for a in (x, grad))
    start = jnp.zeros_like(_contract_pixels(rows, columns)), rows, columns
    total = lax.fori_loop(0, len(x) // images, add_chunk, start)[0]
    return total.reshape(size, x.shape[-1], size, -1).transpose(0, 2, 1, 3)


def _strided_kernel_gradient(x: jax.Array, grad: jax.Array, size: int, stride: int, images: int) -> jax.Array:
    def chunk(first: jax.Array) -> jax.Array:
        x_part, grad_part = (lax.dynamic_slice_in_dim(a, first, images) for a in (x, grad))
        return _contract_pixels(_patches(x_part, size, stride), grad_part)

    return lax.map(chunk, jnp.arange(0, len(x), images)).sum(0).reshape(size, size, x.shape[-1], -1)


def _kernel_gradient(x: jax.Array, grad: jax.Array, size: int, stride: int) -> jax.Array:
    # Chunks are sliced inside the loops: given a reshaped x, XLA computes x a second time.
    images = _fast.largest_divisor(len(x), _PIXELS_PER_CHUNK // (grad.shape[1] * grad.shape[2]))
    if stride == 1:
        return _dense_kernel_gradient(x, grad, size, images)
    return _strided_kernel_gradient(x, grad, size, stride, images)


def _strided_input_gradient(x: jax.Array, kernel: jax.Array, grad: jax.Array) -> jax.Array:
    """For a 3x3 kernel at stride 2: one dense 2x2 convolution gives the four pixels of each output cell."""
    (batch, height, width, channels), (_, rows, columns, features) = x.shape, grad.shape
    taps = jnp.pad(kernel, [(1, 0), (1, 0), (0, 0), (0, 0)]).reshape(2, 2, 2, 2, channels, features)
    taps = taps[::-1, :, ::-1].transpose(0, 2, 5, 1, 3, 4).reshape(2, 2, features, -1)
    cells = lax.conv_general_dilated(grad, taps, (1, 1), [(0, 1), (0, 1)], dimension_numbers=_LAYOUT)
    pixels = cells.reshape(batch, rows, columns, 2, 2 * channels).swapaxes(2, 3)
    return pixels.reshape(batch, 2 * rows, 2 * columns, channels)[:, :height, :width]


def _xla_gradients(
    x: jax.Array, kernel: jax.Array, grad: jax.Array, stride: int
) -> tuple[jax.Array, jax.Array]:
    return jax.vjp(partial(_plain, stride=stride), x, kernel)[1](grad)


def _cpu_gradients(
    x: jax.Array, kernel: jax.Array, grad: jax.Array, stride: int
) -> tuple[jax.Array, jax.Array]:
    if _is_tiny(x, kernel):
        return jax.vjp(partial(_as_product, stride=stride), x, kernel)[1](grad)
    if (len(kernel), stride) == (3, 2):
        x_grad = _strided_input_gradient(x, kernel, grad)
    else:
        (x_grad,) = jax.vjp(lambda x: _plain(x, kernel, stride), x)[1](grad)
    return x_grad, _kernel_gradient(x, grad, len(kernel), stride).astype(kernel.dtype)


def _forward(x: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, Any]:
    return _value(x, kernel, stride), (x, kernel)


def _backward(stride: int, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    cpu, default = partial(_cpu_gradients, stride=stride), partial(_xla_gradients, stride=stride)
    return lax.platform_dependent(*saved, grad, cpu=cpu, default=default)


_conv = jax.custom_vjp(_value, nondiff_argnums=(2,))
_conv.defvjp(_forward, _backward)
