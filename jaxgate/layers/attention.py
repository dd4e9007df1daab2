"""Dot-product attention between the pixels of an image (CNNtention, arXiv 2412.11657)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxgate.layers._attend import attend
from jaxgate.layers.attention_base import AttentionBase
from jaxgate.layers.common import FeatureMaps


class SelfAttention(AttentionBase):
    """Lets each pixel attend to all the others, with one head (CNNtention, arXiv 2412.11657).

        F(x) = softmax(Q K^T) V
        y    = x + w F(x)

    Q, K and V are 1x1 convolutions of x, with bias. There is no output projection and no encoding of
    position. With `control="identity"` each pixel attends to itself, and with "uniform" to all pixels
    alike. `AttentionBase` lists the other fields.

    The weight w starts at 0, so a new layer is the identity, and at the first step only w has a gradient.
    The time grows with the square of the number of pixels. To save memory, the score matrices are made in
    pieces, and made again for the gradient.

    Attributes:
      scaled: Whether to divide the scores by the square root of the channels. The paper does not.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jnp.ones((2, 8, 8, 16))
      >>> y, variables = SelfAttention().init_with_output(jax.random.key(0), x)
      >>> sorted(variables["params"])
      ['key', 'query', 'residual_weight', 'value']
      >>> bool((y == x).all())
      True
    """

    scaled: bool = False

    @nn.nowrap
    def branch(self, x: FeatureMaps) -> FeatureMaps:
        """Returns F(x), the values that each pixel of `x` attends to."""
        return _attend_pixels(self, x, num_heads=1, scaled=self.scaled)


class MultiHeadAttention(AttentionBase):
    """`SelfAttention` with several heads and an output projection (CNNtention, arXiv 2412.11657).

        head_i = softmax(Q_i K_i^T / sqrt(channels / num_heads)) V_i
        F(x)   = output(concatenate(head_1, ..., head_n))
        y      = x + w F(x)

    Each head takes a run of adjacent channels. The controls are those of `SelfAttention`, and
    `AttentionBase` lists the other fields.

    Unlike `flax.linen.MultiHeadAttention`, this layer takes images, and includes the residual connection.
    The weight w starts at 0, so a new layer is the identity.

    Attributes:
      num_heads: The number of heads. It must divide the channels.
      scaled: Whether to divide the scores by the square root of the head size.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jnp.ones((2, 8, 8, 16))
      >>> y, variables = MultiHeadAttention(num_heads=4).init_with_output(jax.random.key(0), x)
      >>> y.shape
      (2, 8, 8, 16)
      >>> sorted(variables["params"])
      ['key', 'output', 'query', 'residual_weight', 'value']
    """

    num_heads: int = 8
    scaled: bool = True

    @nn.nowrap
    def branch(self, x: FeatureMaps) -> FeatureMaps:
        """Returns F(x), the projection of the values that each pixel of `x` attends to."""
        project = self.dense(x.shape[-1], "output")
        return project(_attend_pixels(self, x, self.num_heads, self.scaled))


def _attend_pixels(layer: AttentionBase, x: FeatureMaps, num_heads: int, scaled: bool) -> FeatureMaps:
    channels = x.shape[-1]
    if num_heads < 1 or channels % num_heads:
        raise ValueError(f"num_heads={num_heads} does not divide the {channels} channels")
    value = layer.dense(channels, "value")(x)
    if layer.control == "identity":
        return value
    if layer.control == "uniform":
        return jnp.broadcast_to(value.mean((1, 2), keepdims=True), value.shape)

    query = _split_heads(layer.dense(channels, "query")(x), num_heads)
    key = _split_heads(layer.dense(channels, "key")(x), num_heads)
    if scaled:
        query = query * (channels / num_heads) ** -0.5
    layer.sow("intermediates", "query_and_key", (query, key))
    attended = attend(query, key, _split_heads(value, num_heads))
    return attended.swapaxes(1, 2).reshape(x.shape)


def _split_heads(x: FeatureMaps, num_heads: int) -> Float[Array, "batch heads positions size"]:
    batch, height, width, channels = x.shape
    return x.reshape(batch, height * width, num_heads, channels // num_heads).swapaxes(1, 2)
