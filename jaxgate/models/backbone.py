"""The backbones, and what they share: the layers that they are handed, and the head."""

import dataclasses
import inspect
from collections.abc import Sequence
from functools import partial, wraps
from typing import Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jaxtyping import Array, Float

from jaxgate._kernels.conv import pooled_conv
from jaxgate._kernels.switch import at_least_float32, wide_type
from jaxgate.config.components import accepts
from jaxgate.layers import BatchNorm
from jaxgate.layers.block import Activation, ResidualBlock, activate
from jaxgate.layers.common import (
    FeatureMaps,
    LayerFactory,
    Tap,
    apply_layer,
    conv,
    he_normal,
    largest,
    torch_uniform,
)
from jaxgate.models.whitening import Whitening

Logits = Float[Array, "batch classes"]
_LOGIT_DIVISOR = 6  # maxima are several times as large as means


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
    def _run_block(
        self, block: LayerFactory, x: FeatureMaps, train: bool, fields: dict[str, object], **offered: object
    ) -> FeatureMaps:
        """Applies a block made from `fields`, and what it takes of `offered` and the model's settings."""
        offered |= {
            "norm": self.bound_to_model(self.norm),
            "kernel_init": self.kernel_init,
            "dtype": self.dtype,
        }
        own_options = getattr(block, "keywords", {})
        fields = fields | {k: v for k, v in offered.items() if accepts(block, k) and k not in own_options}
        attention = self.attention_for("blocks")
        if attention is None:
            return block(**fields)(x, train=train)

        # A block of the user's may never make the layer, and its arm would then be the baseline in disguise.
        made = []

        @wraps(attention)
        def make_attention(**options: object) -> nn.Module:
            made.append(True)
            return attention(**options)

        if accepts(block, "branch_attention"):
            x = block(**fields, branch_attention=make_attention)(x, train=train)
        if not made:
            raise ValueError("attention_at='blocks' needs a block that applies its field branch_attention")
        return x

    @nn.nowrap
    def classify(self, x: FeatureMaps) -> Logits:
        """Averages over the pixels, and applies the dense layer called "head"."""
        return self._head(Tap(name="features")(x).mean((1, 2), dtype=wide_type(x)))

    @nn.nowrap
    def _head(self, pooled: Float[Array, "batch channels"]) -> Logits:
        bound = pooled.shape[-1] ** -0.5

        def torch_bias(key: Array, shape: tuple[int, ...], dtype: Dtype) -> Array:
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        kernel_init = he_normal if self.init_scheme == "he_all" else torch_uniform
        return nn.Dense(self.num_classes, kernel_init=kernel_init, bias_init=torch_bias, name="head")(pooled)


