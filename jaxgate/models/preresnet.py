"""The pre-activation ResNet for CIFAR (He et al., arXiv 1603.05027)."""

import chex
import flax.linen as nn

from jaxgate.models.backbone import Backbone, FeatureMaps, Logits


class PreResNet(Backbone):
    """Three stages of norm, ReLU, convolution blocks, with bare 1x1 projections as shortcuts.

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
