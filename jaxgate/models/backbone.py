"""What all backbones share: the layers they are handed, and the head."""

import inspect
from functools import partial
from typing import Literal

import flax.linen as nn
import jax
from flax.typing import Dtype, Initializer
from jaxtyping import Array, Float

from jaxgate.layers import BatchNorm
from jaxgate.layers.common import FeatureMaps, LayerFactory, Tap, apply_layer, conv, he_normal, torch_uniform
from jaxgate.layers.moments import wide_type

Logits = Float[Array, "batch classes"]


class Backbone(nn.Module, kw_only=True):
    """Maps NHWC images to float32 logits.

    Every layer has a fixed name. Flax derives initial values from those names, so two variants with
    one seed start from the same weights wherever they share a layer.

    Attributes:
      num_classes: the number of logits.
      norm: makes a norm layer. It is given `name`, `dtype` and `axis_name` if it takes them.
      attention: makes an attention layer in the same way. None leaves attention out.
      attention_at: "stages" puts one attention layer after each stage. "blocks" puts one on each block's
        branch, before the branch joins the shortcut.
      init_scheme: "he" is He-normal fan-out with PyTorch's default head, "he_all" is He-normal for the head
        too, and "torch" is PyTorch's default everywhere.
      dtype: the type to compute in. Parameters stay float32.
      axis_name: the `pmap` or `shard_map` axis to share batch statistics over. None under plain `jit`.
    """

    num_classes: int
    norm: LayerFactory = partial(BatchNorm, momentum=0.9)
    attention: LayerFactory | None = None
    attention_at: Literal["stages", "blocks"] = "stages"
    init_scheme: Literal["he", "he_all", "torch"] = "he"
    dtype: Dtype | None = None
    axis_name: str | None = None

    @property
    def kernel_init(self) -> Initializer:
        """The initializer of every convolution."""
        return torch_uniform if self.init_scheme == "torch" else he_normal

    @nn.nowrap
    def bound_to_model(self, factory: LayerFactory) -> LayerFactory:
        """`factory`, with the model's `dtype` and `axis_name` filled in where it takes them."""
        accepted = inspect.signature(factory).parameters
        shared: dict[str, object] = {}
        if "dtype" in accepted and self.dtype is not None and "dtype" not in getattr(factory, "keywords", {}):
            shared["dtype"] = self.dtype
        # Group and layer norm have an axis_name too, but theirs would mix different images.
        works_within_an_image = "num_groups" in accepted or "reduction_axes" in accepted
        if "axis_name" in accepted and self.axis_name is not None and not works_within_an_image:
            shared["axis_name"] = self.axis_name
        return partial(factory, **shared)

    @nn.nowrap
    def attention_for(self, place: Literal["stages", "blocks"]) -> LayerFactory | None:
        """What makes the attention layer for that place, or None if none goes there."""
        if self.attention is None or self.attention_at != place:
            return None
        return self.bound_to_model(self.attention)

    @nn.nowrap
    def convolve(self, x: FeatureMaps, features: int, size: int, name: str, strides: int = 1) -> FeatureMaps:
        """Applies a square convolution, `size` pixels wide, with `features` output channels and no bias."""
        return conv(
            features, size, strides=strides, kernel_init=self.kernel_init, dtype=self.dtype, name=name
        )(x)

    @nn.nowrap
    def normalise(self, x: FeatureMaps, name: str, train: bool) -> FeatureMaps:
        """Applies a norm layer called `name`."""
        return apply_layer(self.bound_to_model(self.norm), x, name=name, train=train)

    @nn.nowrap
    def end_branch(self, x: FeatureMaps, block_name: str, train: bool) -> FeatureMaps:
        """Applies attention to a block's branch, if attention goes in the blocks."""
        attention = self.attention_for("blocks")
        if attention is None:
            return x
        return apply_layer(attention, x, name=f"{block_name}_attention", train=train)

    @nn.nowrap
    def end_stage(self, x: FeatureMaps, stage: int, train: bool) -> FeatureMaps:
        """Applies attention to a stage's output, if attention goes there, and names it for the probes."""
        attention = self.attention_for("stages")
        if attention is not None:
            x = apply_layer(attention, x, name=f"attention{stage}", train=train)
        return Tap(name=f"stage{stage}")(x)

    @nn.nowrap
    def classify(self, x: FeatureMaps) -> Logits:
        """Averages over the pixels, and applies the dense layer called "head"."""
        pooled = Tap(name="features")(x).mean((1, 2), dtype=wide_type(x))
        bound = pooled.shape[-1] ** -0.5

        def torch_bias(key: Array, shape: tuple[int, ...], dtype: Dtype) -> Array:
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        kernel_init = he_normal if self.init_scheme == "he_all" else torch_uniform
        return nn.Dense(self.num_classes, kernel_init=kernel_init, bias_init=torch_bias, name="head")(pooled)
