"""One post-activation block. ResNet, ResNeXt, the quotient block and its twin are settings of it."""

import dataclasses
import inspect
from functools import partial
from typing import Literal, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer

from jaxgate._kernels.native import store_gradient, store_value
from jaxgate._types import PyTree
from jaxgate.layers.batch_norm import BatchNorm
from jaxgate.layers.common import FeatureMaps, LayerFactory, Tap, apply_layer, check_choice, conv, he_normal
from jaxgate.layers.quotient_activation import quotient_activation

Activation = Literal["none", "relu", "quotient"]
Shortcut = Literal["pad", "conv1x1", "conv3x3"]
Combine = Literal["add", "multiply"]


class _Convolution(NamedTuple):
    features: int
    size: int
    strides: int = 1
    groups: int = 1


def activate(x: FeatureMaps, kind: Activation, alpha: float) -> FeatureMaps:
    """Applies the activation called `kind`. `alpha` is the upper bound of the quotient activation."""
    check_choice("an activation", kind, ("none", "relu", "quotient"))
    if kind == "quotient":
        return quotient_activation(x, alpha)
    return nn.relu(x) if kind == "relu" else x


def _with_zero_scale(norm: LayerFactory) -> LayerFactory:
    parameter = inspect.signature(norm).parameters.get("scale_init")
    if parameter is None:
        raise ValueError("zero_init_last needs a norm that takes scale_init")
    usual_init = nn.initializers.ones if parameter.default in (None, parameter.empty) else parameter.default

    def zeros(*arguments: PyTree) -> jax.Array:
        # Made from the usual initializer's result, so that its partitioning is kept.
        return jax.tree.map(jnp.zeros_like, usual_init(*arguments))

    return partial(norm, scale_init=zeros)


