"""Estimates a model's work and memory from its trace, with no compilation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxgate._types import Variables
from jaxgate.models.registry import count_parameters

# Each product's output is kept about three times (normalised, activated, and its gradient).
_COPIES_OF_ACTIVATIONS = 3
# Parameters, gradients, two optimizer moments, and the best variables while they are scored.
_COPIES_OF_PARAMETERS = 5


@dataclass(frozen=True)
class Cost:
    """What training one seed of a model takes, roughly."""

    parameters: int
    flops_per_image: float  # of matrix products and convolutions, forward and backward
    activation_bytes_per_image: float

    def bytes_per_seed(self, batch_size: float) -> float:
        """The memory that a step on `batch_size` images needs."""
        return 4 * _COPIES_OF_PARAMETERS * self.parameters + batch_size * self.activation_bytes_per_image


@dataclass(frozen=True)
class _Product:
    operations: float
    output_bytes: int


def _terms_per_output(equation: JaxprEqn) -> int:
    """How many products are summed for each element of a matrix product's or a convolution's output."""
    right = cast(ShapedArray, equation.invars[1].aval).shape
    dimensions = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        (_, contracted), _ = dimensions
        return math.prod(right[axis] for axis in contracted)
    return math.prod(right) // right[dimensions.rhs_spec[0]]


def _products(jaxpr: Jaxpr, repeats: int = 1) -> Iterator[_Product]:
    """A loop repeats the work and reuses the memory."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in ("conv_general_dilated", "dot_general"):
            output = cast(ShapedArray, equation.outvars[0].aval)
            output_bytes = output.size * output.dtype.itemsize if repeats == 1 else 0
            yield _Product(2.0 * repeats * output.size * _terms_per_output(equation), output_bytes)
        bodies = list(jaxprs_in_params(equation.params))
        for body in bodies[:1] if name == "cond" else bodies:
            yield from _products(body, repeats * equation.params.get("length", 1))


def estimate_cost(model: nn.Module, variables: Variables, image_shape: tuple[int, ...]) -> Cost:
    """Counts the products of a forward pass on two images. `variables` may hold shapes alone."""
    images = jax.ShapeDtypeStruct((2, *image_shape), jnp.float32)
    traced = jax.make_jaxpr(lambda v, x: model.apply(v, x, train=False))(variables, images)
    products = list(_products(traced.jaxpr))
    return Cost(
        count_parameters(variables["params"]),
        3 * sum(product.operations for product in products) / 2,
        _COPIES_OF_ACTIVATIONS * sum(product.output_bytes for product in products) / 2,
    )
