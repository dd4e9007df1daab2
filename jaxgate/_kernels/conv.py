"""Stand-ins for `lax.conv_general_dilated` that take a fast form where there is one.

Without the C++ kernels, a CPU takes the kernel's gradient as a matrix product over cache-sized chunks. XLA's
own form first transposes both operands, and fuses the norm's backward pass into that strided copy, which
then takes half of a training step. Other platforms keep XLA's form.
"""

from collections.abc import Sequence
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxgate._kernels import native, switch
from jaxgate._kernels.switch import largest_divisor, wide_type
from jaxgate._types import PyTree

_PIXELS_PER_CHUNK = 4096
_LAYOUT = ("NHWC", "HWIO", "NHWC")
_PANEL = 16  # the channels that the C++ kernels take at once
_WIDEST_POINTWISE = 256

Padding = str | Sequence[tuple[int, int]]


def any_conv(x: Array, kernel: Array, strides: Sequence[int], padding: Padding, **options: PyTree) -> Array:
    """For any convolution of Flax's. It goes to the C++ kernels if they can serve it, and else to XLA."""

    def plain(x: Array, kernel: Array) -> Array:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)

    if not (native.applies(x, kernel) and _is_ordinary(x, kernel, strides, options)):
        return plain(x, kernel)
    output = jax.eval_shape(plain, x, kernel)  # also raises XLA's own errors
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:3], kernel.shape[:2], strides, padding)
    (top, bottom), (left, right) = padding
    if min(top, bottom, left, right) < 0 or not output.size or output.dtype != x.dtype:
        return plain(x, kernel)
    geometry = native.Geometry((x.shape, kernel.shape, output.shape), int(strides[0]), int(top), int(left))
    return native.conv(*_varying_alike(x, kernel), geometry)


def _is_ordinary(x: Array, kernel: Array, strides: Sequence[int], options: PyTree) -> bool:
    """Whether it is over images, with a square kernel and stride, and has no groups and no dilation."""
    is_square = x.ndim == 4 and kernel.shape[0] == kernel.shape[1] and strides[0] == strides[1]
    dilations = [*(options.get("lhs_dilation") or ()), *(options.get("rhs_dilation") or ())]
    factors = [options.get("feature_group_count", 1), *dilations]
    is_sharded = any(axis for a in (x, kernel) for axis in jax.typeof(a).sharding.spec)
    return is_square and set(factors) == {1} and not is_sharded and options.get("out_sharding") is None


def _varying_alike(x: Array, kernel: Array) -> tuple[Array, Array]:
    """Under shard_map, marks each as varying over the other's devices too, as its gradient will."""
    return x + jnp.zeros_like(kernel)[0, 0, 0, 0], kernel + jnp.zeros_like(x)[0, 0, 0, 0]


def centred_conv(
    x: Array, kernel: Array, strides: Sequence[int], padding: Padding, **options: PyTree
) -> Array:
    """For `layers.common.conv`, which pads by half the kernel. This has a fast form without C++ too."""
    size, stride = len(kernel), strides[0]
    suits_chunks = x.size > 0 and size % 2 == 1 and (size <= 3 or stride == 1)
    needs_chunks = switch.enabled() and not native.applies(x, kernel)
    if needs_chunks and suits_chunks and _is_ordinary(x, kernel, strides, options):
        return _conv(*_varying_alike(x, kernel), stride)
    return any_conv(x, kernel, strides, padding, **options)


