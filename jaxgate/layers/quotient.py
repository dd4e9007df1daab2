"""The block of the Quotient Network (arXiv 2506.00992)."""

from jaxgate.layers.block import Activation, Combine, ResidualBlock, Shortcut


class QuotientBlock(ResidualBlock):
    """A block that learns a ratio and not a difference (the Quotient Network, arXiv 2506.00992).

        ratio = quotient_activation(norm(conv(relu(norm(conv(x))))), alpha)
        y     = shortcut(x) * ratio

    It is a `ResidualBlock` with the defaults below, and takes the same fields and call arguments.

    The ratio is positive, so where the shortcut is the identity a zero stays zero and no sign changes.
    The input should therefore be positive, as it is after a stem that ends in `quotient_activation`.

    Attributes:
      shortcut: Where the shape changes, the shortcut is a 3x3 convolution and a norm.
      branch_activation: The quotient activation keeps the ratio between 0 and `alpha`.
      shortcut_activation: It keeps a projected shortcut positive. "none" is the placement ablation.
      output_activation: Nothing follows the product.
      combine: "add" gives the additive twin, which tests whether the gain comes from the product.

    Examples:
      >>> import jax, jax.numpy as jnp
      >>> x = jnp.ones((2, 8, 8, 16))
      >>> y, variables = QuotientBlock(32, strides=2).init_with_output(jax.random.key(0), x, train=True)
      >>> y.shape
      (2, 4, 4, 32)
      >>> bool((y > 0).all())
      True
    """

    shortcut: Shortcut = "conv3x3"
    branch_activation: Activation = "quotient"
    shortcut_activation: Activation = "quotient"
    output_activation: Activation = "none"
    combine: Combine = "multiply"
