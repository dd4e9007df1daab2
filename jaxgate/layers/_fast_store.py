"""Identities that make XLA store a value on CPU, which `optimization_barrier` does not.

Left alone, XLA recomputes the chain of earlier blocks inside each block's loop, in both directions.
"""

import jax
from jax import lax

from jaxgate.layers import _fast


def stored(x: jax.Array) -> jax.Array:
    """Has no derivative, so it is for use inside a backward pass."""
    result = jax.ShapeDtypeStruct(x.shape, x.dtype)
    call = jax.ffi.ffi_call(
        "jaxgate_identity", result, vmap_method="expand_dims", input_output_aliases={0: 0}
    )
    return lax.platform_dependent(x, cpu=call, default=lambda x: x)


_value = jax.custom_vjp(stored)
_value.defvjp(lambda x: (stored(x), None), lambda _, grad: (grad,))
_gradient = jax.custom_vjp(lambda x: x)
_gradient.defvjp(lambda x: (x, None), lambda _, grad: (stored(grad),))


def store_value(x: jax.Array) -> jax.Array:
    return _value(x) if _fast.native_applies(x) else x


def store_gradient(x: jax.Array) -> jax.Array:
    return _gradient(x) if _fast.native_applies(x) else x
