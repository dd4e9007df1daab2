"""Gated ResNet blocks for Flax, and fair trials of whether a change helps."""

import lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so a layer costs no trainer and the statistics cost no JAX.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [
    "CBAM",
    "ECA",
    "IEBN",
    "SRM",
    "BatchNorm",
    "GatedGroupNorm",
    "GatedLayerNorm",
    "InputError",
    "LayerScale",
    "MultiHeadAttention",
    "QuotientBlock",
    "ResidualBlock",
    "SelfAttention",
    "SqueezeExcite",
    "create_model",
    "fast_paths",
    "load_run",
    "quotient_activation",
]


def __dir__() -> list[str]:
    # Tools such as `help` load every name listed here, and `nnx` does not import under every JAX.
    return [name for name in _names if name != "nnx"]
