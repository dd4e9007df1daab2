"""What all backbones share: the layers they are handed, and the head."""

import inspect
from functools import partial
from typing import Literal

import flax.linen as nn
import jax
from flax.typing import Dtype, Initializer

from jaxgate.layers import BatchNorm
from jaxgate.layers.common import LayerFactory, Tap, apply_layer, conv, he_normal, torch_uniform
from jaxgate.layers.moments import wide_type


class Backbone(nn.Module, kw_only=True):
    """Maps NHWC images to float32 logits.

    Every layer has a fixed name. Flax derives initial values from those names, so two variants with
    one seed start from the same weights wherever they share a layer.

    Attributes:
      norm, attention: make a layer. They are given `dtype` and `axis_name` if they take them.
      init_scheme: "he" is He-normal fan-out with PyTorch's default head, "he_all" is He-normal for the head
        too, and "torch" is PyTorch's default everywhere.
      axis_name: the `pmap` or `shard_map` axis to share batch statistics over. None under plain `jit`.
    """

    num_classes: int
    norm: LayerFactory = partial(BatchNorm, momentum=0.9)
    attention: LayerFactory | None = None
    init_scheme: Literal["he", "he_all", "torch"] = "he"
    dtype: Dtype | None = None
    axis_name: str | None = None

    @property
    def kernel_init(self) -> Initializer:
        return torch_uniform if self.init_scheme == "torch" else he_normal

    @nn.nowrap
    def bound_to_model(self, factory: LayerFactory) -> LayerFactory:
        accepted = inspect.signature(factory).parameters
        shared = {"dtype": self.dtype}
        # Group and layer norm have an axis_name too, but theirs would mix different images.
        if not {"num_groups", "reduction_axes"} & set(accepted):
            shared["axis_name"] = self.axis_name
        return partial(factory, **{k: v for k, v in shared.items() if k in accepted and v is not None})

    @nn.nowrap
    def convolve(self, x: jax.Array, features: int, size: int, name: str, strides: int = 1) -> jax.Array:
        return conv(
            features, size, strides=strides, kernel_init=self.kernel_init, dtype=self.dtype, name=name
        )(x)

    @nn.nowrap
    def normalise(self, x: jax.Array, name: str, train: bool) -> jax.Array:
        return apply_layer(self.bound_to_model(self.norm), x, name=name, train=train)

    @nn.nowrap
    def end_stage(self, x: jax.Array, stage: int, train: bool) -> jax.Array:
        if self.attention is not None:
            x = apply_layer(self.bound_to_model(self.attention), x, name=f"attention{stage}", train=train)
        return Tap(name=f"stage{stage}")(x)

    @nn.nowrap
    def classify(self, x: jax.Array) -> jax.Array:
        pooled = Tap(name="features")(x).mean((1, 2), dtype=wide_type(x))
        bound = pooled.shape[-1] ** -0.5

        def torch_bias(key: jax.Array, shape: tuple[int, ...], dtype: Dtype) -> jax.Array:
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        kernel_init = he_normal if self.init_scheme == "he_all" else torch_uniform
        return nn.Dense(self.num_classes, kernel_init=kernel_init, bias_init=torch_bias, name="head")(pooled)
