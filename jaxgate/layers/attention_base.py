"""What every attention layer shares: the residual connection and the attention-off controls."""

from typing import Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer

from jaxgate.layers.common import check_choice, he_normal

Residual = Literal["none", "plain", "weighted"]
Control = Literal["identity", "uniform"]


class AttentionBase(nn.Module, kw_only=True):
    """Wraps a branch F over NHWC images.

    Attributes:
      residual: "none" gives F(x), "plain" x + F(x), and "weighted" x + w F(x), where the scalar
        parameter `residual_weight` starts at 0.
      control: switches the attention off and keeps the rest. See each layer for its meaning.
      dtype: the type to compute in. Parameters stay float32.
      kernel_init: the initializer of every kernel.
    """

    residual: Residual = "weighted"
    control: Control | None = None
    dtype: Dtype | None = None
    kernel_init: Initializer = he_normal

    @nn.nowrap
    def branch(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    @nn.nowrap
    def dense(self, features: int, name: str, use_bias: bool = True) -> nn.Dense:
        return nn.Dense(features, use_bias, self.dtype, kernel_init=self.kernel_init, name=name)

    @nn.nowrap
    def gated(self, x: jax.Array, logits: jax.Array, name: str) -> jax.Array:
        """x times sigmoid(logits), or under the uniform control times each image's mean gate."""
        gate = nn.sigmoid(logits)
        if self.control == "uniform":
            gate = jnp.broadcast_to(gate.mean((1, 2, 3), keepdims=True), gate.shape)
        self.sow("intermediates", name, gate)
        return x.astype(gate.dtype) * gate

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps [batch, height, width, channels] to the same shape."""
        chex.assert_rank(x, 4)
        check_choice("residual", self.residual, ("none", "plain", "weighted"))
        check_choice("control", self.control, (None, "identity", "uniform"))
        x = jnp.asarray(x, self.dtype)
        y = self.branch(x)
        chex.assert_equal_shape([x, y])
        if self.residual == "weighted":
            weight = self.param("residual_weight", nn.initializers.zeros, (), jnp.float32)
            self.sow("intermediates", "attention_weight", weight)
            y = weight.astype(y.dtype) * y
        return y if self.residual == "none" else x.astype(y.dtype) + y
