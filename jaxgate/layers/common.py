"""What several layers and backbones share: types, initializers, padding masks and the convolution."""

import inspect
from collections.abc import Callable, Collection
from typing import TypeAlias

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxgate._kernels.conv import centred_conv
from jaxgate._types import PyTree

LayerFactory = Callable[..., nn.Module]
"""A layer's class, or a function that makes a layer."""

FeatureMaps: TypeAlias = Float[Array, "batch height width channels"]

Positions: TypeAlias = Float[Array, "batch *spatial channels"]
"""A batch of sequences, images or volumes, with the channels last."""

Kept: TypeAlias = Bool[Array, "batch *spatial 1"]
"""A padding mask for `Positions`, which is True at those that hold data."""

he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
torch_uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def check_choice(field: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{field} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def spatial_axes(x: Positions) -> tuple[int, ...]:
    """The axes of `x` between the batch and the channels."""
    return tuple(range(1, x.ndim - 1))


def largest(x: Array, axis: int, mask: Array | None = None) -> Array:
    """The maximum along an axis, found by position.

    The gradient of `max` looks for entries equal to the result. XLA may compute x twice and round the
    copies differently, so that none is, and the gradient is 0 / 0.
    """
    candidates = x if mask is None else jnp.where(mask, x, -jnp.inf)
    # Selected by comparison, since XLA may turn a gather and its gradient into serial loops.
    places = lax.broadcasted_iota(jnp.int32, x.shape, axis % x.ndim)
    return jnp.where(places == candidates.argmax(axis, keepdims=True), x, 0).sum(axis, keepdims=True)


def unpartitioned(initializer: Initializer) -> Initializer:
    """`initializer` without the annotation of `with_partitioning`, for a kernel too small to split."""

    def initialise(*arguments: PyTree) -> Array:
        (values,) = jax.tree.leaves(initializer(*arguments))
        return values

    return initialise


def conv(
    features: int,
    size: int,
    *,
    name: str,
    strides: int = 1,
    groups: int = 1,
    use_bias: bool = False,
    kernel_init: Initializer = he_normal,
    dtype: Dtype | None = None,
    dimensions: int = 2,
) -> nn.Conv:
    """A square convolution, padded as PyTorch pads. Flax's "SAME" shifts the image at stride 2."""
    return nn.Conv(
        features,
        (size,) * dimensions,
        strides,
        padding=size // 2,
        feature_group_count=groups,
        use_bias=use_bias,
        kernel_init=kernel_init,
        dtype=dtype,
        conv_general_dilated=centred_conv if dimensions == 2 else None,
        name=name,
    )


def apply_layer(
    factory: LayerFactory, x: Float[Array, "..."], *, name: str, train: bool
) -> Float[Array, "..."]:
    """Makes a layer and calls it, passing the mode under whichever name the layer uses."""
    parameters = inspect.signature(factory).parameters.values()
    takes_name = any(each.name == "name" or each.kind is each.VAR_KEYWORD for each in parameters)
    layer = factory(name=name) if takes_name else factory()
    return layer(x, **mode_arguments(layer.__call__, train))


def mode_arguments(call: Callable[..., object], train: bool) -> dict[str, bool]:
    """The keywords that tell `call` whether the model is training, under the names that it has for that."""
    accepted = inspect.signature(call).parameters
    modes = {"train": train, "use_running_average": not train, "deterministic": not train}
    return {keyword: value for keyword, value in modes.items() if keyword in accepted}


class Tap(nn.Module):
    """The identity. It gives a value a module path, so that probes can read or perturb it."""

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return x


def full_mask(
    mask: ArrayLike | None, x: Float[Array, "*shape"], feature_axes: tuple[int, ...]
) -> Bool[Array, "*shape"] | None:
    """A norm's mask in the shape of `x`. It has one entry for each position, or broadcasts as in Flax."""
    if mask is None:
        return None
    kept = jnp.asarray(mask, bool)
    positions = tuple(size for axis, size in enumerate(x.shape) if axis not in feature_axes)
    if kept.shape == positions:
        kept = jnp.expand_dims(kept, feature_axes)
    advice = f"the mask needs one entry for each position, {positions}, or must broadcast to the input"
    chex.assert_is_broadcastable(kept.shape, x.shape, custom_message=advice)
    return jnp.broadcast_to(kept, x.shape)


def position_mask(mask: ArrayLike | None, x: Positions) -> Kept | None:
    """The mask of a layer that keeps or drops whole positions, with a channel axis of size 1."""
    if mask is None:
        return None
    kept = jnp.asarray(mask, bool)
    positions = x.shape[:-1]
    if kept.shape not in (positions, (*positions, 1)):
        raise ValueError(f"the mask needs one entry for each position, {positions}; got {kept.shape}")
    return kept.reshape(*positions, 1)


def zero_masked(x: Float[Array, "*shape"], mask: Bool[Array, "*#shape"] | None) -> Float[Array, "*shape"]:
    """Sets the entries of `x` to 0 where `mask` is False. Unlike a product, this also removes NaN."""
    return x if mask is None else jnp.where(mask, x, 0)


def tame_masked(x: Float[Array, "*shape"], mask: Bool[Array, "*shape"] | None) -> Float[Array, "*shape"]:
    """Sets to 0 the masked entries that are NaN, infinite, or large enough to overflow.

    A norm also normalises its masked entries, as in Flax. Even if nothing reads those outputs, the gradient
    of the scale would hold 0 * NaN.
    """
    return x if mask is None else zero_masked(x, mask | jnp.isfinite(jnp.square(x)))
