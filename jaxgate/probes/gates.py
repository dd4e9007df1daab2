"""Summaries of a model's gates, by layer."""

import math
from collections import OrderedDict
from functools import partial
from typing import TypedDict, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgate._types import Variables
from jaxgate.probes.compiled import compiled_for
from jaxgate.probes.taps import Images, sown

SATURATION_MARGIN = 0.05
_KINDS = ("instance_gate", "channel_gate", "spatial_gate", "attention_weight", "quotient_fraction")

_Scalars = dict[str, Float[Array, ""]]


class GateSummary(TypedDict, total=False):
    """What one layer's gates do. It holds the entries that apply to the layer and are finite.

    A spread is a gate's standard deviation between images, averaged over the gate's entries. A gate with
    a spread of 0 is only a rescaling.

    Attributes:
      instance_gate_mean: The mean of a gated norm's gate.
      instance_gate_spread: Its spread.
      channel_gate_mean: The mean of the channel gate of CBAM or of squeeze-and-excitation.
      channel_gate_spread: Its spread.
      spatial_gate_mean: The mean of CBAM's spatial gate.
      spatial_gate_spread: Its spread.
      attention_weight: The w of a weighted residual, x + w F(x).
      quotient_saturation: The share of a quotient block's ratios within 5% of either end of (0, alpha).
    """

    instance_gate_mean: float
    instance_gate_spread: float
    channel_gate_mean: float
    channel_gate_spread: float
    spatial_gate_mean: float
    spatial_gate_spread: float
    attention_weight: float
    quotient_saturation: float


def gate_statistics(model: nn.Module, variables: Variables, images: Images) -> dict[str, GateSummary]:
    """Measures how open a model's gates are, and how much they vary between images, in evaluation mode.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The normalised images.

    Returns:
      A summary for each layer that has a gate, by name and in the order of the calls.

    Examples:
      A new IEBN gives every image the same gate.

      >>> import jaxgate
      >>> model = jaxgate.create_model("resnet8", num_classes=10, width=4, norm="iebn")
      >>> images = jax.random.normal(jax.random.key(0), (4, 8, 8, 3))
      >>> variables = jax.jit(lambda: model.init(jax.random.key(1), images, train=False))()
      >>> first, *later = gate_statistics(model, variables, images).values()
      >>> round(first["instance_gate_mean"], 3), first["instance_gate_spread"]
      (0.269, 0.0)
    """
    summarise = compiled_for(model, "gates", partial(_summarise_layers, model))
    by_layer = jax.device_get(summarise(variables, images))
    return {layer: _finite_entries(scalars) for layer, scalars in by_layer.items()}


def _summarise_layers(model: nn.Module, variables: Variables, images: Images) -> dict[str, _Scalars]:
    by_layer: dict[str, _Scalars] = OrderedDict()  # jit would sort a dict's layers by name
    for (layer, kind), value in sown(model, variables, images, _KINDS).items():
        by_layer.setdefault(layer, {}).update(_summarise(kind, value))
    return by_layer


def _summarise(kind: str, value: Array) -> _Scalars:
    if kind == "attention_weight":
        return {kind: value}
    if kind == "quotient_fraction":
        saturated = jnp.abs(value - 0.5) > 0.5 - SATURATION_MARGIN
        return {"quotient_saturation": saturated.mean()}
    mean = value.mean()
    # Relative to the first image, so that a constant gate gives exactly 0.
    spread = (value - value[:1]).std(0).mean()
    return {f"{kind}_mean": mean, f"{kind}_spread": spread}


def _finite_entries(scalars: _Scalars) -> GateSummary:
    finite = {name: float(value) for name, value in scalars.items() if math.isfinite(value)}
    return cast(GateSummary, finite)
