"""DenseNet-BC for CIFAR (Huang et al., arXiv 1608.06993)."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgate.models.backbone import Backbone


class DenseNet(Backbone):
    """Three dense stages, joined by transitions that halve the channels and the size."""

    layers_per_stage: int = 16
    growth: int = 12

    @nn.nowrap
    def _unit(self, x: jax.Array, features: int, size: int, name: str, train: bool) -> jax.Array:
        return self.convolve(
            nn.relu(self.normalise(x, f"{name}_norm", train)), features, size, f"{name}_conv"
        )

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        chex.assert_rank(x, 4)
        if min(x.shape[1:3]) < 4:
            raise ValueError(f"DenseNet needs images of at least 4x4; got {x.shape[1]}x{x.shape[2]}")
        x = self.convolve(x, 2 * self.growth, 3, "stem_conv")
        for stage in (1, 2, 3):
            if stage > 1:
                x = self._unit(x, x.shape[-1] // 2, 1, f"transition{stage}", train)
                x = nn.avg_pool(x, (2, 2), (2, 2))
            for index in range(1, self.layers_per_stage + 1):
                y = self._unit(x, 4 * self.growth, 1, f"stage{stage}_layer{index}_reduce", train)
                y = self._unit(y, self.growth, 3, f"stage{stage}_layer{index}_grow", train)
                x = jnp.concatenate([x, y], -1)
            x = self.end_stage(x, stage, train)
        return self.classify(nn.relu(self.normalise(x, "final_norm", train)))