def pooled_conv(
    x: Array, kernel: Array, strides: Sequence[int], padding: Padding, **options: PyTree
) -> Array:
    """A 3x3 convolution at stride 1, padded alike above and to the left, and then a 2x2 max pool."""
    (top, bottom), (left, right) = (map(int, pair) for pair in padding)
    if native.applies(x, kernel) and not any(width % _PANEL for width in kernel.shape[2:]):
        size = ((x.shape[1] + top + bottom) // 2 - 1, (x.shape[2] + left + right) // 2 - 1)
        return native.pooled_conv(*_varying_alike(x, kernel), top, size)
    is_centred = {top, bottom, left, right} == {1}
    y = (centred_conv if is_centred else any_conv)(x, kernel, strides, padding, **options)
    return lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def pointwise(x: Array, kernel: Array, *arguments: PyTree, **options: PyTree) -> Array:
    """For an `nn.Dense` over many positions, whose gradient XLA's CPU form begins by transposing them."""
    if not (native.applies(x, kernel) and max(kernel.shape) <= _WIDEST_POINTWISE):
        return lax.dot_general(x, kernel, *arguments, **options)
    column = x.reshape(len(x), -1, 1, x.shape[-1])
    return any_conv(column, kernel[None, None], (1, 1), "VALID", dimension_numbers=_LAYOUT).reshape(
        *x.shape[:-1], -1
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _conv(x: Array, kernel: Array, stride: int) -> Array:
    return _forward(x, kernel, stride)[0]


def _forward(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    if _is_tiny(x, kernel):
        y = lax.platform_dependent(
            x, kernel, cpu=partial(_as_product, stride=stride), default=partial(_plain, stride=stride)
        )
    else:
        y = _plain(x, kernel, stride)
    return y, (x, kernel)


def _backward(stride: int, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    on_cpu = partial(_cpu_gradients, stride=stride)
    elsewhere = partial(_xla_gradients, stride=stride)
    return lax.platform_dependent(*saved, grad, cpu=on_cpu, default=elsewhere)


_conv.defvjp(_forward, _backward)


def _plain(x: Array, kernel: Array, stride: int) -> Array:
    border = len(kernel) // 2
    padding = [(border, border), (border, border)]
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=_LAYOUT)


def _is_tiny(x: Array, kernel: Array) -> bool:
    """Given maps smaller than the kernel, XLA swaps the two, and then runs a very slow loop."""
    return min(x.shape[1:3]) < len(kernel) <= 3


def _as_product(x: Array, kernel: Array, stride: int) -> Array:
    return _patches(x, len(kernel), stride) @ kernel.reshape(-1, kernel.shape[-1])


def _patches(x: Array, size: int, stride: int) -> Array:
    """Each output pixel's window, laid along the channels."""
    _, height, width, _ = x.shape
    border = size // 2
    padded = jnp.pad(x, [(0, 0), (border, border), (border, border), (0, 0)])
    shifted = [
        padded[:, row : row + height : stride, column : column + width : stride]
        for row, column in product(range(size), repeat=2)
    ]
    return jnp.concatenate(shifted, -1)


def _xla_gradients(x: Array, kernel: Array, grad: Array, stride: int) -> tuple[Array, Array]:
    _, pull_back = jax.vjp(partial(_plain, stride=stride), x, kernel)
    return pull_back(grad)


def _cpu_gradients(x: Array, kernel: Array, grad: Array, stride: int) -> tuple[Array, Array]:
    if _is_tiny(x, kernel):
        _, pull_back = jax.vjp(partial(_as_product, stride=stride), x, kernel)
        return pull_back(grad)
    if len(kernel) == 3 and stride == 2:
        x_grad = _strided_input_gradient(x, kernel, grad)
    else:
        (x_grad,) = jax.vjp(lambda x: _plain(x, kernel, stride), x)[1](grad)
    batch, rows, columns, _ = grad.shape
    chunk_size = largest_divisor(batch, _PIXELS_PER_CHUNK // (rows * columns))
    # Chunks are sliced inside the loops: given a reshaped x, XLA computes x a second time.
    if stride == 1:
        kernel_grad = _dense_kernel_gradient(x, grad, len(kernel), chunk_size)
    else:
        kernel_grad = _strided_kernel_gradient(x, grad, len(kernel), stride, chunk_size)
    return x_grad, kernel_grad.astype(kernel.dtype)


def _strided_input_gradient(x: Array, kernel: Array, grad: Array) -> Array:
    """For a 3x3 kernel at stride 2, one dense 2x2 convolution gives the four pixels of each output cell."""
    batch, height, width, channels = x.shape
    _, rows, columns, features = grad.shape

    # Pad the kernel to 4x4, and split each spatial axis into a neighbouring cell and a pixel in the cell.
    taps = jnp.pad(kernel, [(1, 0), (1, 0), (0, 0), (0, 0)]).reshape(2, 2, 2, 2, channels, features)
    flipped = taps[::-1, :, ::-1]
    cell_kernel = flipped.transpose(0, 2, 5, 1, 3, 4).reshape(2, 2, features, -1)
    cells = lax.conv_general_dilated(grad, cell_kernel, (1, 1), [(0, 1), (0, 1)], dimension_numbers=_LAYOUT)

    # Each cell's four pixels lie along the channels. Move them to their places in the image.
    pixels = cells.reshape(batch, rows, columns, 2, 2 * channels).swapaxes(2, 3)
    return pixels.reshape(batch, 2 * rows, 2 * columns, channels)[:, :height, :width]


def _strided_kernel_gradient(x: Array, grad: Array, size: int, stride: int, chunk_size: int) -> Array:
    def chunk_gradient(first_image: Array) -> Array:
        x_chunk = lax.dynamic_slice_in_dim(x, first_image, chunk_size)
        grad_chunk = lax.dynamic_slice_in_dim(grad, first_image, chunk_size)
        return _contract_pixels(_patches(x_chunk, size, stride), grad_chunk)

    by_chunk = lax.map(chunk_gradient, jnp.arange(0, len(x), chunk_size))
    return by_chunk.sum(0).reshape(size, size, x.shape[-1], -1)


def _dense_kernel_gradient(x: Array, grad: Array, size: int, chunk_size: int) -> Array:
    """Shifting x by rows and the gradient by columns takes 2 * size copies, where patches take size ** 2."""
    shifts = range(-(size // 2), size // 2 + 1)

    def empty_buffer(like: Array) -> Array:
        return jnp.tile(jnp.zeros_like(like)[:chunk_size], (1, 1, 1, size))

    def add_chunk(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, x_buffer, grad_buffer = carry
        x_buffer = _write_shifts(x_buffer, x, index * chunk_size, axis=1, shifts=shifts)
        grad_buffer = _write_shifts(grad_buffer, grad, index * chunk_size, axis=2, shifts=shifts[::-1])
        return total + _contract_pixels(x_buffer, grad_buffer), x_buffer, grad_buffer

    x_buffer = empty_buffer(x)
    grad_buffer = empty_buffer(grad)
    total = jnp.zeros_like(_contract_pixels(x_buffer, grad_buffer))
    total, _, _ = lax.fori_loop(0, len(x) // chunk_size, add_chunk, (total, x_buffer, grad_buffer))
    return total.reshape(size, x.shape[-1], size, -1).transpose(0, 2, 1, 3)


def _write_shifts(buffer: Array, x: Array, first_image: Array, axis: int, shifts: range) -> Array:
    """Copies a chunk of x once for each shift along `axis`, side by side. The borders keep their zeros."""
    channels = x.shape[-1]
    for slot, shift in enumerate(shifts):
        overlap = x.shape[axis] - abs(shift)
        if overlap <= 0:
            continue
        source: list[Array | int] = [first_image, 0, 0, 0]
        source[axis] = max(shift, 0)
        target = [0, 0, 0, slot * channels]
        target[axis] = max(-shift, 0)
        sizes = [len(buffer), *x.shape[1:]]
        sizes[axis] = overlap
        buffer = lax.dynamic_update_slice(buffer, lax.dynamic_slice(x, source, sizes), target)
    return buffer


def _contract_pixels(a: Array, b: Array) -> Array:
    """Sums, over all pixels, the product of each channel of `a` with each channel of `b`."""
    a = a.reshape(-1, a.shape[-1])
    b = b.reshape(-1, b.shape[-1])
    over_first_axes = (((0,), (0,)), ((), ()))
    return lax.dot_general(a, b, over_first_axes, preferred_element_type=wide_type(a))
