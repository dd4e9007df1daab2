"""Summaries of a model's gates, by layer."""

import math
from collections import OrderedDict
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgate.probes.compiled import compiled_for
from jaxgate.probes.taps import sown

SATURATION_MARGIN = 0.05
_GATES = ("instance_gate", "channel_gate", "spatial_gate")


def _summarise(model: nn.Module, variables: Any, images: jax.Array) -> dict[str, dict[str, jax.Array]]:
    summary: dict[str, dict[str, jax.Array]] = OrderedDict()  # jit would sort a dict's layers by name
    found = sown(model, variables, images, [*_GATES, "attention_weight", "quotient_fraction"])
    for (layer, kind), value in found.items():
        if kind in _GATES:
            # Relative to the first image, so that a constant gate gives exactly 0.
            values = {f"{kind}_mean": value.mean(), f"{kind}_spread": (value - value[:1]).std(0).mean()}
        elif kind == "attention_weight":
            values = {kind: value}
        else:
            values = {"quotient_saturation": (jnp.abs(value - 0.5) > 0.5 - SATURATION_MARGIN).mean()}
        summary.setdefault(layer, {}).update(values)
    return summary


def gate_statistics(model: nn.Module, variables: Any, images: Any) -> dict[str, dict[str, float]]:
    """By layer, whichever of these apply, on normalised `images`:

    - `instance_gate_mean`, and `instance_gate_spread`: the gate's standard deviation between images,
      averaged over channels. A spread of 0 is only a rescaling. The same for CBAM's and SE's gates.
    - `attention_weight`: the w of a weighted residual.
    - `quotient_saturation`: the share of multipliers within 5% of either end of (0, alpha).
    """
    summary = compiled_for(model, "gates", partial(_summarise, model))(variables, images)
    return {
        layer: {name: float(value) for name, value in values.items() if math.isfinite(value)}
        for layer, values in jax.device_get(summary).items()
    }
