"""Pictures of what attention layers and blocks do, as arrays by layer name."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxgate.errors import InputError
from jaxgate.probes.taps import layer_outputs, layer_shapes, sown


def attention_maps(
    model: nn.Module, variables: Any, images: Any, pixel: tuple[int, int] | None = None
) -> dict[str, np.ndarray]:
    """Where the input's `pixel` (row, column; the centre by default) looks: [images, heads, H, W]."""
    height, width = images.shape[1:3]
    row, column = pixel or (height // 2, width // 2)
    if not (0 <= row < height and 0 <= column < width):
        raise InputError(f"the pixel ({row}, {column}) lies outside the network's {height}x{width} input")
    shapes = layer_shapes(model, variables, images)
    found = jax.jit(lambda v, x: sown(model, v, x, ["query_and_key"]))(variables, images)
    maps = {}
    for (layer, _), (query, key) in found.items():
        rows, columns = shapes[layer][1:3]
        position = row * rows // height * columns + column * columns // width
        weights = jax.nn.softmax((query[:, :, position, None] * key).sum(-1))
        maps[layer] = np.asarray(weights).reshape(*weights.shape[:2], rows, columns)
    return maps


def cbam_gates(model: nn.Module, variables: Any, images: Any) -> dict[str, dict[str, np.ndarray]]:
    """Each CBAM's "channel_gate" [images, C] and "spatial_gate" [images, H, W]. SE has only the first."""
    found = jax.jit(lambda v, x: sown(model, v, x, ["channel_gate", "spatial_gate"]))(variables, images)
    gates: dict[str, dict[str, np.ndarray]] = {}
    for (layer, kind), gate in found.items():
        gates.setdefault(layer, {})[kind] = np.asarray(
            gate[:, 0, 0] if kind == "channel_gate" else gate[..., 0]
        )
    return gates


def branch_maps(model: nn.Module, variables: Any, images: Any, blocks: int = 3) -> dict[str, np.ndarray]:
    """What the first blocks multiply by (quotient) or add (ResNet): [images, H, W, C]."""
    names = [name for name in layer_shapes(model, variables, images) if name.endswith("/branch")][:blocks]
    outputs = layer_outputs(model, variables, images, names) if names else {}
    return {name.removesuffix("/branch"): np.asarray(x, np.float32) for name, x in outputs.items()}
