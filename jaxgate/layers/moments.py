"""What norms share: statistics that hold for a large mean, under masks, in groups and across devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from flax.typing import Axes, Dtype
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgate._kernels.native import example_sums
from jaxgate._kernels.switch import at_least_float32 as at_least_float32
from jaxgate.layers.common import zero_masked

Reduced: TypeAlias = Float[Array, "*#shape"]
"""An array with the input's rank, in which the axes that were reduced have size 1."""


class Moments(NamedTuple):
    """The statistics of a batch. Its mean is `shift + offset`, kept in two parts for precision."""

    shift: Reduced  # a first estimate of the mean, with no gradient
    offset: Reduced
    var: Reduced  # biased
    example_mean: Reduced


def _sum(x: Array, axes: tuple[int, ...], mask: Array | None) -> Array:
    return zero_masked(x, mask).sum(axes, keepdims=True)


def example_mean(
    x: Float[Array, "*shape"], axes: tuple[int, ...], mask: Bool[Array, "*#shape"] | None
) -> Reduced:
    """Averages each example over `axes`. One that is masked whole has a mean of 0."""
    if mask is None:
        return x.mean(axes, keepdims=True)
    wide = at_least_float32(x)  # in float16, a sum or even a count can pass the largest number
    means = _sum(wide, axes, mask) / jnp.maximum(_sum(jnp.ones_like(wide), axes, mask), 1)
    return means.astype(jnp.result_type(x, float))


def mean_so_far(
    x: Float[Array, "*shape"], axes: tuple[int, ...], mask: Bool[Array, "*#shape"] | None
) -> Float[Array, "*shape"]:
    """Averages, at each position, that position and those before it. Several axes are read row by row."""
    front = tuple(range(len(axes)))

    def running_sum(values: Array) -> Array:
        positions_first = jnp.moveaxis(at_least_float32(values), axes, front)
        in_one_row = positions_first.reshape(-1, *positions_first.shape[len(axes) :])
        return jnp.moveaxis(in_one_row.cumsum(0).reshape(positions_first.shape), front, axes)

    counted_shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    counted = jnp.ones(counted_shape, x.dtype) if mask is None else mask.astype(x.dtype)
    means = running_sum(zero_masked(x, mask)) / jnp.maximum(running_sum(counted), 1)
    return means.astype(x.dtype)


@dataclass(frozen=True)
class Pool:
    """Says which examples share statistics. The last three fields are those of `BatchNorm`."""

    batch_axes: tuple[int, ...]  # empty where `vmap` hides the batch
    group_size: int | None = None
    axis_name: str | tuple[str, ...] | None = None
    axis_index_groups: Sequence[Sequence[int]] | None = None

    def total(self, per_example: Reduced) -> Reduced:
        """Sums a value over the examples that share statistics."""
        if self.group_size is None:
            return self._across_devices(per_example.sum(self.batch_axes, keepdims=True))
        batch = per_example.shape[self.batch_axes[0]] if self.batch_axes else 1
        if self.group_size < 1 or batch % self.group_size or not self.batch_axes:
            raise ValueError(f"stats_group_size={self.group_size} does not divide the batch of {batch}")
        batch_axis = self.batch_axes[0]
        batch_first = jnp.moveaxis(per_example, batch_axis, 0)
        by_group = batch_first.reshape(-1, self.group_size, *batch_first.shape[1:]).sum(1)
        by_example = jnp.repeat(by_group, self.group_size, 0)
        return jnp.moveaxis(by_example, 0, batch_axis)

    def average_groups(self, statistic: Reduced) -> Float[Array, "..."]:
        """Averages a statistic over the groups, for the running average."""
        if self.group_size is None:
            return statistic
        local = statistic.mean(self.batch_axes)
        return self._across_devices(local) / self._across_devices(jnp.ones_like(local))

    def _across_devices(self, x: Array) -> Array:
        if self.axis_name is None:
            return x
        return lax.psum(x, self.axis_name, axis_index_groups=self.axis_index_groups)


def batch_moments(
    x: Float[Array, "*shape"], spatial: tuple[int, ...], pool: Pool, mask: Bool[Array, "*shape"] | None
) -> Moments:
    """Takes a batch's statistics by the corrected two-pass algorithm (Chan, Golub and LeVeque, 1983).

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
    # Masked before squaring, or a masked NaN would reach the gradient.
    second = jnp.square(zero_masked(centred, mask)).sum(spatial, keepdims=True)
    first = _sum(centred, spatial, mask)
    return _pooled(shift, counts, first, second, pool)


def native_batch_moments(x: Float[Array, "batch *pixels channels"], pool: Pool) -> Moments:
    """Takes the same statistics as `batch_moments` through the C++ kernels, which read the batch once."""
    centre, first, second = example_sums(x)
    counts = jnp.full_like(centre, x.size // centre.size)
    shift = pool.total(centre) / pool.total(jnp.ones_like(centre))

    # Each example was summed around its own centre. Move the sums to the shift that the pool shares.
    gap = centre - shift
    first, second = first + counts * gap, second + gap * (2 * first + counts * gap)
    return _pooled(shift, counts, first, second, pool)


def _pooled(shift: Reduced, counts: Reduced, first: Reduced, second: Reduced, pool: Pool) -> Moments:
    """The statistics of a pool, from each example's sums of x - shift and of its square."""
    count = jnp.maximum(pool.total(counts), 1)
    offset = pool.total(first) / count
    var = jnp.maximum(pool.total(second) / count - jnp.square(offset), 0)
    own_mean = jnp.where(counts > 0, shift + first / jnp.maximum(counts, 1), 0)
    return Moments(shift, offset, var, own_mean)


class Features(NamedTuple):
    """Where the features lie in an input of a given shape."""

    axes: tuple[int, ...]  # counted from the front, and in order
    input_shape: tuple[int, ...]

    @classmethod
    def of(cls, x: Float[Array, "..."], axes: Axes) -> "Features":
        listed = [axes] if isinstance(axes, int) else list(axes)
        if not all(-x.ndim <= axis < x.ndim for axis in listed):
            raise ValueError(f"axis {axes} is out of range for an input of shape {x.shape}")
        return cls(tuple(sorted({axis % x.ndim for axis in listed})), x.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a variable that has one value for each feature."""
        return tuple(self.input_shape[axis] for axis in self.axes)

    @property
    def other_axes(self) -> tuple[int, ...]:
        """The batch axis and the spatial axes, in order."""
        return tuple(axis for axis in range(len(self.input_shape)) if axis not in self.axes)

    def expand(self, per_feature: Float[Array, "*features"]) -> Reduced:
        """Makes a variable broadcast against the input."""
        return jnp.expand_dims(at_least_float32(per_feature), self.other_axes)


def scale_and_bias(
    norm: nn.BatchNorm | nn.GroupNorm | nn.LayerNorm, x: Float[Array, "..."], features: Features
) -> tuple[Reduced, Reduced, Dtype]:
    """Declares a norm's `scale` and `bias` as Flax does. Returns them, and the type of the norm's output."""
    scale = jnp.ones(features.shape)
    bias = jnp.zeros(features.shape)
    declared = []
    if norm.use_scale:
        scale = norm.param("scale", norm.scale_init, features.shape, norm.param_dtype)
        declared.append(scale)
    if norm.use_bias:
        bias = norm.param("bias", norm.bias_init, features.shape, norm.param_dtype)
        declared.append(bias)
    output_dtype = canonicalize_dtype(x, *declared, dtype=norm.dtype)
    return features.expand(scale), features.expand(bias), output_dtype
