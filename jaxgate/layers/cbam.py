"""The convolutional block attention module (Woo et al., arXiv 1807.06521), as CNNtention uses it."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgate.layers.attention_base import AttentionBase, Residual
from jaxgate.layers.common import conv
from jaxgate.layers.squeeze_excite import hidden_width


def _largest(x: jax.Array, axis: int) -> jax.Array:
    """The gradient of `max` looks for entries equal to the result. XLA may compute x twice and round the
    copies differently, so that none is, and the gradient is 0 / 0. This goes by position."""
    return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis)


class CBAM(AttentionBase):
    """x + F(x), where F gates the channels and then the pixels.

    With `control="identity"` both gates are 1; with "uniform" each is replaced by its mean in the image.

    Attributes:
      reduction: the channel gate's hidden width is channels // reduction, and at least 1.
    """

    reduction: int = 16
    residual: Residual = dataclasses.field(default="plain", kw_only=True)

    @nn.nowrap
    def branch(self, x: jax.Array) -> jax.Array:
        channels = x.shape[-1]
        width = hidden_width(channels, self.reduction)
        if self.control == "identity":
            return x
        pixels = x.reshape(len(x), 1, -1, channels)
        pooled = jnp.stack([_largest(pixels, 2), pixels.mean(2, keepdims=True)])
        hidden = nn.relu(self.dense(width, "reduce", use_bias=False)(pooled))
        x = self.gated(x, self.dense(channels, "expand", use_bias=False)(hidden).sum(0), "channel_gate")

        summary = jnp.concatenate([_largest(x, -1), x.mean(-1, keepdims=True)], -1)
        spatial = conv(1, 7, use_bias=True, kernel_init=self.kernel_init, dtype=self.dtype, name="spatial")
        return self.gated(x, spatial(summary), "spatial_gate")