class ResNet(Backbone):
    """Stages of `block`, each twice as wide and half as large as the one before.

    Attributes:
      stage_blocks: the number of blocks in each stage.
      width: the stem's channels. A bottleneck stage puts out four times its width.
      bottleneck: the first stage's inner width, or None for basic blocks.
      groups: the number of groups in a bottleneck's 3x3 convolution.
      stem: "cifar" is one 3x3 convolution; "imagenet" is a 7x7 at stride 2 and a max pool.
      stem_activation: what follows the stem's norm.
      alpha: the upper bound of the quotient activation, wherever that is used.
      block: makes a block from `ResidualBlock`'s shape, norm, initializer and dtype fields.
      shortcut_norm: the norm of projecting shortcuts, which IEBN leaves ungated.
      first_stage_strides: 2 makes the first stage halve the image too.
      strides_in: which convolution of a bottleneck has the stride. torchvision chose "conv3x3", and
        He et al.'s Caffe networks "conv1x1".
    """

    stage_blocks: Sequence[int] = (3, 3, 3)
    width: int = 16
    bottleneck: int | None = None
    groups: int = 1
    stem: Literal["cifar", "imagenet"] = "cifar"
    stem_activation: Activation = "relu"
    alpha: float = 1.8
    block: LayerFactory = ResidualBlock
    shortcut_norm: LayerFactory | None = None
    first_stage_strides: int = dataclasses.field(default=1, kw_only=True)
    strides_in: Literal["conv3x3", "conv1x1"] = dataclasses.field(default="conv3x3", kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stage_blocks", tuple(self.stage_blocks))  # a config's list has no hash
        super().__post_init__()

    @nn.compact
    def __call__(self, x: FeatureMaps, *, train: bool) -> Logits:
        """Classifies the images `x`. With `train`, norms use the batch's statistics and update their own."""
        chex.assert_rank(x, 4)
        size, strides = (7, 2) if self.stem == "imagenet" else (3, 1)
        x = self.convolve(x, self.width, size, "stem_conv", strides)
        x = activate(self.normalise(x, "stem_norm", train), self.stem_activation, self.alpha)
        if self.stem == "imagenet":
            x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, blocks in enumerate(self.stage_blocks, 1):
            for index in range(1, blocks + 1):
                x = self._apply_block(x, stage, index, train)
            x = self.end_stage(x, stage, train)
        return self.classify(x)

    @nn.nowrap
    def _apply_block(self, x: FeatureMaps, stage: int, index: int, train: bool) -> FeatureMaps:
        widen = 2 ** (stage - 1)
        stage_strides = 2 if stage > 1 else self.first_stage_strides
        strides = stage_strides if index == 1 else 1
        if self.bottleneck and self.strides_in == "conv1x1":
            # The branch and the shortcut both begin with a 1x1 convolution, whose stride only skips pixels.
            x, strides = x[:, ::strides, ::strides], 1
        return self._run_block(
            self.block,
            x,
            train,
            {
                "features": self.width * widen * (4 if self.bottleneck else 1),
                "strides": strides,
                "name": f"stage{stage}_block{index}",
            },
            alpha=self.alpha,
            bottleneck=self.bottleneck and self.bottleneck * widen,
            groups=self.groups,
            shortcut_norm=self.bound_to_model(self.shortcut_norm or self.norm),
        )


class ScreenNet(Backbone):
    """A shallow network for screening ideas, in the shape of airbench's (Jordan, arXiv 2404.00498).

    A fixed 2x2 convolution whitens the image's patches, once `whiten` has fitted it, and a ReLU follows.
    Each of three stages is a 3x3 convolution, a 2x2 max pool, a norm, an activation and one `block`. The
    head reads each channel's largest value.

    Attributes:
      width: the first stage's channels. Each stage doubles them.
      bottleneck: whether the blocks are bottlenecks, a quarter as wide inside.
      stem_activation: what follows the norm that opens each stage, and so what the block is given.
      alpha: the upper bound of the quotient activation, wherever that is used.
      block: as in `ResNet`. It never changes the shape, so its shortcut is the identity.
    """

    width: int = 32
    bottleneck: bool = False
    stem_activation: Activation = "relu"
    alpha: float = 1.8
    block: LayerFactory = ResidualBlock

    @nn.compact
    def __call__(self, x: FeatureMaps, *, train: bool) -> Logits:
        """Classifies the images `x`. With `train`, norms use the batch's statistics and update their own."""
        chex.assert_rank(x, 4)
        x = nn.relu(Whitening(self.dtype, name="whitening")(x))
        for stage in (1, 2, 3):
            width = self.width * 2 ** (stage - 1)
            padding = [(1, 1 + side % 2) for side in x.shape[1:3]]  # so that the pool drops no row
            if stage == 1 and min(x.shape[1:3]) >= 16:
                padding = [(0, 0)] * 2  # CIFAR's first map is then 14x14, where attention is still cheap
            layer = partial(nn.Conv, use_bias=False, dtype=self.dtype, conv_general_dilated=pooled_conv)
            x = layer(width, (3, 3), 1, padding, kernel_init=self.kernel_init, name=f"stage{stage}_conv")(x)
            x = activate(self.normalise(x, f"stage{stage}_norm", train), self.stem_activation, self.alpha)
            fields = {"features": width, "strides": 1, "name": f"stage{stage}_block1"}
            inner = max(1, width // 4) if self.bottleneck else None
            x = self._run_block(self.block, x, train, fields, alpha=self.alpha, bottleneck=inner)
            x = self.end_stage(x, stage, train)
        pixels = at_least_float32(Tap(name="features")(x)).reshape(len(x), -1, x.shape[-1])
        return self._head(largest(pixels, 1)[:, 0]) / _LOGIT_DIVISOR


class PreResNet(Backbone):
    """The pre-activation ResNet for CIFAR (He et al., arXiv 1603.05027), with bare 1x1 shortcuts.

    Attributes:
      blocks_per_stage: the number of blocks in each stage.
      width: the stem's channels. Each stage doubles them.
      bottleneck: 1x1, 3x3 and 1x1 convolutions that put out four times the width, and not two 3x3.
    """

    blocks_per_stage: int = 18
    width: int = 16
    bottleneck: bool = True

    @nn.nowrap
    def _block(self, x: FeatureMaps, width: int, strides: int, name: str, train: bool) -> FeatureMaps:
        plan = [(width, 3, strides), (width, 3, 1)]
        if self.bottleneck:
            plan = [(width, 1, 1), (width, 3, strides), (4 * width, 1, 1)]
        y = x
        for index, (features, size, step) in enumerate(plan, 1):
            y = nn.relu(self.normalise(y, f"{name}_norm{index}", train))
            y = self.convolve(y, features, size, f"{name}_conv{index}", step)
        y = self.end_branch(y, name, train)
        if strides != 1 or x.shape[-1] != y.shape[-1]:
            x = self.convolve(x, y.shape[-1], 1, f"{name}_shortcut_conv", strides)
        return x + y

    @nn.compact
    def __call__(self, x: FeatureMaps, *, train: bool) -> Logits:
        """Classifies the images `x`. With `train`, norms use the batch's statistics and update their own."""
        chex.assert_rank(x, 4)
        x = self.convolve(x, self.width, 3, "stem_conv")
        for stage in (1, 2, 3):
            width = self.width * 2 ** (stage - 1)
            for index in range(1, self.blocks_per_stage + 1):
                strides = 2 if stage > 1 and index == 1 else 1
                x = self._block(x, width, strides, f"stage{stage}_block{index}", train)
            x = self.end_stage(x, stage, train)
        return self.classify(nn.relu(self.normalise(x, "final_norm", train)))


class DenseNet(Backbone):
    """DenseNet-BC for CIFAR (Huang et al., arXiv 1608.06993): three dense stages, joined by transitions.

    Attributes:
      layers_per_stage: the number of layers in each stage.
      growth: the channels that each layer adds. Attention in the blocks acts on these.
    """

    layers_per_stage: int = 16
    growth: int = 12

    @nn.nowrap
    def _unit(self, x: FeatureMaps, features: int, size: int, name: str, train: bool) -> FeatureMaps:
        x = nn.relu(self.normalise(x, f"{name}_norm", train))
        return self.convolve(x, features, size, f"{name}_conv")

    @nn.compact
    def __call__(self, x: FeatureMaps, *, train: bool) -> Logits:
        """Classifies the images `x`. With `train`, norms use the batch's statistics and update their own."""
        chex.assert_rank(x, 4)
        if min(x.shape[1:3]) < 4:
            raise ValueError(f"DenseNet needs images of at least 4x4; got {x.shape[1]}x{x.shape[2]}")
        x = self.convolve(x, 2 * self.growth, 3, "stem_conv")
        for stage in (1, 2, 3):
            if stage > 1:
                x = self._unit(x, x.shape[-1] // 2, 1, f"transition{stage}", train)
                x = nn.avg_pool(x, (2, 2), (2, 2))
            for index in range(1, self.layers_per_stage + 1):
                name = f"stage{stage}_layer{index}"
                y = self._unit(x, 4 * self.growth, 1, f"{name}_reduce", train)
                y = self._unit(y, self.growth, 3, f"{name}_grow", train)
                x = jnp.concatenate([x, self.end_branch(y, name, train)], -1)
            x = self.end_stage(x, stage, train)
        return self.classify(nn.relu(self.normalise(x, "final_norm", train)))
