"""The scale and bias that end every norm layer, named and typed as Flax names and types them."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from flax.typing import Axes, Dtype
from jaxtyping import Array, Float

from jaxgate.layers.moments import Reduced, at_least_float32


class Features(NamedTuple):
    """Where the features lie in an input of a given shape.

    Attributes:
      axes: The feature axes, counted from the front and in order.
      input_shape: The shape of the whole input.
    """

    axes: tuple[int, ...]
    input_shape: tuple[int, ...]

    @classmethod
    def of(cls, x: Float[Array, "..."], axes: Axes) -> "Features":
        """Finds the features of an input.

        Args:
          x: The input.
          axes: The feature axis, or several. Negative axes count from the end.

        Returns:
          The features' place in `x`.

        Raises:
          ValueError: The input has no such axis.
        """
        listed = [axes] if isinstance(axes, int) else list(axes)
        if not all(-x.ndim <= axis < x.ndim for axis in listed):
            raise ValueError(f"axis {axes} is out of range for an input of shape {x.shape}")
        from_front = {axis % x.ndim for axis in listed}
        return cls(tuple(sorted(from_front)), x.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a variable that has one value for each feature."""
        return tuple(self.input_shape[axis] for axis in self.axes)

    @property
    def other_axes(self) -> tuple[int, ...]:
        """The batch axis and the spatial axes, in order."""
        return tuple(axis for axis in range(len(self.input_shape)) if axis not in self.axes)

    def expand(self, per_feature: Float[Array, "*features"]) -> Reduced:
        """Makes a variable broadcast against the input.

        Args:
          per_feature: One value for each feature.

        Returns:
          The same values with the input's rank, in at least float32.
        """
        return jnp.expand_dims(at_least_float32(per_feature), self.other_axes)


def scale_and_bias(
    norm: nn.BatchNorm | nn.GroupNorm | nn.LayerNorm, x: Float[Array, "..."], features: Features
) -> tuple[Reduced, Reduced, Dtype]:
    """Declares a norm layer's parameters `scale` and `bias`. Call it from the layer's compact method.

    Args:
      norm: The layer.
      x: Its input.
      features: Where the features lie in `x`.

    Returns:
      The scale, the bias, and the type of the layer's output. A scale that the layer does not use is 1,
      and a bias that it does not use is 0.
    """
    scale = jnp.ones(features.shape)
    bias = jnp.zeros(features.shape)
    declared = []
    if norm.use_scale:
        scale = norm.param("scale", norm.scale_init, features.shape, norm.param_dtype)
        declared.append(scale)
    if norm.use_bias:
        bias = norm.param("bias", norm.bias_init, features.shape, norm.param_dtype)
        declared.append(bias)
    output_dtype = canonicalize_dtype(x, *declared, dtype=norm.dtype)
    return features.expand(scale), features.expand(bias), output_dtype
