"""Calls to the C++ kernels in `cpp/`, with their gradients. They exist for CPUs only."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxgate._kernels import switch

Batch: TypeAlias = Float[Array, "batch *pixels channels"]
PerExample: TypeAlias = Float[Array, "batch *ones channels"]
"""One value for each example and channel, with the axes of the pixels kept at size 1."""


def applies(*arrays: Array) -> bool:
    """Whether the kernels are on, float32 is wide enough for every operand, and none is empty."""
    return switch.native() and all(a.size and a.dtype in (jnp.float32, jnp.bfloat16) for a in arrays)


def _result_type(like: Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    """Under shard_map, a result varies over the same devices as its argument."""
    kind = jax.typeof(like)
    whole = NamedSharding(kind.sharding.mesh, PartitionSpec())
    return jax.ShapeDtypeStruct(shape, dtype, sharding=whole, manual_axis_type=kind.manual_axis_type)


def call(name: str, shapes: Sequence[tuple[int, ...]], *arrays: Array, **options: int) -> Sequence[Array]:
    """Calls a kernel of `cpp/kernels.cc`, which computes in float32 and gives one result for each shape."""
    results = [_result_type(arrays[0], shape, jnp.float32) for shape in shapes]
    kernel = jax.ffi.ffi_call(f"jaxgate_{name}", results, vmap_method="sequential")
    operands = [a.astype(jnp.float32) for a in arrays]
    return kernel(*operands, **options)


class Geometry(NamedTuple):
    """A convolution with a square kernel. The padding below and to the right follows from the shapes."""

    shapes: tuple[tuple[int, ...], ...]  # of the input, the kernel and the output
    stride: int
    top: int
    left: int


# A convolution ties three arrays together, and each kernel gives one of them from the other two, in which
# it is linear. So the three are each other's derivatives, to any order and in forward mode too. A
# `custom_vjp` would break a user's model that differentiates within itself.
_CONV_KERNELS = ("conv_input_gradient", "conv_kernel_gradient", "conv")
_conv_p = Primitive("jaxgate_conv")


def conv(x: Array, kernel: Array, geometry: Geometry) -> Float[Array, "batch rows columns features"]:
    """Convolves NHWC images with an HWIO kernel."""
    y = _conv_p.bind(x.astype(jnp.float32), kernel.astype(jnp.float32), wanted=2, geometry=geometry)
    return y.astype(x.dtype)


def _call_conv(first: Array, second: Array, *, wanted: int, geometry: Geometry) -> Array:
    shapes, stride, top, left = geometry
    return call(_CONV_KERNELS[wanted], [shapes[wanted]], first, second, stride=stride, top=top, left=left)[0]


def _conv_type(first: ShapedArray, second: ShapedArray, *, wanted: int, geometry: Geometry) -> ShapedArray:
    return first.update(shape=geometry.shapes[wanted], weak_type=False)


def _transpose_conv(
    side: int, grad: Array, first: Array, second: Array, *, wanted: int, geometry: Geometry
) -> Array:
    """The gradient of operand `side`. The three arrays are put in order, and that one is left out."""
    arrays = [first, second]
    arrays.insert(wanted, grad)
    unknown = side + (side >= wanted)
    del arrays[unknown]
    return _conv_p.bind(*arrays, wanted=unknown, geometry=geometry)


def _map_conv(
    arrays: Sequence[Array], axes: Sequence[int | None], *, wanted: int, geometry: Geometry
) -> tuple[Array, int]:
    """With one kernel for all, the mapped axis joins the batch. Otherwise its entries take turns."""
    mapped = [
        None if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True)
    ]
    kernel_side = wanted // 2
    if wanted != 1 and mapped[kernel_side] is None and (images := mapped[1 - kernel_side]) is not None:
        (x_shape, kernel_shape, y_shape), count = geometry.shapes, len(images) * images.shape[1]
        joined = geometry._replace(shapes=((count, *x_shape[1:]), kernel_shape, (count, *y_shape[1:])))
        operands = [
            a if axis is None else lax.collapse(images, 0, 2) for a, axis in zip(arrays, axes, strict=True)
        ]
        result = _conv_p.bind(*operands, wanted=wanted, geometry=joined)
        return result.reshape(len(images), *geometry.shapes[wanted]), 0

    def one(slices: list[Array | None]) -> Array:
        operands = (a if part is None else part for a, part in zip(arrays, slices, strict=True))
        return _conv_p.bind(*operands, wanted=wanted, geometry=geometry)

    return lax.map(one, mapped), 0


_conv_p.def_impl(jax.jit(_call_conv, static_argnames=("wanted", "geometry")))
_conv_p.def_abstract_eval(_conv_type)
ad.defbilinear(_conv_p, partial(_transpose_conv, 0), partial(_transpose_conv, 1))
batching.primitive_batchers[_conv_p] = _map_conv
mlir.register_lowering(_conv_p, mlir.lower_fun(_call_conv, multiple_results=False))


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def pooled_conv(x: Array, kernel: Array, border: int, pooled_size: tuple[int, ...]) -> Array:
    """A 3x3 convolution and a 2x2 max pool, as `cpp/pooled.h` has them. Widths are multiples of 16."""
    return _pooled_forward(x, kernel, border, pooled_size)[0]


def _pooled_forward(
    x: Array, kernel: Array, border: int, pooled_size: tuple[int, ...]
) -> tuple[Array, tuple[Array, ...]]:
    y, winners = call("pooled_conv", [(len(x), *pooled_size, kernel.shape[-1])] * 2, x, kernel, border=border)
    return y.astype(x.dtype), (x, kernel, winners)


def _pooled_backward(
    border: int, pooled_size: tuple[int, ...], saved: tuple[Array, ...], grad: Array
) -> tuple[Array, Array]:
    x, kernel, winners = saved
    batch, rows, columns, features = grad.shape
    (full,) = call("unpool", [(batch, 2 * rows, 2 * columns, features)], grad, winners)
    x_grad = _call_conv(kernel, full, wanted=0, geometry=Geometry((x.shape,), 1, border, border))
    features_first = (features, *kernel.shape[:-1])
    (by_feature,) = call("pooled_conv_kernel_gradient", [features_first], x, grad, winners, border=border)
    return x_grad.astype(x.dtype), jnp.moveaxis(by_feature, 0, -1).astype(kernel.dtype)


pooled_conv.defvjp(_pooled_forward, _pooled_backward)


def attend(query: Array, key: Array, value: Array) -> Float[Array, "batch heads positions size"]:
    """Computes softmax(Q K^T) V without storing the scores."""
    # The kernel takes the heads side by side, as a projection leaves them, so XLA cancels these swaps.
    side_by_side = [a.swapaxes(1, 2).astype(jnp.float32) for a in (query, key, value)]
    return _attention(*side_by_side).astype(value.dtype).swapaxes(1, 2)


@jax.custom_vjp
def _attention(query: Array, key: Array, value: Array) -> Array:
    return _attention_forward(query, key, value)[0]


def _attention_forward(query: Array, key: Array, value: Array) -> tuple[Array, tuple[Array, ...]]:
    batch, positions, heads, _ = query.shape
    output, log_total = call("attention", [query.shape, (batch, heads, positions)], query, key, value)
    return output, (query, key, value, output, log_total)


def _attention_backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array, ...]:
    return tuple(call("attention_gradients", [grad.shape] * 3, *saved, grad))


_attention.defvjp(_attention_forward, _attention_backward)


def stored(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Makes XLA write an array to memory. On a CPU, XLA fuses even through `optimization_barrier`.

    Left alone, XLA recomputes the chain of earlier blocks inside each block's loop, in both directions.
    """
    identity = jax.ffi.ffi_call(
        "jaxgate_identity",
        _result_type(x, x.shape, x.dtype),
        vmap_method="expand_dims",
        input_output_aliases={0: 0},  # the result is the argument's own memory, so nothing is copied
    )
    return identity(x)


