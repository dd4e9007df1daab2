"""Flax linen layers. They need jax, flax, chex and jaxtyping, and of jaxgate only its kernels."""

from jaxgate.layers.attention import MultiHeadAttention, SelfAttention
from jaxgate.layers.batch_norm import BatchNorm
from jaxgate.layers.block import QuotientBlock, ResidualBlock
from jaxgate.layers.channel_gates import CBAM, ECA, SRM, LayerScale, SqueezeExcite
from jaxgate.layers.gate import IEBN, GatedGroupNorm, GatedLayerNorm
from jaxgate.layers.quotient_activation import quotient_activation

__all__ = [
    "CBAM",
    "ECA",
    "IEBN",
    "SRM",
    "BatchNorm",
    "GatedGroupNorm",
    "GatedLayerNorm",
    "LayerScale",
    "MultiHeadAttention",
    "QuotientBlock",
    "ResidualBlock",
    "SelfAttention",
    "SqueezeExcite",
    "quotient_activation",
]
