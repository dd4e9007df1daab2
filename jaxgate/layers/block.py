"""One post-activation block. ResNet, ResNeXt, the quotient block and its twin are settings of it."""

from functools import partial
from typing import Literal

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer

from jaxgate._kernels.native import store_gradient, store_value
from jaxgate.layers.batch_norm import BatchNorm
from jaxgate.layers.common import LayerFactory, Tap, apply_layer, check_choice, conv, he_normal
from jaxgate.layers.quotient_activation import quotient_activation

Activation = Literal["none", "relu", "quotient"]
Shortcut = Literal["pad", "conv1x1", "conv3x3"]
Combine = Literal["add", "multiply"]


def activate(x: jax.Array, kind: Activation, alpha: float) -> jax.Array:
    check_choice("an activation", kind, ("none", "relu", "quotient"))
    if kind == "quotient":
        return quotient_activation(x, alpha)
    return nn.relu(x) if kind == "relu" else x


def pad_shortcut(x: jax.Array, features: int, strides: int) -> jax.Array:
    """He et al.'s option A: skip pixels, and pad the channels with zeros on both sides."""
    extra = features - x.shape[-1]
    if extra < 0:
        raise ValueError(f"a 'pad' shortcut cannot narrow {x.shape[-1]} channels to {features}")
    return jnp.pad(x[:, ::strides, ::strides], [(0, 0)] * 3 + [(extra // 2, extra - extra // 2)])


class ResidualBlock(nn.Module):
    """output_activation(combine(shortcut(x), branch_activation(branch(x)))) over NHWC images.

    Attributes:
      features: output channels.
      strides: applied by the branch's first 3x3 convolution and by the shortcut.
      alpha: the upper bound of the quotient activation, wherever it is used.
      bottleneck: the inner width of a 1x1, 3x3, 1x1 branch. None gives two 3x3 convolutions.
      groups: groups in a bottleneck's 3x3 convolution.
      shortcut: used where the shape changes. Elsewhere the shortcut is the identity.
      shortcut_activation: follows a projecting shortcut's norm.
      norm, shortcut_norm: make the norm layers. The default is batch norm with momentum 0.9.
      axis_name: the mapped axis over which the default norm shares its statistics.
    """

    features: int
    strides: int = 1
    alpha: float = 1.8
    bottleneck: int | None = None
    groups: int = 1
    shortcut: Shortcut = "conv1x1"
    branch_activation: Activation = "none"
    shortcut_activation: Activation = "none"
    output_activation: Activation = "relu"
    combine: Combine = "add"
    norm: LayerFactory | None = None
    shortcut_norm: LayerFactory | None = None
    axis_name: str | None = None
    kernel_init: Initializer = he_normal
    dtype: Dtype | None = None

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        chex.assert_rank(x, 4)
        check_choice("shortcut", self.shortcut, ("pad", "conv1x1", "conv3x3"))
        check_choice("combine", self.combine, ("add", "multiply"))
        batch_norm = partial(BatchNorm, momentum=0.9, axis_name=self.axis_name, dtype=self.dtype)
        convolution = partial(conv, kernel_init=self.kernel_init, dtype=self.dtype)

        if self.bottleneck is None:
            plan = [(self.features, 3, self.strides, 1), (self.features, 3, 1, 1)]
        else:
            inner = self.bottleneck
            plan = [(inner, 1, 1, 1), (inner, 3, self.strides, self.groups), (self.features, 1, 1, 1)]
        y = x
        for index, (features, size, strides, groups) in enumerate(plan, 1):
            y = convolution(features, size, strides=strides, groups=groups, name=f"conv{index}")(y)
            y = apply_layer(self.norm or batch_norm, y, name=f"norm{index}", train=train)
            y = activate(y, "relu" if index < len(plan) else self.branch_activation, self.alpha)
        y = Tap(name="branch")(y)
        if self.branch_activation == "quotient":
            self.sow("intermediates", "quotient_fraction", y / self.alpha)

        reshapes = self.strides != 1 or x.shape[-1] != self.features
        if reshapes and self.shortcut == "pad":
            if self.combine == "multiply":
                raise ValueError("a product cannot use the 'pad' shortcut: its new channels would stay zero")
            x = pad_shortcut(x, self.features, self.strides)
        elif reshapes:
            size = 1 if self.shortcut == "conv1x1" else 3
            x = convolution(self.features, size, strides=self.strides, name="shortcut_conv")(x)
            norm = self.shortcut_norm or self.norm or batch_norm
            x = apply_layer(norm, x, name="shortcut_norm", train=train)
            x = activate(x, self.shortcut_activation, self.alpha)

        chex.assert_equal_shape([x, y])
        x = x.astype(y.dtype)
        combined = store_gradient(x * y if self.combine == "multiply" else x + y)
        return store_value(activate(combined, self.output_activation, self.alpha))
