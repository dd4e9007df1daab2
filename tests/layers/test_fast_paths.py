"""The fast forms that need no compiler, against the plain forms, in value and gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jaxgate._kernels import attention
from jaxgate._kernels.switch import fast_paths
from jaxgate.layers.common import conv
from tests.helpers import normal, random_variables, relative_error, value_and_gradients


@pytest.mark.parametrize(
    ("shape", "size", "strides", "dtype"),
    [
        ((12, 32, 32, 2), 3, 1, jnp.float32),
        ((7, 5, 6, 3), 3, 1, jnp.float32),
        ((3, 1, 1, 4), 3, 1, jnp.float32),
        ((3, 2, 5, 4), 3, 2, jnp.float32),
        ((6, 64, 64, 2), 3, 2, jnp.float32),
        ((3, 5, 6, 3), 3, 2, jnp.float32),
        ((3, 7, 8, 3), 3, 3, jnp.float32),
        ((3, 5, 6, 3), 1, 1, jnp.float32),
        ((3, 5, 6, 3), 1, 2, jnp.float32),
        ((3, 2, 9, 2), 7, 1, jnp.float32),
        ((4, 6, 6, 3), 3, 2, jnp.bfloat16),
    ],
)
def test_convolution(shape, size, strides, dtype):
    layer, x = conv(5, size, strides=strides, dtype=dtype, name="conv"), normal(*shape)
    variables = random_variables(layer, x)
    with fast_paths():
        assert "custom_vjp" in str(jax.make_jaxpr(lambda: layer.apply(variables, x))())
        fast = value_and_gradients(layer.apply, variables, x)
    for actual, expected in zip(fast, value_and_gradients(layer.apply, variables, x), strict=True):
        assert relative_error(actual, expected) < (1e-5 if dtype == jnp.float32 else 2e-2)


KERNELS = {
    "by_image": attention.by_image,
    "by_query_block": attention.by_query_block,
    "by_tile": attention.by_tile,
    "fused_layout": partial(attention.by_cudnn, implementation="xla"),
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("shape", [(3, 4, 13, 2), (2, 1, 9, 1), (3, 1, 10, 5), (2, 2, 6, 8)])
def test_attention(kernel, shape):
    # Large scores and off-centre keys, where a careless softmax overflows or cancels.
    arguments = 3 * normal(*shape), normal(*shape, seed=1) + 10, normal(*shape, seed=2)
    plain = value_and_gradients(lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v, *arguments)
    for actual, expected in zip(value_and_gradients(KERNELS[kernel], *arguments), plain, strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_cudnn_attention():
    arguments = [normal(2, 2, 64, 16, seed=seed).astype(jnp.bfloat16) for seed in range(3)]
    if not attention.suits_cudnn(arguments[0]):
        pytest.skip("needs Ampere or later")
    plain = value_and_gradients(attention.by_query_block, *arguments)
    assert relative_error(value_and_gradients(attention.by_cudnn, *arguments), plain) < 3e-2
