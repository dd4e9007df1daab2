"""The cheap rivals of self-attention, which scale each channel: SE, ECA, SRM, CBAM and LayerScale."""

import dataclasses
import math
from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype, Initializer
from jaxtyping import Array, Bool

from jaxgate.layers.attention_base import AttentionBase, Residual
from jaxgate.layers.batch_norm import BatchNorm
from jaxgate.layers.common import (
    Kept,
    Positions,
    conv,
    largest,
    position_mask,
    spatial_axes,
    torch_uniform,
    unpartitioned,
    zero_masked,
)
from jaxgate.layers.moments import at_least_float32, example_mean


def _hidden_width(channels: int, reduction: int) -> int:
    if reduction < 1:
        raise ValueError(f"reduction must be at least 1; got {reduction}")
    return max(1, channels // reduction)


class SqueezeExcite(AttentionBase):
    """Scales each channel by a gate that reads the whole example (Hu et al., arXiv 1709.01507).

        y = x * sigmoid(expand(relu(reduce(mean over positions of x))))

    `reduce` and `expand` are dense layers with bias. With `control="identity"` the gate is 1, and with
    "uniform" all channels get the example's mean gate. `AttentionBase` lists the other fields.

    The layer does not start as the identity, so use `residual="weighted"` to add it to a trained network.
    With fewer than 32 channels, the default reduction leaves a single hidden unit. The gate reads every
    position, so the layer is not causal.

    Attributes:
      reduction: The hidden width is channels // reduction, and at least 1.
      residual: As in `AttentionBase`, but "none" by default.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jnp.ones((2, 8, 8, 16))
      >>> y, variables = SqueezeExcite(reduction=4).init_with_output(jax.random.key(0), x)
      >>> y.shape
      (2, 8, 8, 16)
      >>> variables["params"]["reduce"]["kernel"].shape
      (16, 4)
    """

    reduction: int = 16
    residual: Residual = dataclasses.field(default="none", kw_only=True)

    @nn.nowrap
    def branch(self, x: Positions, mask: Kept | None = None) -> Positions:
        """Returns F(x), which is `x` with each channel gated."""
        channels = x.shape[-1]
        width = _hidden_width(channels, self.reduction)
        if self.control == "identity":
            return x
        pooled = example_mean(x, spatial_axes(x), mask)
        hidden = nn.relu(self.dense(width, "reduce")(pooled))
        logits = self.dense(channels, "expand")(hidden)
        return self.gated(x, logits, "channel_gate")


class ECA(AttentionBase):
    """Gates each channel by its own mean and those of its neighbours (Wang et al., arXiv 1910.03151).

        y = x * sigmoid(convolution along the channels of (mean over positions of x))

    The convolution has no bias, so the layer has only `kernel_size` parameters. The controls are those of
    `SqueezeExcite`, and `AttentionBase` lists the other fields. The gate reads every position, so the layer
    is not causal.

    Attributes:
      kernel_size: How many channels each gate reads, an odd number. By default it follows the channels, as
        in timm: 3 below 128 channels, 5 below 2048, and then 7.
      residual: As in `AttentionBase`, but "none" by default.
      kernel_init: As in `AttentionBase`, but PyTorch's default.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> y, variables = ECA().init_with_output(jax.random.key(0), jnp.ones((2, 10, 128)))
      >>> variables["params"]["conv"]["kernel"].shape
      (5, 1, 1)
    """

    kernel_size: int | None = None
    residual: Residual = dataclasses.field(default="none", kw_only=True)
    kernel_init: Initializer = dataclasses.field(default=torch_uniform, kw_only=True)

    @nn.nowrap
    def branch(self, x: Positions, mask: Kept | None = None) -> Positions:
        """Returns F(x), which is `x` with each channel gated."""
        usual_size = max(3, int((math.log2(x.shape[-1]) + 1) / 2) // 2 * 2 + 1)
        size = usual_size if self.kernel_size is None else self.kernel_size
        if size < 1 or size % 2 == 0:
            raise ValueError(f"kernel_size must be a positive odd number; got {size}")
        if self.control == "identity":
            return x
        pooled = example_mean(x, spatial_axes(x), mask)
        kernel_init = unpartitioned(self.kernel_init)
        along_channels = conv(1, size, dimensions=1, kernel_init=kernel_init, dtype=self.dtype, name="conv")
        logits = along_channels(pooled.reshape(len(x), -1, 1))
        return self.gated(x, logits.reshape(pooled.shape), "channel_gate")


class SRM(AttentionBase):
    """Gates each channel by its own mean and standard deviation (Lee et al., arXiv 1903.10829).

        z = kernel[0] * mean over positions of x + kernel[1] * sqrt(variance over positions of x + epsilon)
        y = x * sigmoid(batch_norm(z))

    It is IEBN's nearest relative, as neither gate looks at other channels. The variance is biased. The
    controls are those of `SqueezeExcite`, and `AttentionBase` lists the other fields. The gate reads every
    position and has batch statistics, so the layer cannot be causal.

    Attributes:
      use_running_average: As in `BatchNorm`. Give it either here or in the call.
      momentum: The batch norm's momentum.
      epsilon: Added to both variances.
      axis_name: The mapped axis over which devices share the batch statistics.
      residual: As in `AttentionBase`, but "none" by default.
      kernel_init: As in `AttentionBase`, but zeros, so that every gate starts at 1/2.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jnp.ones((2, 8, 8, 16))
      >>> y, variables = SRM().init_with_output(jax.random.key(0), x, use_running_average=False)
      >>> variables["params"]["kernel"].shape, float(y.mean())
      ((2, 16), 0.5)
    """

    use_running_average: bool | None = None
    momentum: float = 0.9
    epsilon: float = 1e-5
    axis_name: str | None = None
    residual: Residual = dataclasses.field(default="none", kw_only=True)
    kernel_init: Initializer = dataclasses.field(default=nn.initializers.zeros, kw_only=True)

    @nn.compact
    def __call__(
        self,
        x: Positions,
        use_running_average: bool | None = None,
        *,
        mask: Bool[Array, " batch *spatial"] | None = None,
    ) -> Positions:
        """Applies the layer. In training, it also updates the collection "batch_stats".

        Args:
          x: A batch with one or more spatial axes, and the channels last.
          use_running_average: True uses the stored statistics, and False the batch's own.
          mask: As in `AttentionBase`. An example that is masked whole adds nothing to the statistics.

        Returns:
          An array of the same shape.
        """
        evaluating = nn.merge_param("use_running_average", self.use_running_average, use_running_average)
        return self._join(partial(self.branch, evaluating=evaluating), x, mask)

    @nn.nowrap
    def branch(self, x: Positions, mask: Kept | None = None, evaluating: bool = False) -> Positions:
        """Returns F(x), which is `x` with each channel gated."""
        if self.control == "identity":
            return x
        axes, wide = spatial_axes(x), at_least_float32(x)
        mean = example_mean(wide, axes, mask)
        deviation = jnp.sqrt(example_mean(jnp.square(wide - mean), axes, mask) + self.epsilon)
        kernel = self.param("kernel", self.kernel_init, (2, x.shape[-1]), jnp.float32)
        mean_weight, deviation_weight = kernel.reshape(2, 1, *mean.shape[1:])
        style = mean_weight * mean + deviation_weight * deviation

        norm = BatchNorm(
            use_running_average=evaluating,
            momentum=self.momentum,
            epsilon=self.epsilon,
            dtype=self.dtype,
            axis_name=self.axis_name,
            name="norm",
        )
        has_data = None if mask is None else mask.any(axes, keepdims=True)
        return self.gated(x, norm(style, mask=has_data), "channel_gate")


class CBAM(AttentionBase):
    """Gates the channels and then the positions (Woo et al., arXiv 1807.06521).

        z    = x * sigmoid(MLP(max over positions of x) + MLP(mean over positions of x))
        F(x) = z * sigmoid(conv7x7([max over channels of z, mean over channels of z]))
        y    = x + F(x)

    The two uses of the MLP share their weights, and have no bias. With `control="identity"` both gates
    are 1, and with "uniform" each is replaced by its mean in the example. `AttentionBase` lists the other
    fields. The convolution is 7 wide along each spatial axis, however many there are. Both gates read later
    positions, so the layer is not causal.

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
    def branch(self, x: Positions, mask: Kept | None = None) -> Positions:
        """Returns F(x), which is `x` after both gates."""
        width = _hidden_width(x.shape[-1], self.reduction)
        if self.control == "identity":
            return x
        row, kept = _in_one_row(x), None if mask is None else _in_one_row(mask)
        pooled = jnp.stack([largest(row, -2, kept), example_mean(row, (-2,), kept)])  # one MLP for both
        hidden = nn.relu(self.dense(width, "reduce", use_bias=False)(pooled))
        x = self.gated(x, self.dense(x.shape[-1], "expand", use_bias=False)(hidden).sum(0), "channel_gate")

        # Masked positions hold 0, so the convolution sees them as it sees its own padding.
        pooled = jnp.concatenate([largest(x, -1), x.mean(-1, keepdims=True)], -1)
        init = unpartitioned(self.kernel_init)
        spatial = conv(
            1, 7, dimensions=x.ndim - 2, use_bias=True, kernel_init=init, dtype=self.dtype, name="spatial"
        )
        return self.gated(x, spatial(pooled), "spatial_gate", mask)


def _in_one_row(x: Array) -> Array:
    """Lays all positions along the last spatial axis, and keeps the rank."""
    other_spatial_axes = (1,) * (x.ndim - 3)
    return x.reshape(len(x), *other_spatial_axes, -1, x.shape[-1])


class LayerScale(nn.Module):
    """Multiplies each channel by a learned number that starts small (Touvron et al., arXiv 2103.17239).

        y = x * scale

    At the end of a residual branch, it makes a new block nearly the identity. It does not read its input as
    a gate does, so it shows how much of a gate's gain comes from starting small. It is causal.

    Attributes:
      init_value: The scale's initial value, or an initializer. The default is timm's. A shallow network may
        need more, such as 0.1.
      dtype: The type to compute in. The scale stays float32.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> y, variables = LayerScale(0.5).init_with_output(jax.random.key(0), jnp.ones((1, 2)))
      >>> y.tolist()
      [[0.5, 0.5]]
    """

    init_value: float | Initializer = 1e-5
    dtype: Dtype | None = None

    @nn.compact
    def __call__(self, x: Positions, *, mask: Bool[Array, " batch *spatial"] | None = None) -> Positions:
        """Scales the channels.

        Args:
          x: A batch with any number of spatial axes, and the channels last.
          mask: True at the positions that hold data. The outputs of the others are 0.

        Returns:
          An array of the same shape.
        """
        initial = self.init_value
        scale_init = initial if callable(initial) else nn.initializers.constant(initial)
        scale = self.param("scale", scale_init, x.shape[-1:], jnp.float32)
        x, scale = promote_dtype(x, scale, dtype=self.dtype)
        return zero_masked(x, position_mask(mask, x)) * jnp.broadcast_to(scale, x.shape)
