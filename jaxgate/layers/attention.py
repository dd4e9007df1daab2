"""Dot-product attention between the positions of a sequence or an image (CNNtention, arXiv 2412.11657)."""

import dataclasses
import math
from functools import partial

import flax.linen as nn
import jax.numpy as jnp

from jaxgate._kernels.attention import Heads, attend, attend_to_visible
from jaxgate._kernels.conv import pointwise
from jaxgate.layers.attention_base import AttentionBase
from jaxgate.layers.common import Kept, Positions, spatial_axes
from jaxgate.layers.moments import example_mean, mean_so_far


class SelfAttention(AttentionBase):
    """Lets each position attend to all the others, with one head (CNNtention, arXiv 2412.11657).

        F(x) = softmax(Q K^T) V
        y    = x + w F(x)

    Q, K and V are 1x1 convolutions of x, with bias. There is no output projection and no encoding of
    position. With `control="identity"` each position attends to itself, and with "uniform" alike to all
    that it may see. `AttentionBase` lists the other fields.

    The weight w starts at 0, so a new layer is the identity, and at the first step only w has a gradient.
    The time grows with the square of the number of positions. To save memory, large score matrices are made
    in pieces, and made again for the gradient.

    Attributes:
      scaled: Whether to divide the scores by the square root of the channels. The paper does not.
      causal: Each position attends only to itself and those before it. Several spatial axes are read row
        by row.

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
    causal: bool = dataclasses.field(default=False, kw_only=True)

    @nn.nowrap
    def branch(self, x: Positions, mask: Kept | None = None) -> Positions:
        """Returns F(x), the values that each position of `x` attends to."""
        return _attend_positions(self, x, mask, num_heads=1)


class MultiHeadAttention(AttentionBase):
    """`SelfAttention` with several heads and an output projection (CNNtention, arXiv 2412.11657).

        head_i = softmax(Q_i K_i^T / sqrt(channels / num_heads)) V_i
        F(x)   = output(concatenate(head_1, ..., head_n))
        y      = x + w F(x)

    Each head takes a run of adjacent channels. The controls are those of `SelfAttention`, and
    `AttentionBase` lists the other fields.

    Unlike `flax.linen.MultiHeadAttention`, this layer takes any number of spatial axes, and includes the
    residual connection. The weight w starts at 0, so a new layer is the identity.

    Attributes:
      num_heads: The number of heads. It must divide the channels.
      scaled: Whether to divide the scores by the square root of the head size.
      causal: Each position attends only to itself and those before it. Several spatial axes are read row
        by row.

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
    causal: bool = dataclasses.field(default=False, kw_only=True)

    @nn.nowrap
    def branch(self, x: Positions, mask: Kept | None = None) -> Positions:
        """Returns F(x), the projection of the values that each position of `x` attends to."""
        return _project(self, _attend_positions(self, x, mask, self.num_heads), "output")


def _project(layer: AttentionBase, x: Positions, name: str) -> Positions:
    dense = partial(nn.Dense, dtype=layer.dtype, kernel_init=layer.kernel_init, dot_general=pointwise)
    return dense(x.shape[-1], name=name)(x)


def _attend_positions(
    layer: SelfAttention | MultiHeadAttention, x: Positions, mask: Kept | None, num_heads: int
) -> Positions:
    channels = x.shape[-1]
    if num_heads < 1 or channels % num_heads:
        raise ValueError(f"num_heads={num_heads} does not divide the {channels} channels")
    value = _project(layer, x, "value")
    if layer.control == "identity":
        return value
    if layer.control == "uniform":
        average = mean_so_far if layer.causal else example_mean
        return jnp.broadcast_to(average(value, spatial_axes(x), mask), value.shape)

    def split_heads(x: Positions) -> Heads:
        return x.reshape(len(x), math.prod(x.shape[1:-1]), num_heads, channels // num_heads).swapaxes(1, 2)

    query = _project(layer, x, "query")
    if layer.scaled:
        query = query * (channels / num_heads) ** -0.5
    query, key, value = map(split_heads, (query, _project(layer, x, "key"), value))
    layer.sow("intermediates", "query_and_key", (query, key))
    if mask is None and not layer.causal:
        attended = attend(query, key, value)
    else:
        kept = None if mask is None else mask.reshape(len(x), -1)
        attended = attend_to_visible(query, key, value, kept, layer.causal)
    return attended.swapaxes(1, 2).reshape(x.shape)
