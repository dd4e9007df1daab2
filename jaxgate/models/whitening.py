"""The fixed first layer of the screening network, and its fit to a training split."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import promote_dtype
from flax.typing import Dtype
from jaxtyping import Array, ArrayLike, Float
from numpy.lib.stride_tricks import sliding_window_view

from jaxgate._kernels.conv import any_conv
from jaxgate._types import Variables
from jaxgate.errors import InputError
from jaxgate.layers.common import FeatureMaps

_SMALLEST_VARIANCE = 5e-4  # added to each, so that a direction which holds only noise is not blown up


class Whitening(nn.Module):
    """A 2x2 convolution whose kernel is a statistic and not a parameter, so no optimizer can move it."""

    dtype: Dtype | None = None

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        if min(x.shape[1:3]) < 2:
            raise ValueError(f"screennet needs images of at least 2x2; got {x.shape[1]}x{x.shape[2]}")
        kernel = self.variable("batch_stats", "kernel", _unfitted_kernel, x.shape[-1])
        x, weights = promote_dtype(x, kernel.value, dtype=self.dtype)
        return any_conv(x, weights, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _unfitted_kernel(channels: int) -> Float[Array, "2 2 channels features"]:
    """A patch's own values and their negatives, repeated to fill the channels that `_kernel` has."""
    identity = jnp.eye(4 * channels, dtype=jnp.float32)
    features = jnp.hstack([identity, -identity] * 2)[:, : 8 * channels + -8 * channels % 16]
    return features.reshape(2, 2, channels, -1)


def _kernel(components: Float[np.ndarray, "patch patch"]) -> Float[np.ndarray, "2 2 channels features"]:
    """Each component and its negative, so that a ReLU loses nothing.

    Mixtures of them fill the channels up to a multiple of 16, which the fastest convolutions need.
    """
    count = len(components)
    mixtures = np.random.RandomState(0).randn(count, -2 * count % 16)  # a stream that NumPy never changes
    mixtures /= np.linalg.norm(mixtures, axis=0)
    features = np.concatenate([components, -components, components @ mixtures], 1)
    return features.reshape(2, 2, count // 4, -1).astype(np.float32)


def whiten(variables: Variables, images: Float[ArrayLike, "batch height width channels"]) -> Variables:
    """Fits the first layer of a `ScreenNet`, so that the parts of a 2x2 patch come out uncorrelated.

    The trainer does this for each run. Until it is done, the layer passes the pixels on as they are.

    Args:
      variables: those of a `ScreenNet`.
      images: normalised as the network will see them, and from the training split alone. A thousand small
        images are plenty.

    Returns:
      The same variables, with the fitted kernel in the collection "batch_stats".

    Raises:
      InputError: if the variables have no such layer, or the images do not suit it.
    """
    pixels, statistics = np.asarray(images, np.float64), variables.get("batch_stats", {})
    if "whitening" not in statistics:
        raise InputError("only the variables of a screennet have a whitening to fit")
    channels = statistics["whitening"]["kernel"].shape[2]
    has_patches = pixels.ndim == 4 and len(pixels) and min(pixels.shape[1:3]) >= 2
    if not (has_patches and pixels.shape[3] == channels and np.isfinite(pixels).all()):
        raise InputError(
            f"the whitening needs finite images of shape [batch, height, width, {channels}], at least 2x2; "
            f"got shape {pixels.shape}"
        )
    patches = sliding_window_view(pixels, (2, 2, channels), (1, 2, 3)).reshape(-1, 4 * channels)
    variances, axes = np.linalg.eigh(patches.T @ patches / len(patches))
    # An eigenvector's sign is LAPACK's choice. A ramp settles it, as the axes' own entries often tie.
    axes *= np.where(np.arange(1, len(axes) + 1) ** 2 @ axes < 0, -1, 1)
    kernel = _kernel(axes / np.sqrt(np.maximum(variances, 0) + _SMALLEST_VARIANCE))
    return {**variables, "batch_stats": {**statistics, "whitening": {"kernel": kernel}}}
