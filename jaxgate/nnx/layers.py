"""The layers as NNX modules. Each holds settings and variables, and its linen twin does the maths."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

from flax import nnx
from flax.typing import VariableDict
from jaxtyping import Array, Bool, Float

from jaxgate import layers
from jaxgate._types import PyTree
from jaxgate.layers.common import FeatureMaps, Positions
from jaxgate.nnx.bridge import Layer, LayerWithModes, linen_setting


class BatchNorm(LayerWithModes):
    """`jaxgate.BatchNorm` as an NNX module: `BatchNorm(num_features, rngs=rngs, **fields)`.

    It holds `scale`, `bias`, `mean` and `var`, as `nnx.BatchNorm` does. Batch statistics cannot be causal.

    Examples:
      >>> from flax import nnx
      >>> BatchNorm(16, stats_group_size=4, rngs=nnx.Rngs(0)).mean.shape
      (16,)
    """

    linen_class = layers.BatchNorm
    axis_field = "axis"

    def __call__(
        self, x: Float[Array, "*shape"], use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Float[Array, "*shape"]:
        """Normalises a batch. In training, it also updates `mean` and `var`.

        Args:
          x: The batch.
          use_running_average: Overrides the layer's mode for this call.
          mask: True for the positions that count, as in the linen layer.

        Returns:
          The normalised batch.
        """
        return self._apply(x, use_running_average=self._is_evaluating(use_running_average), mask=mask)

    def _initial_variables(self, key: Array) -> VariableDict:
        return self._linen().clone(axis=-1).init(key, self._example(), use_running_average=True)


class IEBN(BatchNorm):
    """`jaxgate.IEBN` as an NNX module: `IEBN(num_features, rngs=rngs, **fields)`.

    It adds `gate_scale` and `gate_bias` to the variables of `BatchNorm`, and cannot be causal either.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> layer = IEBN(3, momentum=0.5, rngs=nnx.Rngs(0))
      >>> y = layer(jnp.ones((2, 4, 4, 3)))
      >>> layer.eval()
      >>> y = layer(jnp.ones((2, 4, 4, 3)))
      >>> layer.mean[...].tolist()
      [0.5, 0.5, 0.5]
    """

    linen_class = layers.IEBN


class _GatedNorm(Layer):
    def __call__(
        self, x: Float[Array, " batch *shape"], *, mask: Bool[Array, "..."] | None = None
    ) -> Float[Array, " batch *shape"]:
        """Normalises and gates each example.

        Args:
          x: The batch.
          mask: True for the positions that count, as in the linen layer.

        Returns:
          An array of the same shape.
        """
        return self._apply(x, mask=mask)


class GatedGroupNorm(_GatedNorm):
    """`jaxgate.GatedGroupNorm` as an NNX module: `GatedGroupNorm(num_features, num_groups, rngs=rngs)`.

    Examples:
      >>> from flax import nnx
      >>> GatedGroupNorm(16, num_groups=4, rngs=nnx.Rngs(0)).gate_bias.shape
      (16,)
    """

    linen_class = layers.GatedGroupNorm

    def _initial_variables(self, key: Array) -> VariableDict:
        return self._linen().clone(reduction_axes=None).init(key, self._example())


class GatedLayerNorm(_GatedNorm):
    """`jaxgate.GatedLayerNorm` as an NNX module: `GatedLayerNorm(num_features, rngs=rngs, **fields)`.

    A model that predicts the next token needs `causal=True`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> GatedLayerNorm(8, causal=True, rngs=nnx.Rngs(0))(jnp.ones((2, 10, 8))).shape
      (2, 10, 8)
    """

    linen_class = layers.GatedLayerNorm
    axis_field = "feature_axes"

    def _initial_variables(self, key: Array) -> VariableDict:
        return self._linen().clone(reduction_axes=-1, feature_axes=-1).init(key, self._example())


class _Attention(Layer):
    def __call__(self, x: Positions, *, mask: Bool[Array, " batch *spatial"] | None = None) -> Positions:
        """Applies the layer, which acts alike in training and in evaluation.

        Args:
          x: A batch of sequences, images or volumes, with the channels last.
          mask: True at the positions that hold data. The outputs of the others are 0.

        Returns:
          An array of the same shape.
        """
        return self._apply(x, mask=mask)


class SelfAttention(_Attention):
    """`jaxgate.SelfAttention` as an NNX module: `SelfAttention(num_features, rngs=rngs, **fields)`.

    Examples:
      >>> from flax import nnx
      >>> SelfAttention(8, causal=True, rngs=nnx.Rngs(0)).query.kernel.shape
      (8, 8)
    """

    linen_class = layers.SelfAttention


class MultiHeadAttention(_Attention):
    """`jaxgate.MultiHeadAttention` as an NNX module: `MultiHeadAttention(num_features, rngs=rngs, ...)`.

    Examples:
      >>> from flax import nnx
      >>> MultiHeadAttention(8, num_heads=2, causal=True, rngs=nnx.Rngs(0)).output.kernel.shape
      (8, 8)
    """

    linen_class = layers.MultiHeadAttention


class CBAM(_Attention):
    """`jaxgate.CBAM` as an NNX module: `CBAM(num_features, rngs=rngs, **fields)`.

    Attributes:
      spatial_dims: The number of the input's spatial axes, which the convolution's kernel must match.

    Examples:
      >>> from flax import nnx
      >>> CBAM(8, spatial_dims=1, rngs=nnx.Rngs(0)).spatial.kernel.shape
      (7, 2, 1)
    """

    linen_class = layers.CBAM
    own_defaults: ClassVar[Mapping[str, object]] = {"spatial_dims": 2}
    spatial_dims: int

    def __call__(self, x: Positions, *, mask: Bool[Array, " batch *spatial"] | None = None) -> Positions:
        """Gates `x`, which has `spatial_dims` spatial axes. `mask` is True where a position holds data."""
        if x.ndim != self.spatial_dims + 2:
            raise ValueError(
                f"this CBAM has spatial_dims={self.spatial_dims}; got an input of shape {x.shape}"
            )
        return super().__call__(x, mask=mask)

    def _initial_variables(self, key: Array) -> VariableDict:
        return self._linen().init(key, self._example(self.spatial_dims))


class SqueezeExcite(_Attention):
    """`jaxgate.SqueezeExcite` as an NNX module: `SqueezeExcite(num_features, rngs=rngs, **fields)`.

    Examples:
      >>> from flax import nnx
      >>> SqueezeExcite(8, reduction=4, rngs=nnx.Rngs(0)).reduce.kernel.shape
      (8, 2)
    """

    linen_class = layers.SqueezeExcite


class ECA(_Attention):
    """`jaxgate.ECA` as an NNX module: `ECA(num_features, rngs=rngs, **fields)`.

    Examples:
      >>> from flax import nnx
      >>> ECA(8, rngs=nnx.Rngs(0)).conv.kernel.shape
      (3, 1, 1)
    """

    linen_class = layers.ECA


class LayerScale(_Attention):
    """`jaxgate.LayerScale` as an NNX module: `LayerScale(num_features, init_value, rngs=rngs)`.

    Examples:
      >>> from flax import nnx
      >>> LayerScale(2, 0.5, rngs=nnx.Rngs(0)).scale[...].tolist()
      [0.5, 0.5]
    """

    linen_class = layers.LayerScale


class SRM(LayerWithModes):
    """`jaxgate.SRM` as an NNX module: `SRM(num_features, rngs=rngs, **fields)`. It cannot be causal.

    Examples:
      >>> from flax import nnx
      >>> SRM(8, rngs=nnx.Rngs(0)).norm.mean.shape
      (8,)
    """

    linen_class = layers.SRM

    def __call__(
        self,
        x: Positions,
        use_running_average: bool | None = None,
        *,
        mask: Bool[Array, " batch *spatial"] | None = None,
    ) -> Positions:
        """Applies the layer. In training, it also updates its batch statistics.

        Args:
          x: A batch of sequences, images or volumes, with the channels last.
          use_running_average: Overrides the layer's mode for this call.
          mask: True at the positions that hold data. The outputs of the others are 0.

        Returns:
          An array of the same shape.
        """
        return self._apply(x, use_running_average=self._is_evaluating(use_running_average), mask=mask)

    def _initial_variables(self, key: Array) -> VariableDict:
        return self._linen().init(key, self._example(), use_running_average=True)


class ResidualBlock(LayerWithModes):
    """`jaxgate.ResidualBlock` as an NNX module: `ResidualBlock(in_features, features, rngs=rngs, **fields)`.

    `norm`, `shortcut_norm` and `branch_attention` each take a class of `jaxgate.nnx` or of linen, or a
    `functools.partial` of one with keywords. The block supplies the channels and `rngs`.

    Examples:
      >>> from flax import nnx
      >>> import jaxgate.nnx
      >>> block = ResidualBlock(4, 8, strides=2, norm=jaxgate.nnx.IEBN, rngs=nnx.Rngs(0))
      >>> block.conv1.kernel.shape, block.norm1.gate_bias.shape
      ((3, 3, 4, 8), (8,))
    """

    linen_class = layers.ResidualBlock
    channels_name = "in_features"
    renamed: ClassVar[Mapping[str, str]] = {"shortcut_norm": "make_shortcut_norm"}

    def __call__(self, x: FeatureMaps, train: bool | None = None) -> FeatureMaps:
        """Applies the block. In training, its norms also update their statistics.

        Args:
          x: A batch of images, with the channels last.
          train: Overrides the block's mode for this call.

        Returns:
          Images with `features` channels.
        """
        evaluating = self._is_evaluating(None) if train is None else not train
        return self._apply(x, train=not evaluating)

    def _for_linen(self, field: str, value: PyTree) -> object:
        if field not in ("norm", "shortcut_norm", "branch_attention"):
            return super()._for_linen(field, value)
        kind, keywords = (value.func, value.keywords) if isinstance(value, partial) else (value, {})
        if not (isinstance(kind, type) and issubclass(kind, nnx.Module)):
            return value
        # A subclass of the user's may have maths of its own, which the linen layer would silently leave out.
        if not (issubclass(kind, Layer) and kind.__module__.startswith("jaxgate.")):
            raise ValueError(f"{field} takes a layer of jaxgate.nnx or of linen; got {kind.__name__}")
        return partial(
            kind.linen_class, **{name: linen_setting(name, each) for name, each in keywords.items()}
        )

    def _initial_variables(self, key: Array) -> VariableDict:
        return self._linen().init(key, self._example(), train=False)


class QuotientBlock(ResidualBlock):
    """`jaxgate.QuotientBlock` as an NNX module: `QuotientBlock(in_features, features, rngs=rngs, **fields)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> QuotientBlock(4, 8, strides=2, rngs=nnx.Rngs(0))(jnp.ones((2, 4, 4, 4))).shape
      (2, 2, 2, 8)
    """

    linen_class = layers.QuotientBlock
