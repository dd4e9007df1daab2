"""The convolutional block attention module (Woo et al., arXiv 1807.06521), as CNNtention uses it."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgate.layers.attention_base import AttentionBase, Residual
from jaxgate.layers.common import FeatureMaps, conv
from jaxgate.layers.squeeze_excite import hidden_width


class CBAM(AttentionBase):
    """Gates the channels and then the pixels (Woo et al., arXiv 1807.06521).

        z    = x * sigmoid(MLP(max over pixels of x) + MLP(mean over pixels of x))
        F(x) = z * sigmoid(conv7x7([max over channels of z, mean over channels of z]))
        y    = x + F(x)

    The two uses of the MLP share their weights, and have no bias. With `control="identity"` both gates
    are 1, and with "uniform" each is replaced by its mean in the image. `AttentionBase` lists the other
    fields.

    The sum x + F(x) follows CNNtention (arXiv 2412.11657); `residual="none"` gives the gating alone.
    Neither starts as the identity, so use `residual="weighted"` to add the layer to a trained network.

    Attributes:
      reduction: The MLP's hidden width is channels // reduction, and at least 1.
      residual: As in `AttentionBase`, but "plain" by default.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jnp.ones((2, 8, 8, 16))
      >>> y, variables = CBAM(reduction=4).init_with_output(jax.random.key(0), x)
      >>> y.shape
      (2, 8, 8, 16)
      >>> variables["params"]["reduce"]["kernel"].shape
      (16, 4)
    """

    reduction: int = 16
    residual: Residual = dataclasses.field(default="plain", kw_only=True)

    @nn.nowrap
    def branch(self, x: FeatureMaps) -> FeatureMaps:
        """Returns F(x), which is `x` after both gates."""
        width = hidden_width(x.shape[-1], self.reduction)
        if self.control == "identity":
            return x
        x = self.gated(x, self._channel_logits(x, width), "channel_gate")
        return self.gated(x, self._spatial_logits(x), "spatial_gate")

    @nn.nowrap
    def _channel_logits(self, x: FeatureMaps, width: int) -> Float[Array, "batch 1 1 channels"]:
        channels = x.shape[-1]
        pixels = x.reshape(len(x), 1, -1, channels)
        # Stacked, so that one call of the MLP serves both.
        pooled = jnp.stack([_largest(pixels, 2), pixels.mean(2, keepdims=True)])
        hidden = nn.relu(self.dense(width, "reduce", use_bias=False)(pooled))
        return self.dense(channels, "expand", use_bias=False)(hidden).sum(0)

    @nn.nowrap
    def _spatial_logits(self, x: FeatureMaps) -> Float[Array, "batch height width 1"]:
        pooled = jnp.concatenate([_largest(x, -1), x.mean(-1, keepdims=True)], -1)
        spatial = conv(1, 7, use_bias=True, kernel_init=self.kernel_init, dtype=self.dtype, name="spatial")
        return spatial(pooled)


def _largest(x: Array, axis: int) -> Array:
    """The maximum along an axis, found by position.

    The gradient of `max` looks for entries equal to the result. XLA may compute x twice and round the
    copies differently, so that none is, and the gradient is 0 / 0.
    """
    return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis)
