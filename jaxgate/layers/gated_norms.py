"""IEBN's gate on norms that have no batch noise to regulate."""

import dataclasses
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgate.layers.affine import Features, scale_and_bias
from jaxgate.layers.gate import InstanceGate
from jaxgate.layers.moments import at_least_float32, example_mean, full_mask


def _gated(layer: Any, plain: type[nn.Module], x: jax.Array, feature_axes: Any, mask: Any) -> jax.Array:
    chex.assert_scalar_positive(x.ndim - 1)
    features = Features.of(x, feature_axes)
    scale, bias, dtype = scale_and_bias(layer, x, features)
    x, mask = at_least_float32(x), full_mask(mask, x)
    fields = {field.name: getattr(layer, field.name) for field in dataclasses.fields(plain)}
    bare = {"use_scale": False, "use_bias": False, "use_fast_variance": False, "dtype": x.dtype}
    normalised = plain(**fields | bare | {"parent": None, "name": None})
    if layer.is_initializing():
        normalised = normalised.clone(axis_name=None)
    scale, bias = layer.modulate(
        scale, bias, lambda: example_mean(x, features.other_axes[1:], mask), features
    )
    return jnp.asarray(normalised.apply({}, x, mask=mask) * scale + bias, dtype)


class GatedGroupNorm(InstanceGate, nn.GroupNorm):
    """`flax.linen.GroupNorm` with an `InstanceGate`."""

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return _gated(self, nn.GroupNorm, x, -1, mask)


class GatedLayerNorm(InstanceGate, nn.LayerNorm):
    """`flax.linen.LayerNorm` with an `InstanceGate`."""

    @nn.compact
    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return _gated(self, nn.LayerNorm, x, self.feature_axes, mask)
