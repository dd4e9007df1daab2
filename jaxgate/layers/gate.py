"""IEBN's gate (Liang et al., arXiv 1908.04008), and the batch, group and layer norms that carry it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, cast, get_args

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import meta
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxgate._types import PyTree
from jaxgate.layers.batch_norm import BatchNorm
from jaxgate.layers.common import check_choice, full_mask, tame_masked
from jaxgate.layers.moments import (
    Features,
    Pool,
    Reduced,
    at_least_float32,
    batch_moments,
    example_mean,
    mean_so_far,
    scale_and_bias,
)

GateOperator = Literal["linear", "identity", "dense"]
GatePosition = Literal["scale", "bias", "both"]
GateActivation = Literal["sigmoid", "tanh", "relu", "softmax"]

GATE_PARAMETERS = ("gate_scale", "gate_bias")
_ELEMENTWISE: dict[str, Callable[[Array], Array]] = {"sigmoid": nn.sigmoid, "tanh": jnp.tanh, "relu": nn.relu}


class InstanceGate(nn.Module):
    """A mixin that gates a norm layer by each example's own mean.

        gate[b, c] = sigmoid(gate_scale[c] * m[b, c] + gate_bias[c])

    Here m[b, c] is the spatial mean of example b and channel c, before it is normalised. If the layer's
    `scale_init` comes from `flax.linen.with_partitioning`, the gate's vectors are partitioned likewise.

    Attributes:
      frozen_gate: Computes the gate from the two initial values. The parameters stay in the tree and are
        never read, so their gradient is zero and not even weight decay can move the gate.
      gate_operator: "linear" is the formula above. "identity" gives sigmoid(m), with no parameters. With
        "dense", `gate_scale` is a matrix across channels, which starts as `gate_scale_init` times the
        identity.
      gate_position: What the gate multiplies: the "scale", the "bias" or "both".
      gate_activation: "sigmoid", "tanh", "relu", or "softmax" across channels.
      gate_scale_init: The initial value of `gate_scale`. At 0, all examples start with the same gate.
      gate_bias_init: The initial value of `gate_bias`. The defaults give a gate of sigmoid(-1) = 0.269.
    """

    frozen_gate: bool = False
    gate_operator: GateOperator = "linear"
    gate_position: GatePosition = "scale"
    gate_activation: GateActivation = "sigmoid"
    gate_scale_init: float = 0.0
    gate_bias_init: float = -1.0

    @nn.nowrap
    def modulate(
        self, scale: Reduced, bias: Reduced, own_mean: Callable[[], Reduced], features: Features
    ) -> tuple[Reduced, Reduced]:
        """Gates a norm layer's scale or bias, and records the gate for the probes."""
        check_choice("gate_position", self.gate_position, get_args(GatePosition))
        logits = self._gate_logits(own_mean(), features)
        gate = self.activate_gate(logits, features.axes)
        self.sow("intermediates", "instance_gate", gate)
        if self.gate_position in ("scale", "both"):
            scale = scale * gate
        if self.gate_position in ("bias", "both"):
            bias = bias * gate
        return scale, bias

    @nn.nowrap
    def activate_gate(
        self, logits: Float[Array, "*shape"], feature_axes: tuple[int, ...]
    ) -> Float[Array, "*shape"]:
        """Applies the function that `gate_activation` names. A softmax is taken over `feature_axes`."""
        check_choice("gate_activation", self.gate_activation, get_args(GateActivation))
        if self.gate_activation == "softmax":
            return jax.nn.softmax(logits, feature_axes)
        return _ELEMENTWISE[self.gate_activation](logits)

    @nn.nowrap
    def _gate_logits(self, mean: Reduced, features: Features) -> Reduced:
        check_choice("gate_operator", self.gate_operator, get_args(GateOperator))
        if self.gate_operator == "identity":
            if self.frozen_gate:
                raise ValueError("frozen_gate has no meaning with gate_operator='identity'")
            return mean

        def one_for_each_feature(key: Array, value: float) -> PyTree:
            values = jnp.full(features.shape, value, self.param_dtype)
            scale: object = self.get_variable("params", "scale")
            return scale.replace_boxed(values) if isinstance(scale, meta.AxisMetadata) else values

        def diagonal(key: Array, value: float) -> Array:
            return value * jnp.eye(math.prod(features.shape), dtype=self.param_dtype)

        # A frozen gate declares its parameters too, so that its tree matches that of a gate that learns.
        weight_init = diagonal if self.gate_operator == "dense" else one_for_each_feature
        weight = self.param("gate_scale", weight_init, self.gate_scale_init)
        bias = self.param("gate_bias", one_for_each_feature, self.gate_bias_init)
        if self.frozen_gate:
            if self.gate_scale_init == 0:
                return jnp.full_like(mean, self.gate_bias_init)
            return self.gate_scale_init * mean + self.gate_bias_init
        if self.gate_operator == "linear":
            return features.expand(weight) * mean + features.expand(bias)
        last_axes = tuple(range(-len(features.axes), 0))
        features_last = jnp.moveaxis(mean, features.axes, last_axes)
        mixed = features_last.reshape(-1, math.prod(features.shape)) @ weight.astype(mean.dtype)
        return jnp.moveaxis(mixed.reshape(features_last.shape), last_axes, features.axes) + features.expand(
            bias
        )


