"""Flax's batch norm with stable statistics, ghost batches and IEBN's constant-noise experiment."""

from collections.abc import Callable

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from jaxgate._kernels import native as _fast_native
from jaxgate._kernels import norm as _fast_norm
from jaxgate.layers.affine import Features, scale_and_bias
from jaxgate.layers.moments import Pool, at_least_float32, batch_moments, example_mean, full_mask


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, with the same fields, call arguments and variables.

    Statistics always take two passes in at least float32, whatever `use_fast_variance` says: Flax's
    one-pass variance is 10% off at a mean of 1e3.

    Attributes:
      stats_group_size: each run of this many consecutive examples is normalised on its own, and the
        running statistics average the groups. Under `axis_name` it must divide each device's batch.
      noise_scale, noise_shift: constant noise: normalised(x) * noise_scale + noise_shift.
      batched: set False where `vmap` hides the batch axis, so that the input is one example. Otherwise
        the first axis that is not a feature axis is the batch.
    """

    stats_group_size: int | None = None
    noise_scale: float = 1.0
    noise_shift: float = 0.0
    batched: bool = True

    @nn.nowrap
    def modulate(
        self, scale: jax.Array, bias: jax.Array, own_mean: Callable[[], jax.Array], features: Features
    ) -> tuple[jax.Array, jax.Array]:
        """Lets a subclass make the scale and bias depend on each example's mean."""
        return scale, bias

    @nn.compact
    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        running = nn.merge_param("use_running_average", self.use_running_average, use_running_average)
        chex.assert_scalar_positive(x.ndim)
        features = Features.of(x, self.axis)
        batch_axes = features.other_axes[:1] if self.batched else ()
        spatial = features.other_axes[len(batch_axes) :]
        mask = full_mask(mask, x)

        stored = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, features.shape, stored)
        var = self.variable("batch_stats", "var", jnp.ones, features.shape, stored)
        chex.assert_shape([mean.value, var.value], features.shape)
        scale, bias, dtype = scale_and_bias(self, x, features)
        x = at_least_float32(x)
        channels_last = batch_axes == (0,) and features.axes == (x.ndim - 1,) and x.ndim > 2
        native = channels_last and not running and mask is None and _fast_native.applies(x)

        if running:
            shift, offset, variance = features.expand(mean.value), None, features.expand(var.value)
        else:
            # No mapped axis is bound during init, and the example input need not fill a group.
            pool = Pool(batch_axes)
            if not self.is_initializing():
                pool = Pool(batch_axes, self.stats_group_size, self.axis_name, self.axis_index_groups)
            moments = _fast_norm.batch_moments(x, pool) if native else batch_moments(x, spatial, pool, mask)
            shift, offset, variance = moments.shift, moments.offset, moments.var
            if not self.is_initializing():
                for average, new in ((mean, shift + offset), (var, variance)):
                    new = pool.average_groups(new).reshape(features.shape).astype(average.value.dtype)
                    average.value = self.momentum * average.value + (1 - self.momentum) * new

        def own_mean() -> jax.Array:
            return example_mean(x, spatial, mask) if running else moments.example_mean

        scale, bias = self.modulate(scale, bias, own_mean, features)
        if self.noise_shift:
            bias = bias + self.noise_shift * scale
        # All that is per example and channel is folded first, so the image is read once.
        multiplier = lax.rsqrt(variance + self.epsilon) * self.noise_scale * scale
        if offset is not None:
            bias = bias - offset * multiplier
        if native:
            return _fast_norm.normalise(x, moments, multiplier, bias).astype(dtype)
        return ((x - shift) * multiplier + bias).astype(dtype)
