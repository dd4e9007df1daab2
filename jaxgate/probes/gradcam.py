"""Grad-CAM (Selvaraju et al., arXiv 1610.02391)."""

from collections.abc import Sequence
from typing import TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxgate._types import Variables
from jaxgate.errors import InputError
from jaxgate.probes.taps import Images, check_layers, layer_shapes, run_tapped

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
    shapes = _feature_map_shapes(model, variables, images)
    layer = layer or list(shapes)[-1]
    check_layers([layer], shapes)

    def evidence(nudge: Array, variables: Variables, images: Images) -> tuple[Array, Array]:
        logits, outputs = run_tapped(model, variables, images, lambda name, _: name == layer, {layer: nudge})
        chosen = _choose_classes(logits, classes)
        return jnp.take_along_axis(logits, chosen[:, None], -1).sum(), outputs[layer]

    gradient_and_maps = jax.jit(jax.grad(evidence, has_aux=True))
    gradient, maps = gradient_and_maps(jnp.zeros(shapes[layer]), variables, images)
    channel_weights = np.asarray(gradient).mean((1, 2), keepdims=True)
    weighted_sum = (channel_weights * np.asarray(maps, np.float32)).sum(-1)
    cam = np.maximum(weighted_sum, 0)
    peak = cam.max((1, 2), keepdims=True)
    return cam / np.where(peak > 0, peak, 1)


def _feature_map_shapes(model: nn.Module, variables: Variables, images: Images) -> dict[str, tuple[int, ...]]:
    every = layer_shapes(model, variables, images)
    shapes: dict[str, tuple[int, ...]] = {name: shape for name, shape in every.items() if len(shape) == 4}
    if not shapes:
        raise InputError("Grad-CAM needs a layer that puts out NHWC feature maps, and this model has none")
    return shapes


def _choose_classes(logits: Float[Array, "images classes"], classes: Classes | None) -> Int[Array, " images"]:
    if classes is None:
        return logits.argmax(-1)
    num_classes = logits.shape[-1]
    if not np.isin(classes, range(num_classes)).all():
        raise InputError(f"classes must lie in 0 to {num_classes - 1}; got {classes}")
    return jnp.broadcast_to(jnp.asarray(classes), len(logits))
