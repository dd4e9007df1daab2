"""What every attention layer shares: the residual connection and the attention-off controls."""

from typing import Literal, get_args

import chex
import flax.linen as nn
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jaxtyping import Array, Float

from jaxgate.layers.common import FeatureMaps, check_choice, he_normal

Residual = Literal["none", "plain", "weighted"]
Control = Literal["identity", "uniform"]


class AttentionBase(nn.Module, kw_only=True):
    """Joins a branch F to its input. A subclass defines F in `branch`.

    Attributes:
      residual: "none" gives F(x), "plain" gives x + F(x), and "weighted" gives x + w F(x), where the
        scalar parameter `residual_weight` starts at 0.
      control: Switches the attention off and keeps the rest. Each layer says what its controls mean.
      dtype: The type to compute in. Parameters stay float32.
      kernel_init: The initializer of every kernel.
    """

    residual: Residual = "weighted"
    control: Control | None = None
    dtype: Dtype | None = None
    kernel_init: Initializer = he_normal

    @nn.nowrap
    def branch(self, x: FeatureMaps) -> FeatureMaps:
        """Computes F. It runs inside the compact `__call__`, so it may make layers and parameters.

        Args:
          x: The layer's input.

        Returns:
          F(x), in the shape of `x`.
        """
        raise NotImplementedError

    @nn.nowrap
    def dense(self, features: int, name: str, use_bias: bool = True) -> nn.Dense:
        """Makes a dense layer for `branch` to use. On images it acts as a 1x1 convolution.

        Args:
          features: The number of output channels.
          name: The new layer's name.
          use_bias: Whether it adds a bias.

        Returns:
          A layer with this one's `dtype` and `kernel_init`.
        """
        return nn.Dense(features, use_bias, self.dtype, kernel_init=self.kernel_init, name=name)

    @nn.nowrap
    def gated(
        self, x: FeatureMaps, logits: Float[Array, " batch #height #width #channels"], name: str
    ) -> FeatureMaps:
        """Applies a sigmoid gate, and records it for the probes.

        Args:
          x: What to gate.
          logits: The gate before the sigmoid.
          name: The gate's name in the collection "intermediates".

        Returns:
          x times the gate. Under the uniform control, it is x times each image's mean gate.
        """
        gate = nn.sigmoid(logits)
        if self.control == "uniform":
            gate = jnp.broadcast_to(gate.mean((1, 2, 3), keepdims=True), gate.shape)
        self.sow("intermediates", name, gate)
        return x.astype(gate.dtype) * gate

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        """Applies the layer, which acts alike in training and in evaluation.

        Args:
          x: A batch of feature maps, with the channels last.

        Returns:
          Feature maps of the same shape.
        """
        chex.assert_rank(x, 4)
        check_choice("residual", self.residual, get_args(Residual))
        check_choice("control", self.control, (None, *get_args(Control)))
        x = jnp.asarray(x, self.dtype)
        y = self.branch(x)
        chex.assert_equal_shape([x, y])
        if self.residual == "none":
            return y
        if self.residual == "weighted":
            weight = self.param("residual_weight", nn.initializers.zeros, (), jnp.float32)
            self.sow("intermediates", "attention_weight", weight)
            y = weight.astype(y.dtype) * y
        return x.astype(y.dtype) + y
