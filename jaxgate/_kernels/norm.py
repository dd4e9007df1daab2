"""Batch norm's sums through the C++ kernels, which read an image once in each direction.

The batch is the first axis and the channels are the last. The centred image is never stored.
"""

from typing import NamedTuple, TypeAlias

import jax
from jax import lax
from jaxtyping import Array, Float

from jaxgate._kernels import native

Batch: TypeAlias = Float[Array, "batch *pixels channels"]
PerExample: TypeAlias = Float[Array, "batch *ones channels"]
"""One value for each example and channel, with the axes of the pixels kept at size 1."""


class ExampleSums(NamedTuple):
    """Sums over the pixels of each example and channel.

    Attributes:
      centre: A value near the example's mean. It is a constant, with no gradient.
      first: The sum of x - centre.
      second: The sum of the square of x - centre.
    """

    centre: PerExample
    first: PerExample
    second: PerExample


def example_sums(x: Batch) -> ExampleSums:
    """Sums each example's pixels around a centre of its own, so that a large mean costs no precision.

    Args:
      x: The batch.

    Returns:
      The centres and the sums, in float32.
    """
    centre, first, second = _sums(x)
    return ExampleSums(lax.stop_gradient(centre), first, second)


def _call_per_example(name: str, x: Array, *others: Array, results: int) -> tuple[Array, ...]:
    """Calls a kernel that sees the pixels as one axis, and gives results for each example and channel."""
    batch, *pixels, channels = x.shape
    result_shape = (batch, *[1] * len(pixels), channels)
    flattened = [a.reshape(batch, -1, channels) for a in (x, *others)]
    return tuple(native.call(name, [result_shape] * results, *flattened))


@jax.custom_vjp
def _sums(x: Array) -> tuple[Array, ...]:
    return _sums_forward(x)[0]


def _sums_forward(x: Array) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
    centre, first, second = _call_per_example("moments", x, results=3)
    return (centre, first, second), (x, centre)


def _sums_backward(saved: tuple[Array, Array], grads: tuple[Array, ...]) -> tuple[Array]:
    x, centre = saved
    _, first_grad, second_grad = grads
    return (first_grad + 2 * second_grad * (x - centre),)


_sums.defvjp(_sums_forward, _sums_backward)


@jax.custom_vjp
def normalise(x: Batch, shift: PerExample, multiplier: PerExample, bias: PerExample) -> Batch:
    """Shifts and scales a batch, with a gradient that reads the batch once.

    Args:
      x: The batch.
      shift: What to subtract. It is taken as a constant, and gets no gradient.
      multiplier: What to multiply by.
      bias: What to add.

    Returns:
      (x - shift) * multiplier + bias.
    """
    return _normalise_forward(x, shift, multiplier, bias)[0]


def _normalise_forward(
    x: Array, shift: Array, multiplier: Array, bias: Array
) -> tuple[Array, tuple[Array, ...]]:
    return (x - shift) * multiplier + bias, (x, shift, multiplier)


def _normalise_backward(saved: tuple[Array, ...], grad: Array) -> tuple[Array, None, Array, Array]:
    x, shift, multiplier = saved
    grad = native.stored(grad)
    x_grad = grad * multiplier
    multiplier_grad, bias_grad = _call_per_example("affine_gradients", x, shift, grad, results=2)
    return x_grad, None, multiplier_grad, bias_grad


normalise.defvjp(_normalise_forward, _normalise_backward)
