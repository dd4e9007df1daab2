"""Post-activation ResNets and ResNeXts, for CIFAR and ImageNet."""

from collections.abc import Sequence
from typing import Literal

import chex
import flax.linen as nn
import jax

from jaxgate.layers.block import Activation, ResidualBlock, activate
from jaxgate.layers.common import LayerFactory
from jaxgate.models.backbone import Backbone


class ResNet(Backbone):
    """Stages of `block`, each twice as wide and half as large as the one before.

    Attributes:
      stage_blocks: the number of blocks in each stage.
      width: the stem's channels. A bottleneck stage puts out four times its width.
      bottleneck: the first stage's inner width, or None for basic blocks.
      stem: "cifar" is one 3x3 convolution; "imagenet" is a 7x7 at stride 2 and a max pool.
      block: makes a block from `ResidualBlock`'s shape, norm, initializer and dtype fields.
      shortcut_norm: the norm of projecting shortcuts, which IEBN leaves ungated.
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

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        chex.assert_rank(x, 4)
        size, strides = (7, 2) if self.stem == "imagenet" else (3, 1)
        x = self.convolve(x, self.width, size, "stem_conv", strides)
        x = activate(self.normalise(x, "stem_norm", train), self.stem_activation, self.alpha)
        if self.stem == "imagenet":
            x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, blocks in enumerate(self.stage_blocks, 1):
            widen = 2 ** (stage - 1)
            for index in range(1, blocks + 1):
                x = self.block(
                    features=self.width * widen * (4 if self.bottleneck else 1),
                    strides=2 if stage > 1 and index == 1 else 1,
                    alpha=self.alpha,
                    bottleneck=self.bottleneck and self.bottleneck * widen,
                    groups=self.groups,
                    norm=self.bound_to_model(self.norm),
                    shortcut_norm=self.bound_to_model(self.shortcut_norm or self.norm),
                    kernel_init=self.kernel_init,
                    dtype=self.dtype,
                    name=f"stage{stage}_block{index}",
                )(x, train=train)
            x = self.end_stage(x, stage, train)
        return self.classify(x)
