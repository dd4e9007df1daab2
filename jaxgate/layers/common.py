"""Small pieces that several layers and backbones share."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import jax
from flax.typing import Dtype, Initializer

from jaxgate._kernels.conv import conv_general_dilated

LayerFactory = Callable[..., nn.Module]

he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
torch_uniform = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def check_choice(field: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{field} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def conv(
    features: int,
    size: int,
    *,
    name: str,
    strides: int = 1,
    groups: int = 1,
    use_bias: bool = False,
    kernel_init: Initializer = he_normal,
    dtype: Dtype | None = None,
) -> nn.Conv:
    """A square convolution padded as PyTorch pads: 'SAME' shifts the image at stride 2."""
    return nn.Conv(
        features,
        (size, size),
        strides,
        padding=size // 2,
        feature_group_count=groups,
        use_bias=use_bias,
        kernel_init=kernel_init,
        dtype=dtype,
        conv_general_dilated=conv_general_dilated,
        name=name,
    )


def apply_layer(factory: LayerFactory, x: jax.Array, *, name: str, train: bool) -> jax.Array:
    """Builds a layer and calls it, passing the mode under whichever name the layer uses."""
    accepted = inspect.signature(factory).parameters
    takes_name = "name" in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    layer = factory(name=name) if takes_name else factory()
    arguments = inspect.signature(layer.__call__).parameters
    modes = {"train": train, "use_running_average": not train, "deterministic": not train}
    return layer(x, **{key: value for key, value in modes.items() if key in arguments})


class Tap(nn.Module):
    """The identity. It gives a value a module path, so that probes can read or perturb it."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x
