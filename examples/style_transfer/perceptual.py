"""The perceptual loss of Gatys et al. (arXiv 1508.06576), on VGG-16 or on an imported ResNet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxgate import InputError
from jaxgate.interop import read_weights
from jaxgate.probes import run_tapped
from jaxgate.training import open_run

# Four feature maps, from fine to coarse, for images in [0, 1]. The second carries the content.
Features = Callable[[jax.Array], list[jax.Array]]

_VGG_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21))  # torchvision's indices, up to relu4_3
_RESNET_LAYERS = ("stem_norm", "stage1", "stage2")


def _vgg16(path: str) -> Features:
    weights = {name: np.asarray(value) for name, value in read_weights(path)[0].items()}
    needed = [
        f"features.{index}.{part}" for stage in _VGG_STAGES for index in stage for part in ("weight", "bias")
    ]
    if missing := [name for name in needed if name not in weights]:
        raise InputError(f"{path} is not torchvision's VGG-16: it has no {missing[0]}")

    def features(images: jax.Array) -> list[jax.Array]:
        x, maps = (images - jnp.array([0.485, 0.456, 0.406])) / jnp.array([0.229, 0.224, 0.225]), []
        for stage in _VGG_STAGES:
            for index in stage:
                kernel, bias = weights[f"features.{index}.weight"], weights[f"features.{index}.bias"]
                layout = ("NHWC", "OIHW", "NHWC")
                x = nn.relu(
                    jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout) + bias
                )
            maps.append(x)
            x = nn.max_pool(x, (2, 2), (2, 2))
        return maps

    return features


def _resnet(path: str) -> Features:
    run = open_run(path)
    variables = run.variables()

    def features(images: jax.Array) -> list[jax.Array]:
        normalised = run.preprocessing.normalise(images)
        _, outputs = run_tapped(run.model, variables, normalised, lambda name, _: name in _RESNET_LAYERS)
        # A ResNet has no layer at full resolution, so the pixels stand in for one.
        return [normalised, *(nn.relu(outputs[name]) for name in _RESNET_LAYERS)]

    return features


def load_features(path: str) -> Features:
    return _resnet(path) if Path(path).is_dir() else _vgg16(path)


def _gram(maps: jax.Array) -> jax.Array:
    return jnp.einsum("bhwc,bhwd->bcd", maps, maps) / (maps.shape[1] * maps.shape[2])


def make_objective(features: Features, style: jax.Array, style_weight: float) -> Callable[[Any, Any], Any]:
    """Both losses are relative to their targets' mean square, so one weight suits either network."""
    targets = jax.jit(lambda image: [_gram(maps) for maps in features(image[None])])(style)

    def relative_error(value: jax.Array, target: jax.Array) -> jax.Array:
        return jnp.square(value - target).mean() / (jnp.square(target).mean() + 1e-12)

    def objective(stylised: jax.Array, batch: Any) -> dict[str, jax.Array]:
        maps = features(stylised)
        content = relative_error(maps[1], features(batch["image"])[1])
        style = sum(map(relative_error, map(_gram, maps), targets)) / len(targets)
        return {"loss": content + style_weight * style, "content": content, "style": style}

    return objective
