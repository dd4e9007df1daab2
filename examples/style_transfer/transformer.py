"""The transformation network of Johnson et al. (arXiv 1603.08155), with a choice of norm."""

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxgate

NORMS = ("bn", "instance", "bn_se", "iebn")


class Transformer(nn.Module):
    """Maps images in [0, 1], whose sides are multiples of 4, to stylised ones."""

    norm: str
    width: int = 32
    blocks: int = 5

    @nn.nowrap
    def _conv(self, x: jax.Array, features: int, size: int, name: str, strides: int = 1) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)], mode="reflect")
        return nn.Conv(features, (size, size), strides, padding="VALID", name=name)(x)

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        def unit(x: jax.Array, features: int, size: int, name: str, strides: int = 1) -> jax.Array:
            x = self._conv(x, features, size, name, strides)
            if self.norm == "instance":
                return nn.InstanceNorm(epsilon=1e-5, name=f"{name}_norm")(x)
            kind = jaxgate.IEBN if self.norm == "iebn" else jaxgate.BatchNorm
            x = kind(not train, momentum=0.9, name=f"{name}_norm")(x)
            return jaxgate.SqueezeExcite(reduction=4, name=f"{name}_se")(x) if self.norm == "bn_se" else x

        x = nn.relu(unit(x, self.width, 9, "stem"))
        for factor in (2, 4):
            x = nn.relu(unit(x, factor * self.width, 3, f"down{factor}", strides=2))
        for block in range(self.blocks):
            y = nn.relu(unit(x, 4 * self.width, 3, f"block{block}a"))
            x = x + unit(y, 4 * self.width, 3, f"block{block}b")
        for factor in (2, 1):
            x = nn.relu(unit(x.repeat(2, 1).repeat(2, 2), factor * self.width, 3, f"up{factor}"))
        return nn.sigmoid(self._conv(x, 3, 9, "output"))
