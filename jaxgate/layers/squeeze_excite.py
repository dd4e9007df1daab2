"""Squeeze-and-excitation (Hu et al., arXiv 1709.01507)."""

import dataclasses

import flax.linen as nn
import jax

from jaxgate.layers.attention_base import AttentionBase, Residual


def hidden_width(channels: int, reduction: int) -> int:
    if reduction < 1:
        raise ValueError(f"reduction must be at least 1; got {reduction}")
    return max(1, channels // reduction)


class SqueezeExcite(AttentionBase):
    """Scales each channel by sigmoid(MLP(spatial mean)).

    With `control="identity"` the gate is 1; with "uniform" all channels get the image's mean gate.

    Attributes:
      reduction: the hidden width is channels // reduction, and at least 1.
    """

    reduction: int = 16
    residual: Residual = dataclasses.field(default="none", kw_only=True)

    @nn.nowrap
    def branch(self, x: jax.Array) -> jax.Array:
        channels = x.shape[-1]
        width = hidden_width(channels, self.reduction)
        if self.control == "identity":
            return x
        hidden = nn.relu(self.dense(width, "reduce")(x.mean((1, 2), keepdims=True)))
        return self.gated(x, self.dense(channels, "expand")(hidden), "channel_gate")
