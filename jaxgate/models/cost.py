"""Estimates a model's work and memory from its trace, with no compilation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params

from jaxgate.models import count_parameters

# Each product's output is kept about three times (normalised, activated, and its gradient).
_COPIES_OF_ACTIVATIONS = 3
# Parameters, gradients, two optimizer moments, and the best variables while they are scored.
_COPIES_OF_PARAMETERS = 5


@dataclass(frozen=True)
class Cost:
    parameters: int
    flops_per_image: float  # of matrix products and convolutions, forward and backward
    activation_bytes_per_image: float

    def bytes_per_seed(self, batch_size: float) -> float:
        return 4 * _COPIES_OF_PARAMETERS * self.parameters + batch_size * self.activation_bytes_per_image


def _products(jaxpr: Any, repeats: int = 1) -> Iterator[tuple[float, int]]:
    """The operations and output bytes of each product. A loop repeats the work and reuses the memory."""
    for equation in jaxpr.eqns:
        name, options = equation.primitive.name, equation.params
        if name in ("conv_general_dilated", "dot_general"):
            output, right = equation.outvars[0].aval, equation.invars[1].aval.shape
            if name == "dot_general":
                depth = math.prod(right[axis] for axis in options["dimension_numbers"][0][1])
            else:
                depth = math.prod(right) // right[options["dimension_numbers"].rhs_spec[0]]
            yield 2.0 * repeats * output.size * depth, output.size * output.dtype.itemsize * (repeats == 1)
        inner = list(jaxprs_in_params(options))
        for body in inner[:1] if name == "cond" else inner:
            yield from _products(body, repeats * options.get("length", 1))


def estimate_cost(model: nn.Module, variables: Any, image_shape: tuple[int, ...]) -> Cost:
    images = jax.ShapeDtypeStruct((2, *image_shape), jnp.float32)
    traced = jax.make_jaxpr(lambda v, x: model.apply(v, x, train=False))(variables, images)
    products = list(_products(traced.jaxpr))
    return Cost(
        count_parameters(variables["params"]),
        3 * sum(flops for flops, _ in products) / 2,
        _COPIES_OF_ACTIVATIONS * sum(size for _, size in products) / 2,
    )
