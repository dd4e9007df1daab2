"""The scale and bias that end every norm layer, named and typed as Flax names and types them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype

from jaxgate.layers.moments import at_least_float32


class Features(NamedTuple):
    """Where the features lie in an input of a given shape."""

    axes: tuple[int, ...]
    input_shape: tuple[int, ...]

    @classmethod
    def of(cls, x: jax.Array, axes: Any) -> "Features":
        listed = [axes] if isinstance(axes, int) else list(axes)
        if not all(-x.ndim <= axis < x.ndim for axis in listed):
            raise ValueError(f"axis {axes} is out of range for an input of shape {x.shape}")
        return cls(tuple(sorted({axis % x.ndim for axis in listed})), x.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.input_shape[axis] for axis in self.axes)

    @property
    def other_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.input_shape)) if axis not in self.axes)

    def expand(self, per_feature: jax.Array) -> jax.Array:
        """Gives a per-feature variable the input's rank, in at least float32."""
        return jnp.expand_dims(at_least_float32(per_feature), self.other_axes)


def scale_and_bias(norm: Any, x: jax.Array, features: Features) -> tuple[jax.Array, jax.Array, Any]:
    """Declares `norm`'s affine parameters, and returns them with the output's type."""
    scale, bias, declared = jnp.ones(features.shape), jnp.zeros(features.shape), []
    if norm.use_scale:
        scale = norm.param("scale", norm.scale_init, features.shape, norm.param_dtype)
        declared.append(scale)
    if norm.use_bias:
        bias = norm.param("bias", norm.bias_init, features.shape, norm.param_dtype)
        declared.append(bias)
    return features.expand(scale), features.expand(bias), canonicalize_dtype(x, *declared, dtype=norm.dtype)
