"""Measures batch noise: how much one example depends on which others share its batch."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgate.errors import InputError
from jaxgate.probes.compiled import compiled_for
from jaxgate.probes.taps import check_layers, layer_shapes, run_tapped

_NORMS = (nn.BatchNorm, nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm)


def _first_example(
    model: nn.Module, layers: Collection[str], variables: Any, images: jax.Array, label: jax.Array
) -> dict[str, dict[str, jax.Array]]:
    """Each layer's output for example 0, and the gradient of that example's own loss there."""

    def wanted(name: str, _: nn.Module) -> bool:
        return name in layers

    def loss(nudges: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
        logits, outputs = run_tapped(model, variables, images, wanted, nudges, train=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits[0].astype(jnp.float32), label), outputs

    zeros = {name: jnp.zeros(shape) for name, shape in layer_shapes(model, variables, images, wanted).items()}
    gradients, outputs = jax.grad(loss, has_aux=True)(zeros)
    return jax.tree.map(lambda x: x[0].astype(jnp.float32), {"activation": outputs, "gradient": gradients})


def _noise_to_signal(draws: np.ndarray) -> float:
    """Variance across draws over mean square: 0 for no noise, about 1 for nothing but noise."""
    draws = draws.astype(np.float64)
    power = np.square(draws).mean()
    return float((draws - draws[0]).var(0, ddof=1).mean() / power) if 0 < power < np.inf else np.nan


def batch_noise(
    model: nn.Module,
    variables: Any,
    images: Any,
    labels: Any,
    *,
    batch_sizes: Sequence[int] = (8, 32, 128),
    layers: Collection[str] | None = None,
    draws: int = 16,
    examples: int = 8,
    seed: int = 0,
) -> list[dict[str, Any]]:
    """Holds an example fixed, redraws its batch companions, and measures what changes, in training mode.

    Noise is the variance across draws divided by the mean square, averaged over `examples`. A constant
    rescaling therefore changes nothing.

    Args:
      images, labels: the pool of normalised images. Make it several times the largest batch.
      layers: the default is every norm layer.

    Returns:
      Rows with `layer`, `batch_size`, and the noise of the `activation` and of the `gradient`. A value is
      None where there was no finite signal.
    """
    images, labels = np.asarray(images), np.asarray(labels)
    if (
        draws < 2
        or min(batch_sizes) < 2
        or not 1 <= examples <= len(images)
        or max(batch_sizes) > len(images)
    ):
        raise InputError(
            f"the probe needs 2 or more draws, and batches of 2 to the pool's {len(images)} images"
        )
    if layers is None:
        layers = layer_shapes(model, variables, images[:2], lambda _, layer: isinstance(layer, _NORMS))
    else:
        check_layers(layers, layer_shapes(model, variables, images[:2]))
    names = tuple(layers)
    measure = compiled_for(model, "noise", partial(_first_example, model, names), names)
    variables, random = jax.device_put(variables), np.random.RandomState(seed)
    fixed = random.permutation(len(images))[:examples]

    rows = []
    for size in batch_sizes if names else ():
        ratios = []
        for example in fixed:
            others = np.delete(np.arange(len(images)), example)
            batches = (
                np.append(example, random.choice(others, size - 1, replace=False)) for _ in range(draws)
            )
            seen = [measure(variables, images[batch], labels[example]) for batch in batches]
            ratios.append(jax.tree.map(lambda *each: _noise_to_signal(np.stack(each)), *seen))
        for name in names:
            row: dict[str, Any] = {"layer": name, "batch_size": size}
            for kind in ("activation", "gradient"):
                finite = [ratio[kind][name] for ratio in ratios if np.isfinite(ratio[kind][name])]
                row[kind] = float(np.mean(finite)) if finite else None
            rows.append(row)
    return rows
