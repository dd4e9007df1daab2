"""Looks inside any Flax model whose `__call__(x, *, train)` returns logits, through its own forward pass."""

from jaxgate.probes.maps import GateMaps, attention_maps, branch_maps, cbam_gates, grad_cam
from jaxgate.probes.statistics import GateSummary, NoiseRow, batch_noise, gate_statistics
from jaxgate.probes.taps import layer_outputs, layer_shapes, run_tapped

__all__ = [
    "GateMaps",
    "GateSummary",
    "NoiseRow",
    "attention_maps",
    "batch_noise",
    "branch_maps",
    "cbam_gates",
    "gate_statistics",
    "grad_cam",
    "layer_outputs",
    "layer_shapes",
    "run_tapped",
]
