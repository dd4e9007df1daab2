"""IEBN's gate (Liang et al., arXiv 1908.04008), which any norm layer can carry."""

import math
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgate.layers.affine import Features
from jaxgate.layers.common import check_choice

GATE_PARAMETERS = ("gate_scale", "gate_bias")
_ELEMENTWISE = {"sigmoid": nn.sigmoid, "tanh": jnp.tanh, "relu": nn.relu}


class InstanceGate(nn.Module):
    """gate[b, c] = sigmoid(gate_scale[c] * m[b, c] + gate_bias[c]), with m the input's spatial mean.

    Attributes:
      frozen_gate: compute the gate from the two initial values. The parameters stay in the tree and are
        never read, so their gradient is zero and not even weight decay can move the gate.
      gate_operator: "linear" as above; "identity" for sigmoid(m), with no parameters; or "dense", where
        `gate_scale` is a matrix across channels that starts as `gate_scale_init` times the identity.
      gate_position: what the gate multiplies: the "scale", the "bias" or "both".
      gate_activation: "sigmoid", "tanh", "relu", or "softmax" across channels.
      gate_scale_init, gate_bias_init: the initial values. The defaults give a gate of 0.269.
    """

    frozen_gate: bool = False
    gate_operator: Literal["linear", "identity", "dense"] = "linear"
    gate_position: Literal["scale", "bias", "both"] = "scale"
    gate_activation: Literal["sigmoid", "tanh", "relu", "softmax"] = "sigmoid"
    gate_scale_init: float = 0.0
    gate_bias_init: float = -1.0

    @nn.nowrap
    def activate_gate(self, logits: jax.Array, feature_axes: tuple[int, ...]) -> jax.Array:
        check_choice("gate_activation", self.gate_activation, (*_ELEMENTWISE, "softmax"))
        if self.gate_activation == "softmax":
            return jax.nn.softmax(logits, feature_axes)
        return _ELEMENTWISE[self.gate_activation](logits)  # type: ignore[operator]

    @nn.nowrap
    def _gate_logits(self, mean: jax.Array, features: Features) -> jax.Array:
        check_choice("gate_operator", self.gate_operator, ("linear", "identity", "dense"))
        if self.gate_operator == "identity":
            if self.frozen_gate:
                raise ValueError("frozen_gate has no meaning with gate_operator='identity'")
            return mean
        dense, size, dtype = self.gate_operator == "dense", math.prod(features.shape), self.param_dtype
        unit = jnp.eye(size, dtype=dtype) if dense else jnp.ones(features.shape, dtype)
        weight = self.param("gate_scale", lambda key: self.gate_scale_init * unit)
        bias = self.param("gate_bias", nn.initializers.constant(self.gate_bias_init), features.shape, dtype)
        if self.frozen_gate:
            if self.gate_scale_init == 0:
                return jnp.full_like(mean, self.gate_bias_init)
            return self.gate_scale_init * mean + self.gate_bias_init
        if not dense:
            return features.expand(weight) * mean + features.expand(bias)
        trailing = tuple(range(-len(features.axes), 0))
        moved = jnp.moveaxis(mean, features.axes, trailing)
        mixed = (moved.reshape(-1, size) @ weight.astype(mean.dtype)).reshape(moved.shape)
        return jnp.moveaxis(mixed, trailing, features.axes) + features.expand(bias)

    @nn.nowrap
    def modulate(
        self, scale: jax.Array, bias: jax.Array, own_mean: Callable[[], jax.Array], features: Features
    ) -> tuple[jax.Array, jax.Array]:
        check_choice("gate_position", self.gate_position, ("scale", "bias", "both"))
        gate = self.activate_gate(self._gate_logits(own_mean(), features), features.axes)
        self.sow("intermediates", "instance_gate", gate)
        return (
            scale if self.gate_position == "bias" else scale * gate,
            bias if self.gate_position == "scale" else bias * gate,
        )
