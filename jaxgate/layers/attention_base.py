"""What every attention layer shares: the residual connection, the mask and the attention-off controls."""

from collections.abc import Callable
from typing import Literal, get_args

import chex
import flax.linen as nn
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jaxtyping import Array, Bool, Float

from jaxgate.layers.common import Kept, Positions, check_choice, he_normal, position_mask, zero_masked
from jaxgate.layers.moments import example_mean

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
    def branch(self, x: Positions, mask: Kept | None = None) -> Positions:
        """Computes F. It runs inside the compact `__call__`, so it may make layers and parameters.

        Args:
          x: The layer's input, which is 0 at masked positions.
          mask: It is passed only if the layer was given one, so a subclass for images may leave it out.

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
        self, x: Positions, logits: Float[Array, " batch *#shape"], name: str, mask: Kept | None = None
    ) -> Positions:
        """Applies a sigmoid gate, and records it for the probes.

        Args:
          x: What to gate.
          logits: The gate before the sigmoid.
          name: The gate's name in the collection "intermediates".
          mask: The positions that count, for a gate that has a value at each position.

        Returns:
          x times the gate. Under the uniform control, it is x times each example's mean gate.
        """
        gate = nn.sigmoid(logits)
        if self.control == "uniform":
            mean_gate = example_mean(gate, tuple(range(1, gate.ndim)), mask)
            gate = jnp.broadcast_to(mean_gate, gate.shape)
        self.sow("intermediates", name, gate)
        return x.astype(gate.dtype) * gate

    @nn.compact
    def __call__(self, x: Positions, *, mask: Bool[Array, " batch *spatial"] | None = None) -> Positions:
        """Applies the layer, which acts alike in training and in evaluation.

        Args:
          x: A batch with one or more spatial axes, and the channels last.
          mask: True at the positions that hold data. The others reach no output, even if they are NaN, and
            their own outputs are 0.

        Returns:
          An array of the same shape.
        """
        return self._join(self.branch, x, mask)

    @nn.nowrap
    def _join(self, branch: Callable[..., Positions], x: Positions, mask: Array | None) -> Positions:
        if x.ndim < 3:
            raise ValueError(
                f"the input needs a rank of 3 or more, as in [batch, length, channels]; got shape {x.shape}"
            )
        check_choice("residual", self.residual, get_args(Residual))
        check_choice("control", self.control, (None, *get_args(Control)))
        mask = position_mask(mask, x)
        x = zero_masked(jnp.asarray(x, self.dtype), mask)
        y = branch(x) if mask is None else branch(x, mask)
        chex.assert_equal_shape([x, y])
        y = zero_masked(y, mask)
        if self.residual == "none":
            return y
        if self.residual == "weighted":
            weight = self.param("residual_weight", nn.initializers.zeros, (), jnp.float32)
            self.sow("intermediates", "attention_weight", weight)
            y = weight.astype(y.dtype) * y
        return x.astype(y.dtype) + y
