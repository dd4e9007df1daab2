"""Calls to the C++ kernels in `jaxgate/_native`, with their gradients. They exist for CPUs only."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxgate._kernels import switch as _fast


def applies(*arrays: jax.Array) -> bool:
    """The kernels compute in float32, and assume that no axis is empty."""
    return _fast.native() and all(a.size and a.dtype in (jnp.float32, jnp.bfloat16) for a in arrays)


def _result(like: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """Under shard_map, a result varies over the same devices as its argument."""
    kind = jax.typeof(like)
    whole = NamedSharding(kind.sharding.mesh, PartitionSpec())
    return jax.ShapeDtypeStruct(shape, dtype, sharding=whole, manual_axis_type=kind.manual_axis_type)


def call(name: str, shapes: Sequence[tuple[int, ...]], *arrays: jax.Array, **options: Any) -> Any:
    """Returns a result for each shape, in float32."""
    results = [_result(arrays[0], shape, jnp.float32) for shape in shapes]
    kernel = jax.ffi.ffi_call(f"jaxgate_{name}", results, vmap_method="sequential")
    return kernel(*(a.astype(jnp.float32) for a in arrays), **options)


def _conv_forward(x: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, Any]:
    pixels = ((length - len(kernel) % 2) // stride + 1 for length in x.shape[1:3])
    (y,) = call("conv", [(len(x), *pixels, kernel.shape[-1])], x, kernel, stride=stride)
    return y.astype(x.dtype), (x, kernel)


def _conv_backward(stride: int, saved: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    (x_grad,) = call("conv_input_gradient", [x.shape], grad, kernel, stride=stride)
    (kernel_grad,) = call("conv_kernel_gradient", [kernel.shape], x, grad, stride=stride)
    return x_grad.astype(x.dtype), kernel_grad.astype(kernel.dtype)


conv = jax.custom_vjp(lambda x, kernel, stride: _conv_forward(x, kernel, stride)[0], nondiff_argnums=(2,))
conv.defvjp(_conv_forward, _conv_backward)


def _attention_forward(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, Any]:
    output, log_total = call("attention", [query.shape, query.shape[:-1]], query, key, value)
    return output, (query, key, value, output, log_total)


def _attention_backward(saved: Any, grad: jax.Array) -> Any:
    return tuple(call("attention_gradients", [grad.shape] * 3, *saved, grad))


_attention = jax.custom_vjp(lambda query, key, value: _attention_forward(query, key, value)[0])
_attention.defvjp(_attention_forward, _attention_backward)


def attend(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    heads = [a.reshape(-1, *a.shape[2:]).astype(jnp.float32) for a in (query, key, value)]
    return _attention(*heads).reshape(query.shape).astype(value.dtype)


def stored(x: jax.Array) -> jax.Array:
    """An identity that XLA cannot fuse through, as on CPU it does through `optimization_barrier`.

    Left alone, XLA recomputes the chain of earlier blocks inside each block's loop, in both directions.
    """
    result, same_memory = _result(x, x.shape, x.dtype), {0: 0}
    identity = jax.ffi.ffi_call(
        "jaxgate_identity", result, vmap_method="expand_dims", input_output_aliases=same_memory
    )
    return identity(x)


_store_value = jax.custom_vjp(stored)
_store_value.defvjp(lambda x: (stored(x), None), lambda _, grad: (grad,))
_store_gradient = jax.custom_vjp(lambda x: x)
_store_gradient.defvjp(lambda x: (x, None), lambda _, grad: (stored(grad),))


def store_value(x: jax.Array) -> jax.Array:
    return _store_value(x) if applies(x) else x


def store_gradient(x: jax.Array) -> jax.Array:
    return _store_gradient(x) if applies(x) else x
