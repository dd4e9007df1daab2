"""The public step, with a user's own inputs, labels and loss."""

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from jaxgate.training import init_state, make_train_step

SGD = optax.sgd(0.1)
TOKENS = np.arange(12).reshape(4, 3)


class Zero(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Embed(12, 2)(x) if x.dtype.kind == "i" else x.reshape(len(x), -1)
        return nn.Dense(self.outputs, kernel_init=nn.initializers.zeros)(x)


def metrics_of(labels, outputs, inputs=None, **options):
    batch = {"image": np.ones((4, 2), "f") if inputs is None else inputs, "label": np.asarray(labels)}
    step = make_train_step(Zero(outputs), SGD, fast_paths=False, **options)
    shapes = jax.eval_shape(lambda: init_state(Zero(outputs), SGD, batch))
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return jax.tree.map(float, jax.jit(step)(state, batch)[1])


@pytest.mark.parametrize(
    ("example", "rows"),
    [
        ((2, 3, 1), 6),
        ([5], 5),
        (np.ones((1, 7), "f"), 7),
        (TOKENS, 2),
        (jax.ShapeDtypeStruct((1, 3), "int32"), 2),
    ],
)
def test_an_example_is_a_shape_or_a_batch(example, rows):
    state = jax.eval_shape(lambda: init_state(Zero(3), SGD, example))
    assert state.params["Dense_0"]["kernel"].shape == (rows, 3)


def squared_error(outputs, labels):
    return (outputs[:, 0] - labels) ** 2


@pytest.mark.parametrize(
    ("labels", "outputs", "loss", "expected"),
    [
        ([2.5] * 4, 1, squared_error, 6.25),
        ([2.0] * 4, 3, squared_error, 4),
        ([7, -3, 0, 0], 1, squared_error, 14.5),
        ([[1, 2]] * 4, 2, optax.squared_error, 2.5),
    ],
)
def test_labels_that_are_no_classes_reach_a_loss_as_they_are(labels, outputs, loss, expected):
    assert metrics_of(labels, outputs, loss=loss) == {"loss": expected}


@pytest.mark.parametrize(
    "loss", [optax.softmax_cross_entropy, optax.softmax_cross_entropy_with_integer_labels]
)
def test_classes_reach_a_loss_in_the_form_that_it_takes(loss):
    assert metrics_of([0, 1, 2, -1], 3, loss=loss) == pytest.approx({"loss": np.log(3), "accuracy": 1 / 3})


def test_a_loss_that_takes_whole_numbers_sees_the_negative_ones():
    assert metrics_of([-5, -3, 1, 2], 2, loss=squared_error)["loss"] == 9.75


def test_narrow_labels_and_a_batch_of_padding_give_numbers():
    assert metrics_of(np.uint8([5, 3, 1, 200]), 256)["loss"] == pytest.approx(np.log(256))
    assert metrics_of([-1] * 4, 3) == {"loss": 0, "accuracy": 0}


def test_what_a_model_sows_does_not_grow_its_state():
    class Sower(nn.Module):
        @nn.compact
        def __call__(self, x, *, train):
            self.sow("losses", "size", x.sum())
            return nn.Dense(2)(x)

    batch = {"image": np.ones((4, 2), "f"), "label": np.zeros(4, int)}
    state = jax.eval_shape(lambda: init_state(Sower(), SGD, batch))
    after, _ = jax.eval_shape(make_train_step(Sower(), SGD), state, batch)
    assert jax.tree.structure(after) == jax.tree.structure(state)


def test_a_sweep_has_averaged_weights_for_each_run():
    optimizer = optax.contrib.schedule_free_adamw
    states = jax.jit(jax.vmap(lambda seed: init_state(Zero(4), optimizer, TOKENS, seed)))(np.arange(3))
    chex.assert_trees_all_close(states.averaged_params, states.params, atol=1e-6)


def test_each_token_may_have_a_class():
    labels = [[0, 1, -1]] * 4
    assert metrics_of(labels, 5, TOKENS) == pytest.approx({"loss": np.log(5), "accuracy": 0.5})


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"loss": optax.softmax_cross_entropy}])
def test_a_class_with_no_logit_is_never_right(options):
    metrics = metrics_of([0, 3, 7, 3], 3, **options)
    assert np.isnan(metrics["loss"]) and metrics["accuracy"] == 0.25


def test_the_cross_entropy_takes_classes_alone():
    metrics = metrics_of([2.5] * 4, 3)
    assert np.isnan(metrics["loss"]) and metrics["accuracy"] == 0
    for labels, outputs in (([0] * 4, 1), ([[0.5, 2.5]] * 4, 2)):
        with pytest.raises(ValueError, match="a loss of your own"):
            metrics_of(labels, outputs)


def test_a_loss_that_broadcasts_by_mistake_is_refused():
    with pytest.raises(ValueError, match=r"losses of shape \(4, 4\)"):
        metrics_of([2.5] * 4, 1, loss=lambda outputs, labels: (outputs - labels) ** 2)