_store_value = jax.custom_vjp(stored)
_store_value.defvjp(fwd=lambda x: (stored(x), None), bwd=lambda _, grad: (grad,))

_store_gradient = jax.custom_vjp(lambda x: x)
_store_gradient.defvjp(fwd=lambda x: (x, None), bwd=lambda _, grad: (stored(grad),))


def store_value(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Keeps XLA from recomputing an array in the forward pass, where the C++ kernels apply."""
    return _store_value(x) if applies(x) else x


def store_gradient(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Keeps XLA from recomputing an array's gradient in the backward pass, where the C++ kernels apply."""
    return _store_gradient(x) if applies(x) else x


def example_sums(x: Batch) -> tuple[PerExample, PerExample, PerExample]:
    """A constant near each example's mean, and the sums of x - centre and of its square."""
    centre, first, second = _sums(x)
    return lax.stop_gradient(centre), first, second


def _call_per_example(name: str, x: Array, *others: Array, results: int) -> tuple[Array, ...]:
    """Calls a kernel that sees the pixels as one axis, and gives results for each example and channel."""
    batch, *pixels, channels = x.shape
    result_shape = (batch, *[1] * len(pixels), channels)
    flattened = [a.reshape(batch, -1, channels) for a in (x, *others)]
    return tuple(call(name, [result_shape] * results, *flattened))


@jax.custom_vjp
def _sums(x: Array) -> tuple[Array, ...]:
    return _sums_forward(x)[0]


def _sums_forward(x: Array) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
    centre, first, second = _call_per_example("moments", x, results=3)
    return (centre, first, second), (x, centre)


def _sums_backward(saved: tuple[Array, Array], grads: tuple[Array, ...]) -> tuple[Array]:
    x, centre = saved
    _, first_grad, second_grad = grads
    return (first_grad + 2 * second_grad * (x - centre),)


_sums.defvjp(_sums_forward, _sums_backward)


@jax.custom_vjp
def normalise(x: Batch, shift: PerExample, multiplier: PerExample, bias: PerExample) -> Batch:
    """(x - shift) * multiplier + bias, with a gradient that reads x once. `shift` gets no gradient."""
    return _normalise_forward(x, shift, multiplier, bias)[0]


def _normalise_forward(
    x: Array, shift: Array, multiplier: Array, bias: Array
) -> tuple[Array, tuple[Array, ...]]:
    return (x - shift) * multiplier + bias, (x, shift, multiplier)


def _normalise_backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array, None, Array, Array]:
    x, shift, multiplier = saved
    grad = stored(grad)
    x_grad = grad * multiplier
    multiplier_grad, bias_grad = _call_per_example("affine_gradients", x, shift, grad, results=2)
    return x_grad, None, multiplier_grad, bias_grad


normalise.defvjp(_normalise_forward, _normalise_backward)
