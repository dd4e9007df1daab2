"""Looks inside any Flax model whose `__call__(x, *, train)` returns logits, through its own forward pass."""

from jaxgate.probes.gates import GateSummary, gate_statistics
from jaxgate.probes.gradcam import grad_cam
from jaxgate.probes.maps import GateMaps, attention_maps, branch_maps, cbam_gates
from jaxgate.probes.noise import NoiseRow, batch_noise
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
