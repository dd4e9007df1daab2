"""DenseNet-BC for CIFAR (Huang et al., arXiv 1608.06993)."""

import chex
import flax.linen as nn
import jax.numpy as jnp

from jaxgate.models.backbone import Backbone, FeatureMaps, Logits


class DenseNet(Backbone):
    """Three dense stages, joined by transitions that halve the channels and the size.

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
