import dataclasses
import inspect

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from jaxgate import IEBN, BatchNorm, GatedGroupNorm, GatedLayerNorm, testing
from tests.helpers import forward, normal, random_variables

X = normal(8, 3, 5, 4) + 2 * normal(8, 1, 1, 4, seed=1)


def train(layer, variables, x, **call):
    return jax.jit(lambda v, x: layer.apply(v, x, mutable=["batch_stats"], **call))(variables, x)


def standardise(x, axes=(0, 1, 2)):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_has_batch_norms_fields_defaults_and_call_arguments():
    theirs = [
        (f.name, f.default) for f in dataclasses.fields(nn.BatchNorm) if f.name not in ("parent", "name")
    ]
    assert [(f.name, f.default) for f in dataclasses.fields(IEBN)][: len(theirs)] == theirs
    assert list(inspect.signature(IEBN.__call__).parameters) == list(
        inspect.signature(nn.BatchNorm.__call__).parameters
    )


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize(
    ("shape", "fields", "masked"),
    [
        ((6, 4), {}, False),
        ((6, 5, 4), {"use_scale": False}, True),
        ((6, 4, 3, 5), {"axis": 1, "use_bias": False}, False),
        ((6, 2, 3, 2, 4), {"axis": (-2, -1), "momentum": 0.5, "epsilon": 0.1}, True),
    ],
)
def test_is_batch_norm_when_the_gate_is_open(shape, fields, masked, running):
    x = normal(*shape) + 1
    call = {"use_running_average": running, "mask": normal(*shape, seed=1) > -0.5 if masked else None}
    variables = random_variables(nn.BatchNorm(**fields), x, **call)
    layer = IEBN(**fields, gate_bias_init=50.0)
    gated = jax.jit(lambda: layer.init(jax.random.key(0), x, **call))()
    gated = {"params": gated["params"] | variables["params"], "batch_stats": variables["batch_stats"]}
    expected = train(nn.BatchNorm(**fields), variables, x, **call)
    chex.assert_trees_all_close(train(layer, gated, x, **call), expected, atol=1e-5)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"gate_operator": "identity"},
        {"gate_operator": "dense"},
        {"gate_position": "bias"},
        {"gate_position": "both", "gate_activation": "tanh"},
        {"gate_activation": "relu"},
        {"gate_activation": "softmax", "noise_scale": 0.8, "noise_shift": 0.5},
    ],
)
@pytest.mark.parametrize("running", [False, True])
def test_follows_the_papers_formula(fields, running):
    layer = IEBN(running, **fields)
    variables = random_variables(layer, X)
    p, stats, mean = variables["params"], variables["batch_stats"], X.mean((1, 2), keepdims=True)
    logits = {
        "linear": lambda: mean * p["gate_scale"] + p["gate_bias"],
        "dense": lambda: mean @ p["gate_scale"] + p["gate_bias"],
        "identity": lambda: mean,
    }[layer.gate_operator]()
    activations = {
        "sigmoid": expit,
        "tanh": np.tanh,
        "relu": lambda z: z.clip(0),
        "softmax": lambda z: softmax(z, -1),
    }
    gate = activations[layer.gate_activation](logits)
    normalised = (X - stats["mean"]) / np.sqrt(stats["var"] + 1e-5) if running else standardise(X)
    noisy = normalised * layer.noise_scale + layer.noise_shift
    expected = noisy * p["scale"] * (gate if layer.gate_position != "bias" else 1)
    expected = expected + p["bias"] * (gate if layer.gate_position != "scale" else 1)
    np.testing.assert_allclose(forward(layer, variables, X), expected, atol=1e-5)


_normalise = jax.jit(lambda x: IEBN(False).init_with_output(jax.random.key(0), x)[0])


@given(st.integers(0, 1000), st.sampled_from([0, 1e3, -1e4, 1e5]), st.floats(0.5, 100))
def test_statistics_stay_right_for_a_large_mean(seed, mean, scale):
    x = (scale * normal(16, 4, 4, 3, seed=seed) + mean).astype(np.float32)
    np.testing.assert_allclose(_normalise(x), expit(-1) * standardise(x), atol=1e-4)


def test_masked_values_reach_neither_the_statistics_nor_the_gate():
    layer, mask = IEBN(False), np.ones((8, 3, 5, 1), bool)
    mask[:, :, 3:], mask[7] = False, False
    variables = random_variables(layer, X)
    output, stats = train(layer, variables, np.where(mask, X, np.nan), mask=mask)
    chex.assert_trees_all_close((output[:7, :, :3], stats), train(layer, variables, X[:7, :, :3]), atol=1e-5)


