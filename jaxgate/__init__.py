"""Gated ResNet blocks for Flax, and fair trials of whether a block helps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxgate.errors import InputError
    from jaxgate.layers import (
        CBAM,
        IEBN,
        BatchNorm,
        GatedGroupNorm,
        GatedLayerNorm,
        MultiHeadAttention,
        QuotientBlock,
        ResidualBlock,
        SelfAttention,
        SqueezeExcite,
        quotient_activation,
    )
    from jaxgate.models import create_model
    from jaxgate.training import load_run

__version__ = "0.1.0"

__all__ = [
    "CBAM",
    "IEBN",
    "BatchNorm",
    "GatedGroupNorm",
    "GatedLayerNorm",
    "InputError",
    "MultiHeadAttention",
    "QuotientBlock",
    "ResidualBlock",
    "SelfAttention",
    "SqueezeExcite",
    "create_model",
    "load_run",
    "quotient_activation",
]

_OUTSIDE_LAYERS = {"InputError": "errors", "create_model": "models", "load_run": "training"}


def __getattr__(name: str) -> Any:
    # Names load on first use, so that a layer costs no trainer and the statistics cost no JAX.
    if name not in __all__:
        raise AttributeError(f"module 'jaxgate' has no attribute {name!r}")
    return getattr(import_module(f"jaxgate.{_OUTSIDE_LAYERS.get(name, 'layers')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
