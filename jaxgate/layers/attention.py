"""Dot-product attention between the pixels of an image (CNNtention, arXiv 2412.11657)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxgate.layers._attend import attend
from jaxgate.layers.attention_base import AttentionBase


def _attend_pixels(layer: AttentionBase, x: jax.Array, num_heads: int, scaled: bool) -> jax.Array:
    batch, height, width, channels = x.shape
    if num_heads < 1 or channels % num_heads:
        raise ValueError(f"num_heads={num_heads} does not divide the {channels} channels")
    value = layer.dense(channels, "value")(x)
    if layer.control == "identity":
        return value
    if layer.control == "uniform":
        return jnp.broadcast_to(value.mean((1, 2), keepdims=True), value.shape)

    def split_heads(a: jax.Array) -> jax.Array:
        return a.reshape(batch, height * width, num_heads, channels // num_heads).swapaxes(1, 2)

    query, key = (split_heads(layer.dense(channels, name)(x)) for name in ("query", "key"))
    if scaled:
        query = query * (channels / num_heads) ** -0.5
    layer.sow("intermediates", "query_and_key", (query, key))
    return attend(query, key, split_heads(value)).swapaxes(1, 2).reshape(x.shape)


class SelfAttention(AttentionBase):
    """x + w softmax(Q K^T) V, with one head and no output projection.

    With `control="identity"` each pixel attends to itself, and with "uniform" to all pixels alike.
    Score matrices are made in pieces and recomputed for the gradient.

    >>> x = jnp.ones((2, 8, 8, 16))
    >>> SelfAttention().init_with_output(jax.random.key(0), x)[0].shape
    (2, 8, 8, 16)

    Attributes:
      scaled: divide the scores by sqrt(channels). The paper does not.
    """

    scaled: bool = False

    @nn.nowrap
    def branch(self, x: jax.Array) -> jax.Array:
        return _attend_pixels(self, x, 1, self.scaled)


class MultiHeadAttention(AttentionBase):
    """`SelfAttention` over heads of contiguous channels, followed by an output projection.

    Attributes:
      num_heads: must divide the channels.
      scaled: divide the scores by the square root of the head size.
    """

    num_heads: int = 8
    scaled: bool = True

    @nn.nowrap
    def branch(self, x: jax.Array) -> jax.Array:
        return self.dense(x.shape[-1], "output")(_attend_pixels(self, x, self.num_heads, self.scaled))
