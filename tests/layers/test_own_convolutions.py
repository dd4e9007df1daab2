"""Plain Flax convolutions under `fast_paths()` and in the trainer, against what Flax gives alone."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, PartitionSpec

import jaxgate
from jaxgate._kernels import build
from jaxgate.training.timing import Candidate
from tests.helpers import normal, prepared, random_variables, relative_error, tiny, value_and_gradients


@pytest.fixture(autouse=True, scope="module")
def kernels():
    if not build.load():
        pytest.skip("needs a CPU and a C++ compiler")


def uses_kernels(function, *arguments):
    return "jaxgate_conv" in str(jax.make_jaxpr(lambda: function(*arguments))())


class Subclass(nn.Conv):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv(5, (3, 3)),
        nn.Conv(5, (3, 3), 2),  # "SAME" pads only below and to the right here
        nn.Conv(5, (2, 2), padding="SAME_LOWER"),
        nn.Conv(5, (4, 4), 4, "VALID"),
        nn.Conv(5, (3, 3), 2, "CIRCULAR"),
        nn.Conv(5, (3, 3), padding="REFLECT", use_bias=False),
        nn.Conv(5, (1, 1), padding=((2, 0), (0, 3))),
        nn.Conv(5, (3, 3), mask=normal(3, 3, 4, 5) > 0),
        nn.remat(nn.Conv)(5, (3, 3)),
        nn.jit(nn.Conv)(5, (3, 3)),
        Subclass(5, (3, 3)),
    ],
)
def test_a_linen_convolution_keeps_flaxs_results(layer):
    x = normal(2, 2, 8, 9, 4)  # with two batch axes
    variables = jax.device_put(random_variables(layer, x))
    expected = value_and_gradients(layer.apply, variables, x)
    with jaxgate.fast_paths():
        assert uses_kernels(layer.apply, variables, x)
        found = value_and_gradients(layer.apply, variables, x)
        with jaxgate.fast_paths(False):
            assert not uses_kernels(layer.apply, variables, x)
    assert not uses_kernels(layer.apply, variables, x)
    for pair in zip(found, expected, strict=True):
        assert relative_error(*pair) < 1e-5


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv(4, (3,)),
        nn.Conv(4, (3, 3, 3)),
        nn.Conv(4, (1, 3)),
        nn.Conv(4, (3, 3), (1, 2)),
        nn.Conv(4, (3, 3), kernel_dilation=2),
        nn.Conv(4, (3, 3), input_dilation=2, padding=1),
        nn.Conv(4, (3, 3), feature_group_count=2),
        nn.Conv(4, (3, 3), padding=((-1, 0), (0, 0))),
        nn.Conv(4, (9, 9), padding="VALID"),
        nn.Conv(4, (3, 3), dtype=jnp.float16),
        nn.Conv(4, (3, 3), conv_general_dilated=partial(jax.lax.conv_general_dilated)),
        nn.ConvLocal(4, (3, 3)),
        nn.ConvTranspose(4, (3, 3)),
    ],
)
def test_any_other_is_left_as_it_is(layer):
    x = normal(2, 6, 6, 4)
    variables = random_variables(layer, x)

    def trace():
        return str(jax.make_jaxpr(lambda x: layer.apply(variables, x))(x))

    assert jaxgate.fast_paths()(trace)() == trace()


def test_derivatives_of_any_kind_and_order_pass_through():
    """A user's model may hold a gradient penalty or a `jvp`, and the trainer does not ask."""
    layer, x = nn.Conv(3, (3, 3), 2), normal(2, 2, 5, 6, 2)
    variables = random_variables(layer, x[0])

    def derivatives(variables):
        def score(variables, x):
            return jnp.tanh(layer.apply(variables, x)).sum()

        def penalty(variables):
            return jnp.square(jax.vmap(jax.grad(score, 1), (None, 0))(variables, x)).sum()

        twins = jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf], -1), variables)
        return jax.jvp(jax.grad(penalty), (variables,), (variables,)), jax.vmap(jax.grad(penalty), -1)(twins)

    with jaxgate.fast_paths():
        assert uses_kernels(derivatives, variables)
        found = jax.jit(derivatives)(variables)
        eager = layer.apply(variables, x)
    assert relative_error(found, jax.jit(derivatives)(variables)) < 1e-5
    assert relative_error(eager, layer.apply(variables, x)) < 1e-5


def test_a_sharded_batch_keeps_its_gradient():
    layer, x = nn.Conv(3, (3, 3)), normal(4, 5, 5, 2)
    variables = random_variables(layer, x)
    by_shard = PartitionSpec("data")
    mapped = jax.shard_map(layer.apply, in_specs=(PartitionSpec(), by_shard), out_specs=by_shard)

    def gradient(apply, x):
        return jax.jit(jax.grad(lambda v, x: jnp.square(apply(v, x)).sum()))(variables, x)

    expected = gradient(layer.apply, x)
    with jaxgate.fast_paths(), jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType.Auto,))):
        for apply in (mapped, layer.apply):
            assert relative_error(gradient(apply, jax.device_put(x, by_shard)), expected) < 1e-5


@pytest.mark.parametrize("fast", [True, False])
def test_the_trainer_serves_a_strangers_model(fast):
    run = prepared(tiny({"train.fast_paths": fast}))
    assert ("jaxgate_conv_kernel_gradient" in Candidate(run, run.layout).compiled.as_text()) == fast
