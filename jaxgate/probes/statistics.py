"""What a run can record of its network: how open its gates are, and its batch noise."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypedDict, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxgate._types import PyTree, Variables
from jaxgate.errors import InputError
from jaxgate.probes.taps import Images, check_layers, layer_shapes, run_tapped, sown

SATURATION_MARGIN = 0.05
_GATES = ("instance_gate", "channel_gate", "spatial_gate", "attention_weight", "quotient_fraction")
_NORMS = (nn.BatchNorm, nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm)

_latest: dict[object, tuple[nn.Module, tuple[object, ...], Callable[..., PyTree]]] = {}


def _compiled(probe: Callable[..., PyTree], model: nn.Module, *settings: object) -> Callable[..., PyTree]:
    """Keeps each probe's latest program. The model goes by identity: one with a list field has no hash."""
    if probe not in _latest or _latest[probe][0] is not model or _latest[probe][1] != settings:
        _latest[probe] = model, settings, jax.jit(partial(probe, model, *settings))
    return _latest[probe][2]


class GateSummary(TypedDict, total=False):
    """What one layer's gates do. It holds the entries that apply to the layer and are finite.

    A spread is a gate's standard deviation between images, averaged over the gate's entries. A gate with
    a spread of 0 is only a rescaling.

    Attributes:
      instance_gate_mean: The mean of a gated norm's gate.
      instance_gate_spread: Its spread.
      channel_gate_mean: The mean of the channel gate of CBAM or of squeeze-and-excitation.
      channel_gate_spread: Its spread.
      spatial_gate_mean: The mean of CBAM's spatial gate.
      spatial_gate_spread: Its spread.
      attention_weight: The w of a weighted residual, x + w F(x).
      quotient_saturation: The share of a quotient block's ratios within 5% of either end of (0, alpha).
    """

    instance_gate_mean: float
    instance_gate_spread: float
    channel_gate_mean: float
    channel_gate_spread: float
    spatial_gate_mean: float
    spatial_gate_spread: float
    attention_weight: float
    quotient_saturation: float


def gate_statistics(model: nn.Module, variables: Variables, images: Images) -> dict[str, GateSummary]:
    """Measures how open a model's gates are, and how much they vary between images, in evaluation mode.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The normalised images.

    Returns:
      A summary for each layer that has a gate, by name and in the order of the calls.

    Examples:
      A new IEBN gives every image the same gate.

      >>> import jaxgate
      >>> model = jaxgate.create_model("resnet8", num_classes=10, width=4, norm="iebn")
      >>> images = jax.random.normal(jax.random.key(0), (4, 8, 8, 3))
      >>> variables = jax.jit(lambda: model.init(jax.random.key(1), images, train=False))()
      >>> first, *later = gate_statistics(model, variables, images).values()
      >>> round(first["instance_gate_mean"], 3), first["instance_gate_spread"]
      (0.269, 0.0)
    """
    by_layer = jax.device_get(_compiled(_summarise_gates, model)(variables, images))
    return {
        layer: cast(
            GateSummary, {name: float(value) for name, value in summary.items() if np.isfinite(value)}
        )
        for layer, summary in by_layer.items()
    }


def _summarise_gates(model: nn.Module, variables: Variables, images: Images) -> dict[str, dict[str, Array]]:
    by_layer: dict[str, dict[str, Array]] = OrderedDict()  # jit would sort a dict's layers by name
    for (layer, kind), value in sown(model, variables, images, _GATES).items():
        summary = by_layer.setdefault(layer, {})
        if kind == "attention_weight":
            summary[kind] = value
        elif kind == "quotient_fraction":
            summary["quotient_saturation"] = (jnp.abs(value - 0.5) > 0.5 - SATURATION_MARGIN).mean()
        else:
            summary[f"{kind}_mean"] = value.mean()
            # Relative to the first image, so that a constant gate gives exactly 0.
            summary[f"{kind}_spread"] = (value - value[:1]).std(0).mean()
    return by_layer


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
    images, labels, pool_size = np.asarray(images), np.asarray(labels), len(images)
    batches_fit = min(batch_sizes) >= 2 and max(batch_sizes) <= pool_size
    if draws < 2 or not batches_fit or not 1 <= examples <= pool_size:
        raise InputError(
            f"the probe needs 2 or more draws, and batches of 2 to the pool's {pool_size} images"
        )
    if layers is None:
        layers = layer_shapes(model, variables, images[:2], lambda _, layer: isinstance(layer, _NORMS))
    else:
        check_layers(layers, layer_shapes(model, variables, images[:2]))
    if not layers:
        return []
    measure, variables = _compiled(_first_example, model, tuple(layers)), jax.device_put(variables)
    random = np.random.RandomState(seed)
    fixed_examples = random.permutation(pool_size)[:examples]

    def noise_of(example: int, batch_size: int) -> tuple[dict[str, float], dict[str, float]]:
        others = np.delete(np.arange(pool_size), example)
        companions = [random.choice(others, batch_size - 1, replace=False) for _ in range(draws)]
        by_draw = [
            measure(variables, images[np.append(example, rest)], labels[example]) for rest in companions
        ]
        return jax.tree.map(lambda *values: _noise_to_signal(np.stack(values)), *by_draw)

    rows = []
    for size in batch_sizes:
        by_example = [noise_of(example, size) for example in fixed_examples]
        activation, gradient = jax.tree.map(lambda *values: _finite_mean(values), *by_example)
        rows += [
            NoiseRow(layer=n, batch_size=size, activation=activation[n], gradient=gradient[n]) for n in layers
        ]
    return rows


def _first_example(
    model: nn.Module, layers: Collection[str], variables: Variables, images: Images, label: Int[Array, ""]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Each layer's output for example 0, and the gradient of that example's own loss there."""

    def wanted(name: str, _: nn.Module) -> bool:
        return name in layers

    def loss(nudges: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        logits, outputs = run_tapped(model, variables, images, wanted, nudges, train=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits[0].astype(jnp.float32), label), outputs

    zeros = {name: jnp.zeros(shape) for name, shape in layer_shapes(model, variables, images, wanted).items()}
    gradients, outputs = jax.grad(loss, has_aux=True)(zeros)
    return jax.tree.map(lambda x: x[0].astype(jnp.float32), (outputs, gradients))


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
