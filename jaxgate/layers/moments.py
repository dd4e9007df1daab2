"""Batch statistics that stay right for a large mean, under masks, in groups and across devices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax


class Moments(NamedTuple):
    """The batch mean is `shift + offset`. All keep the reduced axes at size 1."""

    shift: jax.Array
    offset: jax.Array
    var: jax.Array
    example_mean: jax.Array


def wide_type(x: jax.Array) -> Any:
    """The type to accumulate x in."""
    return jnp.float64 if x.dtype == jnp.float64 and jax.config.jax_enable_x64 else jnp.float32


def at_least_float32(x: jax.Array) -> jax.Array:
    return jnp.asarray(x, wide_type(x))


def _sum(x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None) -> jax.Array:
    return (x if mask is None else jnp.where(mask, x, 0)).sum(axes, keepdims=True)


def example_mean(x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None) -> jax.Array:
    """The mean over `axes`, and 0 for an example that is masked whole."""
    if mask is None:
        return x.mean(axes, keepdims=True)
    return _sum(x, axes, mask) / jnp.maximum(_sum(jnp.ones_like(x), axes, mask), 1)


def full_mask(mask: Any, x: jax.Array) -> jax.Array | None:
    if mask is None:
        return None
    chex.assert_is_broadcastable(jnp.shape(mask), x.shape)
    return jnp.broadcast_to(jnp.asarray(mask, bool), x.shape)


@dataclass(frozen=True)
class Pool:
    """Says which examples share statistics."""

    batch_axes: tuple[int, ...]  # empty where vmap hides the batch axis
    group_size: int | None = None
    axis_name: Any = None
    axis_index_groups: Any = None

    def total(self, per_example: jax.Array) -> jax.Array:
        """The sum over each example's companions, in a shape that broadcasts against the batch."""
        if self.group_size is None:
            return self._across_devices(per_example.sum(self.batch_axes, keepdims=True))
        batch = per_example.shape[self.batch_axes[0]] if self.batch_axes else 1
        if self.group_size < 1 or batch % self.group_size or not self.batch_axes:
            raise ValueError(f"stats_group_size={self.group_size} does not divide the batch of {batch}")
        first = jnp.moveaxis(per_example, self.batch_axes[0], 0)
        sums = first.reshape(-1, self.group_size, *first.shape[1:]).sum(1)
        return jnp.moveaxis(jnp.repeat(sums, self.group_size, 0), 0, self.batch_axes[0])

    def average_groups(self, statistic: jax.Array) -> jax.Array:
        """One value for the running average, the same on every device."""
        if self.group_size is None:
            return statistic
        local = statistic.mean(self.batch_axes)
        return self._across_devices(local) / self._across_devices(jnp.ones_like(local))

    def _across_devices(self, x: jax.Array) -> jax.Array:
        if self.axis_name is None:
            return x
        return lax.psum(x, self.axis_name, axis_index_groups=self.axis_index_groups)


def batch_moments(x: jax.Array, spatial: tuple[int, ...], pool: Pool, mask: jax.Array | None) -> Moments:
    """The corrected two-pass algorithm (Chan, Golub and LeVeque, 1983).

    The moments are exact for any constant shift. So the first pass needs no gradient, derivatives of
    every order stay right, and the backward pass is as short as a hand-written one.
    """
    sums = _sum(lax.stop_gradient(x), spatial, mask)
    if mask is None:
        counts = jnp.full_like(sums, x.size // sums.size)
    else:
        counts = _sum(jnp.ones_like(x), spatial, mask)
    shift = pool.total(sums) / jnp.maximum(pool.total(counts), 1)
    centred = x - shift
    second = _sum(jnp.square(centred if mask is None else jnp.where(mask, centred, 0)), spatial, None)
    return pooled_moments(shift, counts, _sum(centred, spatial, mask), second, pool)


def pooled_moments(
    shift: jax.Array, counts: jax.Array, first: jax.Array, second: jax.Array, pool: Pool
) -> Moments:
    """From each example's count, and its sums of x - shift and of the square of that."""
    count = jnp.maximum(pool.total(counts), 1)
    offset = pool.total(first) / count
    var = jnp.maximum(pool.total(second) / count - jnp.square(offset), 0)
    own_mean = jnp.where(counts > 0, shift + first / jnp.maximum(counts, 1), 0)
    return Moments(shift, offset, var, own_mean)
