"""Pictures of what attention layers and blocks do, as arrays by layer name."""

from typing import TypedDict

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Float

from jaxgate._types import Variables
from jaxgate.errors import InputError
from jaxgate.probes.taps import Images, layer_outputs, layer_shapes, sown


class GateMaps(TypedDict, total=False):
    """The gates that one layer applied to each image.

    Attributes:
      channel_gate: The gate on each channel.
      spatial_gate: The gate on each pixel. Squeeze-and-excitation has none.
    """

    channel_gate: Float[np.ndarray, "images channels"]
    spatial_gate: Float[np.ndarray, "images rows columns"]


def attention_maps(
    model: nn.Module, variables: Variables, images: Images, pixel: tuple[int, int] | None = None
) -> dict[str, Float[np.ndarray, "images heads rows columns"]]:
    """Shows where one pixel looks, in each `SelfAttention` and `MultiHeadAttention` layer.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The normalised images.
      pixel: A row and a column of the input. The default is the centre.

    Returns:
      The attention weights by layer, at the layer's resolution. Each map sums to 1. A layer under a
      control computes no weights, and is left out.

    Raises:
      InputError: The pixel lies outside the images.

    Examples:
      >>> import jaxgate
      >>> model = jaxgate.create_model("resnet8", num_classes=10, width=4, attention="self")
      >>> images = jax.random.normal(jax.random.key(0), (2, 8, 8, 3))
      >>> variables = jax.jit(lambda: model.init(jax.random.key(1), images, train=False))()
      >>> [weights.shape for weights in attention_maps(model, variables, images).values()]
      [(2, 1, 8, 8), (2, 1, 4, 4), (2, 1, 2, 2)]
    """
    height, width = images.shape[1:3]
    row, column = pixel or (height // 2, width // 2)
    if not (0 <= row < height and 0 <= column < width):
        raise InputError(f"the pixel ({row}, {column}) lies outside the network's {height}x{width} input")
    shapes = layer_shapes(model, variables, images)
    collect = jax.jit(lambda variables, images: sown(model, variables, images, ["query_and_key"]))

    maps = {}
    for (layer, _), (query, key) in collect(variables, images).items():
        rows, columns = shapes[layer][1:3]
        layer_row = row * rows // height
        layer_column = column * columns // width
        position = layer_row * columns + layer_column
        scores = (query[:, :, position, None] * key).sum(-1)
        weights = np.asarray(jax.nn.softmax(scores))
        maps[layer] = weights.reshape(*weights.shape[:2], rows, columns)
    return maps


def cbam_gates(model: nn.Module, variables: Variables, images: Images) -> dict[str, GateMaps]:
    """Reads the gates of each `CBAM` and `SqueezeExcite` layer.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The normalised images.

    Returns:
      The gates by layer. A layer under the identity control has none, and is left out.
    """
    kinds = ["channel_gate", "spatial_gate"]
    collect = jax.jit(lambda variables, images: sown(model, variables, images, kinds))

    by_layer: dict[str, GateMaps] = {}
    for (layer, kind), gate in collect(variables, images).items():
        gates = by_layer.setdefault(layer, {})
        if kind == "channel_gate":
            gates["channel_gate"] = np.asarray(gate[:, 0, 0])
        else:
            gates["spatial_gate"] = np.asarray(gate[..., 0])
    return by_layer


def branch_maps(
    model: nn.Module, variables: Variables, images: Images, blocks: int = 3
) -> dict[str, Float[np.ndarray, "images rows columns channels"]]:
    """Reads what the first blocks add to their shortcuts or, in a quotient network, multiply them by.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The normalised images.
      blocks: How many blocks to read.

    Returns:
      The output of each block's branch, by the block's name.
    """
    branches = [name for name in layer_shapes(model, variables, images) if name.endswith("/branch")]
    first_branches = branches[:blocks]
    if not first_branches:
        return {}
    outputs = layer_outputs(model, variables, images, first_branches)
    return {name.removesuffix("/branch"): np.asarray(x, np.float32) for name, x in outputs.items()}
