"""IEBN's gate on norms that have no batch noise to regulate."""

import dataclasses
from typing import cast

import chex
import flax.linen as nn
import jax.numpy as jnp
from flax.typing import Axes, Dtype
from jaxtyping import Array, Bool, Float

from jaxgate.layers.affine import Features, scale_and_bias
from jaxgate.layers.gate import InstanceGate
from jaxgate.layers.moments import at_least_float32, example_mean, full_mask


class GatedGroupNorm(InstanceGate, nn.GroupNorm):
    """Group norm (Wu and He, arXiv 1803.08494) with IEBN's gate (Liang et al., arXiv 1908.04008).

        gate = sigmoid(gate_scale * m + gate_bias)
        y    = group_normalised(x) * scale * gate + bias

    Here m is each example's mean over its spatial axes, before it is normalised. Group norm has no batch
    noise, so this layer tests whether the gate helps for another reason. It has the fields of
    `flax.linen.GroupNorm` and of `InstanceGate`.

    Flax's default of 32 groups must divide the channels, so a narrow layer needs `num_groups`. The gate
    starts at 0.269, and shrinks the output by that factor. `use_fast_variance` has no effect.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jax.random.normal(jax.random.key(0), (2, 4, 4, 8))
      >>> y, variables = GatedGroupNorm(num_groups=2).init_with_output(jax.random.key(1), x)
      >>> round(float(y.std()), 3)
      0.269
    """

    @nn.compact
    def __call__(
        self, x: Float[Array, " batch *shape"], *, mask: Bool[Array, "..."] | None = None
    ) -> Float[Array, " batch *shape"]:
        """Normalises and gates each example.

        Args:
          x: The batch, with the channels last.
          mask: True for the entries that count towards the statistics and the gate. It broadcasts to `x`.

        Returns:
          An array of the same shape.
        """
        return _normalise_and_gate(self, nn.GroupNorm, x, feature_axes=-1, mask=mask)


class GatedLayerNorm(InstanceGate, nn.LayerNorm):
    """Layer norm (Ba et al., arXiv 1607.06450) with IEBN's gate (Liang et al., arXiv 1908.04008).

        gate = sigmoid(gate_scale * m + gate_bias)
        y    = layer_normalised(x) * scale * gate + bias

    Here m is each example's mean over all axes but the batch and the features, before it is normalised.
    The layer has the fields of `flax.linen.LayerNorm` and of `InstanceGate`.

    On a sequence, m is the mean over all positions, so each output depends on later inputs. The gate
    starts at 0.269, and shrinks the output by that factor. `use_fast_variance` has no effect.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jax.random.normal(jax.random.key(0), (2, 10, 8))
      >>> y, variables = GatedLayerNorm().init_with_output(jax.random.key(1), x)
      >>> round(float(y.std()), 3)
      0.269
    """

    @nn.compact
    def __call__(
        self, x: Float[Array, " batch *shape"], *, mask: Bool[Array, "..."] | None = None
    ) -> Float[Array, " batch *shape"]:
        """Normalises and gates each example.

        Args:
          x: The batch.
          mask: True for the entries that count towards the statistics and the gate. It broadcasts to `x`.

        Returns:
          An array of the same shape.
        """
        return _normalise_and_gate(self, nn.LayerNorm, x, feature_axes=self.feature_axes, mask=mask)


def _normalise_and_gate(
    layer: GatedGroupNorm | GatedLayerNorm,
    flax_norm: type[nn.Module],
    x: Array,
    feature_axes: Axes,
    mask: Array | None,
) -> Array:
    chex.assert_scalar_positive(x.ndim - 1)
    features = Features.of(x, feature_axes)
    spatial_axes = features.other_axes[1:]
    scale, bias, dtype = scale_and_bias(layer, x, features)
    x = at_least_float32(x)
    mask = full_mask(mask, x)
    scale, bias = layer.modulate(scale, bias, lambda: example_mean(x, spatial_axes, mask), features)
    normalised = cast(Array, _bare_norm(layer, flax_norm, x.dtype).apply({}, x, mask=mask))
    return jnp.asarray(normalised * scale + bias, dtype)


def _bare_norm(layer: nn.Module, flax_norm: type[nn.Module], dtype: Dtype) -> nn.Module:
    """Flax's own norm with the layer's settings, but with no parameters and no place in the model."""
    settings = {field.name: getattr(layer, field.name) for field in dataclasses.fields(flax_norm)}
    settings.update(use_scale=False, use_bias=False, use_fast_variance=False, dtype=dtype)
    settings.update(parent=None, name=None)
    if layer.is_initializing():
        settings["axis_name"] = None  # no mapped axis is bound during init
    return flax_norm(**settings)
