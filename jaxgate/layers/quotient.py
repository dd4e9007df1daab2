"""The block of the Quotient Network (arXiv 2506.00992)."""

from jaxgate.layers.block import Activation, Combine, ResidualBlock, Shortcut


class QuotientBlock(ResidualBlock):
    """shortcut(x) * act(branch(x)): a `ResidualBlock` that learns a ratio and not a difference.

    `combine="add"` gives the additive twin, and `shortcut_activation="none"` the placement ablation.
    The input should be positive, as it is after a stem that ends in `quotient_activation`.

    >>> import jax, jax.numpy as jnp
    >>> x = jnp.ones((2, 8, 8, 16))
    >>> QuotientBlock(32, strides=2).init_with_output(jax.random.key(0), x, train=True)[0].shape
    (2, 4, 4, 32)
    """

    shortcut: Shortcut = "conv3x3"
    branch_activation: Activation = "quotient"
    shortcut_activation: Activation = "quotient"
    output_activation: Activation = "none"
    combine: Combine = "multiply"
