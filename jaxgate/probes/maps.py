"""Pictures of what a network looks at, as arrays: Grad-CAM, attention, gates and branches."""

from collections.abc import Sequence
from typing import TypeAlias, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgate._types import Variables
from jaxgate.errors import InputError
from jaxgate.probes.taps import Images, check_layers, layer_outputs, layer_shapes, run_tapped, sown

Classes: TypeAlias = int | Sequence[int] | Int[Array | np.ndarray, " images"]
"""One class for all the images, or one for each."""


def grad_cam(
    model: nn.Module,
    variables: Variables,
    images: Images,
    layer: str | None = None,
    classes: Classes | None = None,
) -> Float[np.ndarray, "images rows columns"]:
    """Shows where a model finds its evidence for a class (Selvaraju et al., arXiv 1610.02391).

        weight[c] = mean over pixels of d logit / d A[c]
        map       = relu(sum over channels of weight[c] * A[c])

    Here A is a layer's feature maps. Each map is scaled to a peak of 1, so brightness cannot be compared
    between images.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The normalised images.
      layer: The layer's name. The default is the last layer that puts out feature maps.
      classes: One class, or one for each image. The default is each image's predicted class.

    Returns:
      A map for each image, at the layer's resolution. A map with no positive value is all zeros.

    Raises:
      InputError: The model has no such layer or class, or no layer that puts out feature maps.

    Examples:
      >>> import jaxgate
      >>> model = jaxgate.create_model("resnet8", num_classes=10, width=4)
      >>> images = jax.random.normal(jax.random.key(0), (2, 8, 8, 3))
      >>> variables = jax.jit(lambda: model.init(jax.random.key(1), images, train=False))()
      >>> grad_cam(model, variables, images, layer="stage2", classes=3).shape
      (2, 4, 4)
    """
    shapes = {
        name: shape for name, shape in layer_shapes(model, variables, images).items() if len(shape) == 4
    }
    if not shapes:
        raise InputError("Grad-CAM needs a layer that puts out NHWC feature maps, and this model has none")
    layer = layer or list(shapes)[-1]
    check_layers([layer], shapes)

    def evidence(nudge: Array, variables: Variables, images: Images) -> tuple[Array, Array]:
        logits, outputs = run_tapped(model, variables, images, lambda name, _: name == layer, {layer: nudge})
        if classes is not None and not np.isin(classes, range(logits.shape[-1])).all():
            raise InputError(f"classes must lie in 0 to {logits.shape[-1] - 1}; got {classes}")
        chosen = logits.argmax(-1) if classes is None else jnp.broadcast_to(jnp.asarray(classes), len(logits))
        return jnp.take_along_axis(logits, chosen[:, None], -1).sum(), outputs[layer]

    gradient_and_maps = jax.jit(jax.grad(evidence, has_aux=True))
    gradient, maps = gradient_and_maps(jnp.zeros(shapes[layer]), variables, images)
    channel_weights = np.asarray(gradient).mean((1, 2), keepdims=True)
    weighted_sum = (channel_weights * np.asarray(maps, np.float32)).sum(-1)
    cam = np.maximum(weighted_sum, 0)
    peak = cam.max((1, 2), keepdims=True)
    return cam / np.where(peak > 0, peak, 1)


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
        position = (row * rows // height) * columns + column * columns // width
        scores = (query[:, :, position, None] * key).sum(-1)
        weights = np.asarray(jax.nn.softmax(scores))
        maps[layer] = weights.reshape(*weights.shape[:2], rows, columns)
    return maps


class GateMaps(TypedDict, total=False):
    """The gates that one layer applied to each image.

    Attributes:
      channel_gate: The gate on each channel.
      spatial_gate: The gate on each pixel. Squeeze-and-excitation has none.
    """

    channel_gate: Float[np.ndarray, "images channels"]
    spatial_gate: Float[np.ndarray, "images rows columns"]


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
    outputs = layer_outputs(model, variables, images, branches[:blocks]) if branches else {}
    return {name.removesuffix("/branch"): np.asarray(x, np.float32) for name, x in outputs.items()}