class IEBN(InstanceGate, BatchNorm):
    """Instance Enhancement Batch Normalization (Liang et al., arXiv 1908.04008).

        gate = sigmoid(gate_scale * m + gate_bias)
        y    = batch_normalised(x) * scale * gate + bias

    Here m is each example's own spatial mean, before it is normalised. The gate reads it in evaluation
    too. With no spatial axis, m is the input itself. The layer is a drop-in for `flax.linen.BatchNorm`.
    `InstanceGate` lists the gate's fields, and `BatchNorm` the rest.

    The gate starts at 0.269, so swapping this layer into a trained network shrinks each scale by that
    factor; `jaxgate.interop.retrofit` makes up for it. The momentum is Flax's 0.99 by default, where the
    paper uses 0.9.

    The layer cannot be causal. Its batch statistics cover every position, and so does m, even in evaluation.
    In a model that predicts the next token, use `GatedLayerNorm(causal=True)`.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jax.random.normal(jax.random.key(0), (4, 8, 8, 16))
      >>> layer = IEBN(momentum=0.9)
      >>> variables = layer.init(jax.random.key(1), x, use_running_average=False)
      >>> sorted(variables["params"]), sorted(variables["batch_stats"])
      (['bias', 'gate_bias', 'gate_scale', 'scale'], ['mean', 'var'])
      >>> y, updated = layer.apply(variables, x, use_running_average=False, mutable=["batch_stats"])
      >>> round(float(y.std()), 3)
      0.269
    """


class GatedGroupNorm(InstanceGate, nn.GroupNorm):
    """Group norm (Wu and He, arXiv 1803.08494) with IEBN's gate (Liang et al., arXiv 1908.04008).

        gate = sigmoid(gate_scale * m + gate_bias)
        y    = group_normalised(x) * scale * gate + bias

    Here m is each example's mean over its spatial axes, before it is normalised. Group norm has no batch
    noise, so this layer tests whether the gate helps for another reason. It has the fields of
    `flax.linen.GroupNorm` and of `InstanceGate`.

    Flax's default of 32 groups must divide the channels, so a narrow layer needs `num_groups`. The gate
    starts at 0.269, and shrinks the output by that factor. `use_fast_variance` has no effect.

    The statistics and the gate cover every position, so the layer is not causal.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jax.random.normal(jax.random.key(0), (2, 4, 4, 8))
      >>> y, variables = GatedGroupNorm(num_groups=2).init_with_output(jax.random.key(1), x)
      >>> round(float(y.std()), 3)
      0.269
    """

    @nn.compact
    def __call__(
        self, x: Float[Array, " batch *shape"], *, mask: Bool[Array, "..."] | None = None
    ) -> Float[Array, " batch *shape"]:
        """Normalises and gates each example.

        Args:
          x: The batch, with the channels last.
          mask: True for the entries that count towards the statistics and the gate. It has the shape of `x`
            without the features, such as [batch, length], or else broadcasts to `x`. Masked entries reach
            no other output, even if they are NaN.

        Returns:
          An array of the same shape.
        """
        return _normalise_and_gate(self, x, Features.of(x, -1), mask, causal=False)


