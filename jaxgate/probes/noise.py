"""Measures batch noise: how much one example depends on which others share its batch."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypedDict, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxgate._types import Variables
from jaxgate.errors import InputError
from jaxgate.probes.compiled import compiled_for
from jaxgate.probes.taps import Images, check_layers, layer_shapes, run_tapped

_NORMS = (nn.BatchNorm, nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm)

_Value = TypeVar("_Value")


class NoiseRow(TypedDict):
    """The batch noise at one layer and one batch size: 0 for no noise, and about 1 for nothing but noise.

    Attributes:
      layer: The layer's name.
      batch_size: The number of examples in each batch.
      activation: The noise of the layer's output, or None where there was no finite signal.
      gradient: The noise of the loss's gradient at that output, or None likewise.
    """

    layer: str
    batch_size: int
    activation: float | None
    gradient: float | None


class _ByLayer(NamedTuple, Generic[_Value]):
    """One value for each layer's output, and one for the gradient there."""

    activation: dict[str, _Value]
    gradient: dict[str, _Value]


def batch_noise(
    model: nn.Module,
    variables: Variables,
    images: Images,
    labels: Int[Array | np.ndarray, " images"],
    *,
    batch_sizes: Sequence[int] = (8, 32, 128),
    layers: Collection[str] | None = None,
    draws: int = 16,
    examples: int = 8,
    seed: int = 0,
) -> list[NoiseRow]:
    """Holds an example fixed, redraws its batch companions, and measures what changes, in training mode.

    Noise is the variance across draws divided by the mean square, averaged over the examples. A constant
    rescaling therefore changes nothing.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The pool of normalised images. Make it several times the largest batch, or the draws will
        be much alike and the noise will look too small.
      labels: The class of each image.
      batch_sizes: The sizes to measure at. The model is compiled once for each.
      layers: The layers' names. The default is every norm layer.
      draws: How many batches to draw for each example and size.
      examples: How many examples to hold fixed, one after another.
      seed: Decides which examples and companions are drawn.

    Returns:
      A row for each batch size and layer.

    Raises:
      InputError: A layer is unknown, there are fewer than 2 draws, or the pool cannot fill a batch.

    Examples:
      >>> import jaxgate
      >>> model = jaxgate.create_model("resnet8", num_classes=10, width=4)
      >>> images = jax.random.normal(jax.random.key(0), (32, 8, 8, 3))
      >>> labels = np.arange(32) % 10
      >>> variables = jax.jit(lambda: model.init(jax.random.key(1), images, train=False))()
      >>> (row,) = batch_noise(model, variables, images, labels, batch_sizes=[4], layers=["stage1"])
      >>> row["layer"], row["batch_size"], 0 < row["activation"] < 1
      ('stage1', 4, True)
    """
    images = np.asarray(images)
    labels = np.asarray(labels)
    pool_size = len(images)
    batches_fit = min(batch_sizes) >= 2 and max(batch_sizes) <= pool_size
    if draws < 2 or not batches_fit or not 1 <= examples <= pool_size:
        raise InputError(
            f"the probe needs 2 or more draws, and batches of 2 to the pool's {pool_size} images"
        )
    names = _layers_to_measure(model, variables, images[:2], layers)
    if not names:
        return []

    measure = compiled_for(model, "noise", partial(_first_example, model, names), names)
    variables = jax.device_put(variables)
    random = np.random.RandomState(seed)
    fixed_examples = random.permutation(pool_size)[:examples]

    def noise_of(example: int, batch_size: int) -> _ByLayer[float]:
        batches = [_draw_batch(random, example, batch_size, pool_size) for _ in range(draws)]
        by_draw = [measure(variables, images[batch], labels[example]) for batch in batches]
        return jax.tree.map(lambda *values: _noise_to_signal(np.stack(values)), *by_draw)

    rows: list[NoiseRow] = []
    for batch_size in batch_sizes:
        by_example = [noise_of(example, batch_size) for example in fixed_examples]
        for name in names:
            activation = _finite_mean([noise.activation[name] for noise in by_example])
            gradient = _finite_mean([noise.gradient[name] for noise in by_example])
            rows.append(NoiseRow(layer=name, batch_size=batch_size, activation=activation, gradient=gradient))
    return rows


def _layers_to_measure(
    model: nn.Module, variables: Variables, images: Images, layers: Collection[str] | None
) -> tuple[str, ...]:
    if layers is None:
        return tuple(layer_shapes(model, variables, images, lambda _, layer: isinstance(layer, _NORMS)))
    check_layers(layers, layer_shapes(model, variables, images))
    return tuple(layers)


def _draw_batch(
    random: np.random.RandomState, example: int, batch_size: int, pool_size: int
) -> Int[np.ndarray, " batch"]:
    """The indices of a batch that starts with `example`."""
    others = np.delete(np.arange(pool_size), example)
    companions = random.choice(others, batch_size - 1, replace=False)
    return np.append(example, companions)


def _first_example(
    model: nn.Module, layers: Collection[str], variables: Variables, images: Images, label: Int[Array, ""]
) -> _ByLayer[Array]:
    """Each layer's output for example 0, and the gradient of that example's own loss there."""

    def wanted(name: str, _: nn.Module) -> bool:
        return name in layers

    def loss(nudges: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        logits, outputs = run_tapped(model, variables, images, wanted, nudges, train=True)
        own_logits = logits[0].astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(own_logits, label), outputs

    shapes = layer_shapes(model, variables, images, wanted)
    zeros = {name: jnp.zeros(shape) for name, shape in shapes.items()}
    gradients, outputs = jax.grad(loss, has_aux=True)(zeros)
    return jax.tree.map(lambda x: x[0].astype(jnp.float32), _ByLayer(outputs, gradients))


def _noise_to_signal(draws: Float[np.ndarray, "draws ..."]) -> float:
    """The variance across draws over the mean square, or NaN where there is no finite signal."""
    draws = draws.astype(np.float64)
    power = np.square(draws).mean()
    if not 0 < power < np.inf:
        return np.nan
    # Relative to the first draw, so that equal draws give exactly 0.
    variance = (draws - draws[0]).var(0, ddof=1).mean()
    return float(variance / power)


def _finite_mean(values: Sequence[float]) -> float | None:
    finite = [value for value in values if np.isfinite(value)]
    return float(np.mean(finite)) if finite else None