def test_second_derivatives_match_stock_batch_norm():
    variables, direction = random_variables(nn.BatchNorm(False), X), normal(*X.shape, seed=2)

    def curvature(layer):
        gradient = jax.grad(lambda x: jnp.sin(layer.apply(variables, x, mutable=True)[0]).sum())
        return jax.jit(lambda x: jax.jvp(gradient, (x,), (direction,)))(X)

    chex.assert_trees_all_close(curvature(BatchNorm(False)), curvature(nn.BatchNorm(False)), atol=1e-4)


def test_ghost_groups_are_separate_batches():
    variables = random_variables(IEBN(False), X)
    outputs, stats = jax.vmap(lambda x: train(IEBN(False), variables, x))(X.reshape(4, 2, *X.shape[1:]))
    expected = outputs.reshape(X.shape), jax.tree.map(lambda s: s.mean(0), stats)
    chex.assert_trees_all_close(train(IEBN(False, stats_group_size=2), variables, X), expected, atol=1e-5)
    with pytest.raises(ValueError, match="does not divide the batch of 8"):
        train(IEBN(False, stats_group_size=3), variables, X)


@pytest.mark.parametrize(
    ("fields", "shape"),
    [({}, (2, 4)), ({"stats_group_size": 2}, (2, 4)), ({"batched": False}, (8,))],
)
def test_a_named_axis_gives_the_whole_batchs_result(fields, shape):
    layer = IEBN(False, axis_name="i", **fields)
    variables = random_variables(layer, X)  # init must run no collective
    outputs, stats = jax.vmap(lambda x: train(layer, variables, x), axis_name="i")(
        X.reshape(*shape, *X.shape[1:])
    )
    whole = IEBN(False, stats_group_size=layer.stats_group_size)
    actual = outputs.reshape(X.shape), jax.tree.map(lambda s: s[-1], stats)
    chex.assert_trees_all_close(actual, train(whole, variables, X), atol=1e-5)


def test_bfloat16_keeps_float32_statistics():
    layer = IEBN(False, dtype=jnp.bfloat16)
    output, stats = train(layer, random_variables(layer, X), X.astype(jnp.bfloat16))
    assert output.dtype == jnp.bfloat16
    chex.assert_type(jax.tree.leaves(stats), jnp.float32)


@pytest.mark.parametrize(
    ("gated", "plain"),
    [(GatedGroupNorm(2), nn.GroupNorm(2)), (GatedLayerNorm(), nn.LayerNorm())],
    ids=["group", "layer"],
)
def test_the_gate_on_other_norms(gated, plain):
    p = random_variables(gated, X)["params"]
    scaled = forward(plain, {"params": {"scale": p["scale"], "bias": 0 * p["bias"]}}, X)
    gate = expit(X.mean((1, 2), keepdims=True) * p["gate_scale"] + p["gate_bias"])
    np.testing.assert_allclose(forward(gated, {"params": p}, X), scaled * gate + p["bias"], atol=1e-4)


def test_a_frozen_gate_holds_under_adamw():
    layer, call = IEBN(frozen_gate=True), {"use_running_average": False}
    variables = random_variables(layer, X, **call)
    p = variables["params"]
    expected = standardise(X) * p["scale"] * expit(-1) + p["bias"]
    np.testing.assert_allclose(forward(layer, variables, X, **call), expected, atol=1e-5)
    testing.assert_frozen_gradients_zero(layer, variables, X, **call)
    testing.assert_frozen_gates_hold(layer, variables, X, optax.adamw(0.1, weight_decay=0.5), **call)
    testing.assert_gates_learn(IEBN(), variables, X, **call)
    with pytest.raises(AssertionError, match="no gate that learns"):
        testing.assert_gates_learn(layer, variables, X, **call)
    with pytest.raises(AssertionError, match="no layer with frozen_gate"):
        testing.assert_frozen_gradients_zero(IEBN(), variables, X, **call)


def test_the_assertions_catch_a_gate_that_leaks():
    class Leaky(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            layer = IEBN(not train, frozen_gate=True)
            return layer(x) + layer.get_variable("params", "gate_bias")

    variables = random_variables(Leaky(), X, train=True)
    with pytest.raises(AssertionError, match="gate_bias"):
        testing.assert_frozen_gradients_zero(Leaky(), variables, X)
    with pytest.raises(AssertionError):
        testing.assert_frozen_gates_hold(Leaky(), variables, X, optax.sgd(0.1))


@pytest.mark.parametrize("field", ["gate_operator", "gate_position", "gate_activation"])
def test_an_unknown_option_is_named(field):
    with pytest.raises(ValueError, match=field):
        random_variables(IEBN(False, **{field: "typo"}), X)