class ResidualBlock(nn.Module):
    """output_activation(combine(shortcut(x), branch_activation(branch(x)))) over NHWC images.

    Attributes:
      features: output channels.
      strides: applied by the branch's first 3x3 convolution and by the shortcut.
      alpha: the upper bound of the quotient activation, wherever it is used.
      bottleneck: the inner width of a 1x1, 3x3, 1x1 branch. None gives two 3x3 convolutions.
      groups: groups in a bottleneck's 3x3 convolution.
      shortcut: used where the shape changes. Elsewhere the shortcut is the identity.
      branch_activation: ends the branch.
      shortcut_activation: follows a projecting shortcut's norm.
      output_activation: follows the sum or the product.
      combine: "add" or "multiply" the shortcut and the branch.
      norm: makes the branch's norm layers. The default is batch norm with momentum 0.9.
      shortcut_norm: makes a projecting shortcut's norm layer. The default is `norm`.
      axis_name: the mapped axis over which the default norm shares its statistics.
      kernel_init: the initializer of every convolution.
      dtype: the type to compute in. Parameters stay float32.
      branch_attention: makes a layer, such as `SqueezeExcite`, that follows the branch's last norm.
      zero_init_last: starts the scale of the branch's last norm at 0, so that a new block passes on only its
        shortcut (Goyal et al., arXiv 1706.02677). The norm must take `scale_init`.

    >>> import jax
    >>> x = jnp.ones((2, 8, 8, 16))
    >>> ResidualBlock(32, strides=2).init_with_output(jax.random.key(0), x, train=True)[0].shape
    (2, 4, 4, 32)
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
    branch_attention: LayerFactory | None = dataclasses.field(default=None, kw_only=True)
    zero_init_last: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(self, x: FeatureMaps, train: bool) -> FeatureMaps:
        """Applies the block. With `train`, norms use the batch's statistics and update their own."""
        chex.assert_rank(x, 4, custom_message="a block takes images, [batch, height, width, channels]")
        check_choice("shortcut", self.shortcut, ("pad", "conv1x1", "conv3x3"))
        check_choice("combine", self.combine, ("add", "multiply"))
        y = self._branch(x, train)
        x = self._shortcut(x, train)
        chex.assert_equal_shape([x, y])
        x = x.astype(y.dtype)
        combined = store_gradient(x * y if self.combine == "multiply" else x + y)
        return store_value(activate(combined, self.output_activation, self.alpha))

    @nn.nowrap
    def _main_norm(self) -> LayerFactory:
        return self.norm or partial(BatchNorm, momentum=0.9, axis_name=self.axis_name, dtype=self.dtype)

    @nn.nowrap
    def _branch(self, x: FeatureMaps, train: bool) -> FeatureMaps:
        if self.bottleneck is None:
            convolutions = [_Convolution(self.features, 3, self.strides), _Convolution(self.features, 3)]
        else:
            convolutions = [
                _Convolution(self.bottleneck, 1),
                _Convolution(self.bottleneck, 3, self.strides, self.groups),
                _Convolution(self.features, 1),
            ]
        convolve = partial(conv, kernel_init=self.kernel_init, dtype=self.dtype)
        for index, shape in enumerate(convolutions, 1):
            x = convolve(**shape._asdict(), name=f"conv{index}")(x)
            is_last = index == len(convolutions)
            norm = self._main_norm()
            if is_last and self.zero_init_last:
                norm = _with_zero_scale(norm)
            x = apply_layer(norm, x, name=f"norm{index}", train=train)
            if not is_last:
                x = nn.relu(x)
        if self.branch_attention is not None:
            x = apply_layer(self.branch_attention, x, name="attention", train=train)
        x = Tap(name="branch")(activate(x, self.branch_activation, self.alpha))
        if self.branch_activation == "quotient":
            self.sow("intermediates", "quotient_fraction", x / self.alpha)
        return x

    @nn.nowrap
    def _shortcut(self, x: FeatureMaps, train: bool) -> FeatureMaps:
        if self.strides == 1 and x.shape[-1] == self.features:
            return x
        if self.shortcut == "pad":
            if self.combine == "multiply":
                raise ValueError("a product cannot use the 'pad' shortcut: its new channels would stay zero")
            extra = self.features - x.shape[-1]  # He et al.'s option A: skip pixels, and pad the channels
            if extra < 0:
                raise ValueError(f"a 'pad' shortcut cannot narrow {x.shape[-1]} channels to {self.features}")
            skipped = x[:, :: self.strides, :: self.strides]
            return jnp.pad(skipped, [(0, 0)] * 3 + [(extra // 2, extra - extra // 2)])
        size = 1 if self.shortcut == "conv1x1" else 3
        convolve = partial(conv, kernel_init=self.kernel_init, dtype=self.dtype)
        x = convolve(self.features, size, strides=self.strides, name="shortcut_conv")(x)
        x = apply_layer(self.shortcut_norm or self._main_norm(), x, name="shortcut_norm", train=train)
        return activate(x, self.shortcut_activation, self.alpha)


class QuotientBlock(ResidualBlock):
    """A block that learns a ratio and not a difference (the Quotient Network, arXiv 2506.00992).

        ratio = quotient_activation(norm(conv(relu(norm(conv(x))))), alpha)
        y     = shortcut(x) * ratio

    It is a `ResidualBlock` with the defaults below, and takes the same fields and call arguments.

    Give it a strictly positive input, such as that of `quotient_activation` or of another quotient block, and
    not a ReLU's. Where the shortcut is the identity, the block can only rescale each value: a zero stays zero
    and passes no gradient to the branch, and no sign changes.

    Attributes:
      shortcut: Where the shape changes, the shortcut is a 3x3 convolution and a norm.
      branch_activation: The quotient activation keeps the ratio between 0 and `alpha`.
      shortcut_activation: It keeps a projected shortcut positive. "none" is the placement ablation.
      output_activation: Nothing follows the product.
      combine: "add" gives the additive twin, which tests whether the gain comes from the product.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jnp.ones((2, 8, 8, 16))
      >>> y, variables = QuotientBlock(32, strides=2).init_with_output(jax.random.key(0), x, train=True)
      >>> y.shape
      (2, 4, 4, 32)
      >>> bool((y > 0).all())
      True
    """

    shortcut: Shortcut = "conv3x3"
    branch_activation: Activation = "quotient"
    shortcut_activation: Activation = "quotient"
    output_activation: Activation = "none"
    combine: Combine = "multiply"
