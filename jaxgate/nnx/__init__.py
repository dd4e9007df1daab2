"""The layers as `flax.nnx` modules. Each takes its input's channels, then the linen layer's fields."""

try:
    import flax.nnx  # noqa: F401
except ImportError as error:
    raise ImportError(
        "jaxgate.nnx needs versions of Flax and JAX under which flax.nnx imports. Install the 'nnx' extra "
        f"(pip install '.[nnx]' in a clone), which asks for flax>=0.12.8 and jax<0.12.2. Flax said: {error}"
    ) from error

from jaxgate.layers import quotient_activation
from jaxgate.nnx.bridge import LinenModel, load_linen_variables, to_linen_variables
from jaxgate.nnx.layers import (
    CBAM,
    ECA,
    IEBN,
    SRM,
    BatchNorm,
    GatedGroupNorm,
    GatedLayerNorm,
    LayerScale,
    MultiHeadAttention,
    QuotientBlock,
    ResidualBlock,
    SelfAttention,
    SqueezeExcite,
)

__all__ = [
    "CBAM",
    "ECA",
    "IEBN",
    "SRM",
    "BatchNorm",
    "GatedGroupNorm",
    "GatedLayerNorm",
    "LayerScale",
    "LinenModel",
    "MultiHeadAttention",
    "QuotientBlock",
    "ResidualBlock",
    "SelfAttention",
    "SqueezeExcite",
    "load_linen_variables",
    "quotient_activation",
    "to_linen_variables",
]
