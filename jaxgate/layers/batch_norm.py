"""Flax's batch norm with stable statistics, ghost batches and IEBN's constant-noise experiment."""

from collections.abc import Callable

import chex
import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgate._kernels import native
from jaxgate.layers.common import full_mask, tame_masked
from jaxgate.layers.moments import (
    Features,
    Pool,
    Reduced,
    at_least_float32,
    batch_moments,
    example_mean,
    native_batch_moments,
    scale_and_bias,
)


class BatchNorm(nn.BatchNorm):
    """Batch normalization (Ioffe and Szegedy, arXiv 1502.03167), as a drop-in for `flax.linen.BatchNorm`.

        normalised = (x - mean) / sqrt(var + epsilon)
        y          = (normalised * noise_scale + noise_shift) * scale + bias

    It has Flax's fields, call arguments and variables, and the four fields below.

    Statistics always take two passes in at least float32, whatever `use_fast_variance` says, because
    Flax's one-pass variance is 10% off at a mean of 1e3. As in Flax, the momentum is 0.99 by default and
    the running variance is biased. PyTorch's defaults are equal to a momentum of 0.9, and unbiased.

    Batch statistics cannot be causal. In training they cover every position, so each output depends on later
    inputs. In a model that predicts the next token, use `GatedLayerNorm(causal=True)` or a plain layer norm.

    Attributes:
      stats_group_size: If set, each run of this many consecutive examples is normalised on its own, and
        the running statistics average the groups. Under `axis_name` it must divide each device's batch.
      noise_scale: A constant that multiplies the normalised input.
      noise_shift: A constant that is then added to it.
      batched: Set it to False where `vmap` hides the batch axis, so that the input is one example.
        Otherwise the first axis that is not a feature axis is the batch.

    Examples:
      In groups of two, each pair of examples is normalised apart from the other.

      >>> import jax, jax.numpy as jnp
      >>> x = jnp.array([[0.0], [2.0], [100.0], [300.0]])
      >>> layer = BatchNorm(use_running_average=False, stats_group_size=2)
      >>> variables = layer.init(jax.random.key(0), x)
      >>> y, updated = layer.apply(variables, x, mutable=["batch_stats"])
      >>> y.round().ravel().tolist()
      [-1.0, 1.0, -1.0, 1.0]
    """

    stats_group_size: int | None = None
    noise_scale: float = 1.0
    noise_shift: float = 0.0
    batched: bool = True

    @nn.nowrap
    def modulate(
        self, scale: Reduced, bias: Reduced, own_mean: Callable[[], Reduced], features: Features
    ) -> tuple[Reduced, Reduced]:
        """Lets a subclass make the scale and bias depend on each example's mean. `own_mean` computes it."""
        return scale, bias

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "*shape"],
        use_running_average: bool | None = None,
        *,
        mask: Bool[Array, "..."] | None = None,
    ) -> Float[Array, "*shape"]:
        """Normalises a batch. In training, it also updates the collection "batch_stats".

        Args:
          x: The batch.
          use_running_average: True uses the stored statistics, and False the batch's own. Give it either
            here or as a field.
          mask: True for the entries that count towards the statistics. It has the shape of `x` without the
            features, such as [batch, length], or else broadcasts to `x`. Masked entries reach no other
            output and no statistic, even if they are NaN.

        Returns:
          The normalised batch.
        """
        evaluating = nn.merge_param("use_running_average", self.use_running_average, use_running_average)
        chex.assert_scalar_positive(x.ndim)
        features = Features.of(x, self.axis)
        batch_axes = features.other_axes[:1] if self.batched else ()
        spatial_axes = features.other_axes[len(batch_axes) :]
        mask = full_mask(mask, x, features.axes)

        stored_type = jnp.float32 if self.force_float32_reductions else self.param_dtype
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, features.shape, stored_type)
        running_var = self.variable("batch_stats", "var", jnp.ones, features.shape, stored_type)
        chex.assert_shape([running_mean.value, running_var.value], features.shape)
        scale, bias, dtype = scale_and_bias(self, x, features)
        x = tame_masked(at_least_float32(x), mask)

        if evaluating:
            mean = features.expand(running_mean.value)
            var = features.expand(running_var.value)
            scale, bias = self.modulate(scale, bias, lambda: example_mean(x, spatial_axes, mask), features)
            multiplier, bias = self._fold(var, scale, bias)
            return ((x - mean) * multiplier + bias).astype(dtype)

        pool = Pool(batch_axes, self.stats_group_size, self.axis_name, self.axis_index_groups)
        if self.is_initializing():  # no mapped axis is bound yet, and the example need not fill a group
            pool = Pool(batch_axes)
        channels_last = batch_axes == (0,) and features.axes == (x.ndim - 1,) and x.ndim > 2
        use_native = channels_last and mask is None and native.applies(x)
        moments = native_batch_moments(x, pool) if use_native else batch_moments(x, spatial_axes, pool, mask)
        if not self.is_initializing():
            has_data = None if mask is None else pool.total(mask.sum(spatial_axes, keepdims=True)) > 0
            self._update(running_mean, moments.shift + moments.offset, pool, has_data)
            self._update(running_var, moments.var, pool, has_data)

        scale, bias = self.modulate(scale, bias, lambda: moments.example_mean, features)
        multiplier, bias = self._fold(moments.var, scale, bias)
        bias = bias - moments.offset * multiplier
        if use_native:
            # The kernel wants operands for each example. Under shard_map, these also vary like x.
            zeros = jnp.zeros_like(moments.example_mean)
            return native.normalise(x, moments.shift + zeros, multiplier + zeros, bias + zeros).astype(dtype)
        return ((x - moments.shift) * multiplier + bias).astype(dtype)

    @nn.nowrap
    def _update(
        self, average: nn.Variable[Array], statistic: Reduced, pool: Pool, has_data: Array | None
    ) -> None:
        """Moves a running average towards the batch's statistic, leaving out groups that are masked whole."""
        before = average.value

        def over_groups(values: Array) -> Array:
            return pool.average_groups(values).reshape(before.shape).astype(before.dtype)

        latest = over_groups(statistic)
        if has_data is not None:
            # An empty group's statistic is 0, which would pull the average down.
            share = over_groups(has_data.astype(statistic.dtype))
            latest = jnp.where(share > 0, latest / jnp.where(share > 0, share, 1), before)
        average.value = self.momentum * before + (1 - self.momentum) * latest

    @nn.nowrap
    def _fold(self, var: Reduced, scale: Reduced, bias: Reduced) -> tuple[Reduced, Reduced]:
        """Folds the variance and the noise into one multiplier and one bias, so the image is read once."""
        if self.noise_shift:
            bias = bias + self.noise_shift * scale
        multiplier = lax.rsqrt(var + self.epsilon) * self.noise_scale * scale
        return multiplier, bias
