"""Grad-CAM (Selvaraju et al., arXiv 1610.02391)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxgate.errors import InputError
from jaxgate.probes.taps import check_layers, layer_shapes, run_tapped


def grad_cam(
    model: nn.Module, variables: Any, images: Any, layer: str | None = None, classes: Any = None
) -> np.ndarray:
    """relu(sum_c mean(d logit / d A_c) A_c) for the feature maps A, scaled to a peak of 1.

    Args:
      images: normalised NHWC images.
      layer: the default is the last layer that puts out feature maps.
      classes: one class, or one for each image. The default is each image's predicted class.

    Returns:
      [images, height, width] at the layer's resolution. A map with no positive value is all zeros.
    """
    shapes = {
        name: shape for name, shape in layer_shapes(model, variables, images).items() if len(shape) == 4
    }
    if not shapes:
        raise InputError("Grad-CAM needs a layer that puts out NHWC feature maps, and this model has none")
    layer = layer or list(shapes)[-1]
    check_layers([layer], shapes)

    def evidence(nudge: jax.Array, variables: Any, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, outputs = run_tapped(model, variables, images, lambda name, _: name == layer, {layer: nudge})
        if classes is not None and not np.isin(classes, range(logits.shape[-1])).all():
            raise InputError(f"classes must lie in 0 to {logits.shape[-1] - 1}; got {classes}")
        chosen = logits.argmax(-1) if classes is None else jnp.broadcast_to(jnp.asarray(classes), len(logits))
        return jnp.take_along_axis(logits, chosen[:, None], -1).sum(), outputs[layer]

    gradient, maps = jax.jit(jax.grad(evidence, has_aux=True))(jnp.zeros(shapes[layer]), variables, images)
    weights = np.asarray(gradient).mean((1, 2), keepdims=True)
    cam = np.maximum((weights * np.asarray(maps, np.float32)).sum(-1), 0)
    peak = cam.max((1, 2), keepdims=True)
    return cam / np.where(peak > 0, peak, 1)
