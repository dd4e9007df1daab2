"""jaxgate against the outputs of the authors' own code."""

import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

from jaxgate import InputError
from jaxgate.config import OptimizerConfig
from jaxgate.interop import from_torch
from jaxgate.training import TrainState, make_optimizer, make_train_step
from tests.helpers import forward, relative_error

NETWORKS = [
    "iebn_basic14",
    "iebn_bottleneck20",
    "quotient14",
    "quotient_baseline14",
    "selfatt8",
    "mha8",
    "cbam8",
]


def group(reference, prefix):
    return {key.removeprefix(prefix): reference[key] for key in reference if key.startswith(prefix)}


def assert_each_layer_close(actual, expected):
    for layer in expected:
        assert relative_error(actual[layer], expected[layer]) < 1e-5, layer


def load(fixtures, name):
    reference = np.load(fixtures / "reference" / f"{name}.npz")
    alpha = 1.7 if name == "quotient14" else None
    return reference, group(reference, "weights/"), alpha


@pytest.mark.parametrize("name", NETWORKS)
def test_logits_in_both_modes(fixtures, name):
    reference, weights, alpha = load(fixtures, name)
    model, variables = from_torch(weights, alpha)
    for train, key in ((False, "eval_logits"), (True, "train_logits")):
        logits = forward(model, variables, reference["images"], train=train)
        assert logits.dtype == np.float32 and relative_error(logits, reference[key]) < 1e-4


@pytest.fixture
def float64():
    """As the authors' code ran. Some of these networks' ReLU inputs lie within 3e-7 of zero, where float32
    picks a side by the CPU's rounding, and one wrong side moves a layer's gradient by 1e-3."""
    with jax.enable_x64():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_gradients_and_three_steps(fixtures, float64, name):
    reference, weights, alpha = load(fixtures, name)
    model, variables = from_torch(weights, alpha)
    variables = jax.tree.map(np.float64, jax.device_get(variables))
    batch = {"image": np.float64(reference["images"]), "label": reference["labels"]}
    optimizer = make_optimizer(OptimizerConfig(learning_rate=0.01, weight_decay=0.01, schedule="constant"))
    step = jax.jit(make_train_step(model, optimizer))
    state = TrainState.create(variables, optimizer)
    for index, expected_loss in enumerate(reference["sgd_losses"]):
        state, metrics = step(state, batch)
        assert metrics["loss"] == pytest.approx(expected_loss, rel=1e-5)
        if index == 0:  # the momentum buffer now holds the gradient plus the decay
            buffer, params = jax.device_get((optax.tree.get(state.opt_state, "trace"), variables["params"]))
            grads = jax.tree.map(lambda total, value: total - 0.01 * value, buffer, params)
            _, expected_grads = from_torch(weights | group(reference, "grads/"), alpha)
            assert_each_layer_close(grads, expected_grads["params"])

    _, expected = from_torch(group(reference, "after_sgd/"), alpha)
    assert_each_layer_close(state.params, expected["params"])
    stats = traverse_util.flatten_dict(state.batch_stats)
    for path, value in traverse_util.flatten_dict(expected["batch_stats"]).items():
        tolerance = 1e-2 if path[-1] == "var" else 1e-4  # PyTorch's variance is unbiased
        assert relative_error(stats[path], value) < tolerance


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w | {"layer1.0.extra": np.ones(1)}, "unknown keys: layer1.0.extra"),
        (lambda w: {k: v for k, v in w.items() if k != "bn1.running_var"}, "lacks keys: bn1.running_var"),
        (lambda w: w | {"bn1.bias": np.ones(3)}, "'bn1.bias' has shape"),
        (lambda w: {}, "not a ResNet"),
    ],
)
def test_a_state_dict_must_fit_exactly(fixtures, change, message):
    with pytest.raises(InputError, match=message):
        from_torch(change(group(np.load(fixtures / "reference" / "cbam8.npz"), "weights/")))