class GatedLayerNorm(InstanceGate, nn.LayerNorm):
    """Layer norm (Ba et al., arXiv 1607.06450) with IEBN's gate (Liang et al., arXiv 1908.04008).

        gate = sigmoid(gate_scale * m + gate_bias)
        y    = layer_normalised(x) * scale * gate + bias

    Here m is each example's mean over all axes but the batch and the features, before it is normalised.
    The layer has the fields of `flax.linen.LayerNorm` and of `InstanceGate`.

    By default m covers all positions, so each output depends on later inputs. A model that predicts the next
    token needs `causal=True`. The gate starts at 0.269, and shrinks the output by that factor.
    `use_fast_variance` has no effect.

    Attributes:
      causal: At each position, m is the mean of that position and those before it. Several spatial axes are
        read row by row. `reduction_axes` must then hold no spatial axis.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jax.random.normal(jax.random.key(0), (2, 10, 8))
      >>> y, variables = GatedLayerNorm().init_with_output(jax.random.key(1), x)
      >>> round(float(y.std()), 3)
      0.269
    """

    causal: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(
        self, x: Float[Array, " batch *shape"], *, mask: Bool[Array, "..."] | None = None
    ) -> Float[Array, " batch *shape"]:
        """Normalises and gates each example.

        Args:
          x: The batch.
          mask: True for the entries that count towards the statistics and the gate. It has the shape of `x`
            without the features, such as [batch, length], or else broadcasts to `x`. Masked entries reach
            no other output, even if they are NaN.

        Returns:
          An array of the same shape.
        """
        features = Features.of(x, self.feature_axes)
        if self.causal and set(Features.of(x, self.reduction_axes).axes) & set(features.other_axes[1:]):
            raise ValueError(
                f"causal=True cannot hold with reduction_axes={self.reduction_axes}, whose statistics "
                "cover later positions"
            )
        return _normalise_and_gate(self, x, features, mask, self.causal)


def _normalise_and_gate(
    layer: GatedGroupNorm | GatedLayerNorm, x: Array, features: Features, mask: Array | None, causal: bool
) -> Array:
    chex.assert_scalar_positive(x.ndim - 1)
    spatial_axes = features.other_axes[1:]
    scale, bias, dtype = scale_and_bias(layer, x, features)
    mask = full_mask(mask, x, features.axes)
    x = tame_masked(at_least_float32(x), mask)
    average = mean_so_far if causal else example_mean
    scale, bias = layer.modulate(scale, bias, lambda: average(x, spatial_axes, mask), features)
    return jnp.asarray(_normalised(layer, x, mask) * scale + bias, dtype)


def _normalised(layer: nn.GroupNorm | nn.LayerNorm, x: Array, mask: Array | None) -> Array:
    """The norm before its scale and bias. With no mask it is Flax's own."""
    axis_name = None if layer.is_initializing() else layer.axis_name  # no mapped axis is bound during init
    flax_norm = nn.GroupNorm if isinstance(layer, nn.GroupNorm) else nn.LayerNorm
    settings = {field.name: getattr(layer, field.name) for field in dataclasses.fields(flax_norm)}
    settings.update(use_scale=False, use_bias=False, use_fast_variance=False, dtype=x.dtype)
    settings.update(parent=None, name=None, axis_name=axis_name)
    if mask is None:
        return cast(Array, flax_norm(**settings).apply({}, x))

    # Flax's statistics are 0 / 0 where all entries are masked, as at each padded position of a layer norm.
    shape = x.shape
    if isinstance(layer, nn.GroupNorm):
        jax.eval_shape(lambda: flax_norm(**settings).apply({}, x))  # Flax checks the groups and the axes
        *spatial_axes, _ = Features.of(x, layer.reduction_axes or tuple(range(1, x.ndim))).axes
        axes = (*spatial_axes, x.ndim)
        in_groups = (*shape[:-1], layer.num_groups or -1, layer.group_size or -1)
        x, mask = x.reshape(in_groups), mask.reshape(in_groups)
    else:
        axes = Features.of(x, layer.reduction_axes).axes
    pool = Pool(batch_axes=(), axis_name=axis_name, axis_index_groups=layer.axis_index_groups)
    moments = batch_moments(x, axes, pool, mask)
    has_statistics = pool.total(mask.sum(axes, keepdims=True)) > 0
    centred = jnp.where(has_statistics, x - moments.shift - moments.offset, 0)
    return (centred * lax.rsqrt(moments.var + layer.epsilon)).reshape(shape)
