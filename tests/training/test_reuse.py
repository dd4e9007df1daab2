"""A compiled program serves every run that traces to it, and no other."""

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxgate.data import load_dataset
from jaxgate.runs.compiled import SharedProgram
from jaxgate.training import train
from jaxgate.training.initialiser import Initialiser
from tests.helpers import final_variables, prepared, tiny

OPTIONS = {"gain": 1.0}


class Gained(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, *, train):
        return OPTIONS["gain"] * nn.Dense(self.num_classes)(x.reshape(len(x), -1))


def test_a_model_that_reads_other_values_is_compiled_again(tmp_path, monkeypatch):
    config = tiny({"model.name": Gained, "train.epochs": 1})
    assert train(config, tmp_path / "before")["seeds"][0]["test_loss"] < 2.1
    monkeypatch.setitem(OPTIONS, "gain", 0.0)
    assert train(config, tmp_path / "after")["seeds"][0]["test_loss"] == pytest.approx(np.log(10))


@pytest.mark.parametrize(
    "make",
    [
        lambda i: lambda a, b: 2 * (a, b)[i],
        lambda i: lambda a, b: a + b + (np.arange(5000) == 2500 + i),
        lambda i: lambda a, b: jax.pure_callback(lambda x: x + i, a, a + b),
    ],
    ids=["another argument", "a large constant", "a callback"],
)
def test_functions_that_differ_in_a_hidden_way_share_nothing(make):
    arguments = np.float32(1), np.float32(2)
    for function in (make(0), make(1)):
        np.testing.assert_array_equal(
            SharedProgram(jax.jit(function))(*arguments), jax.jit(function)(*arguments)
        )


@pytest.mark.parametrize("key", ["weight_decay", "options.weight_decay"])
def test_tuning_and_final_runs_at_any_rate_and_decay_share_their_programs(tmp_path, monkeypatch, key):
    name = "sgd" if key == "weight_decay" else "optax:adamw"
    settings, dataset = {"optimizer.name": name, "train.epochs": 1}, load_dataset(tiny().data)
    train(tiny(settings | {f"optimizer.{key}": 0.0}), tmp_path / "tuning", dataset.without_test())
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda _: pytest.fail("it compiled again"))
    train(
        tiny(settings | {f"optimizer.{key}": 0.1, "optimizer.learning_rate": 0.01, "seeds": 2}),
        tmp_path / "final",
    )
    train(tiny(settings | {f"optimizer.{key}": 3.0}), tmp_path / "decayed")
    plain, decayed = (
        final_variables(tmp_path / run)["params"]["head"]["kernel"] for run in ("tuning", "decayed")
    )
    assert np.linalg.norm(decayed) < 0.7 * np.linalg.norm(plain)


def with_a_reference(seed):
    total = jax.new_ref(jax.numpy.zeros(3))
    total[...] += jax.random.normal(jax.random.key(seed), (3,))
    return total[...]


def with_shared_work(seed):
    keys = jax.random.split(jax.random.key(seed), 3)
    first = 0.3 * jax.random.normal(keys[0], (3,))
    stack = jax.lax.map(lambda key: jax.random.uniform(key, (3,)), keys)
    return {
        "seed": seed,
        "first": first,
        "again": first,
        "both": stack + first,
        "one": 1.0,
        "row": np.arange(3.0) * seed,
    }


@pytest.mark.parametrize("function", [with_a_reference, with_shared_work])
def test_an_initialiser_in_pieces_gives_what_the_whole_one_does(function):
    found, expected = Initialiser(function, np.uint32(0))(np.uint32(5)), jax.jit(function)(np.uint32(5))
    chex.assert_trees_all_close(found, expected, atol=1e-6)
    chex.assert_trees_all_equal_dtypes(found, expected)


def test_more_layers_of_the_same_shapes_add_no_random_program(monkeypatch):
    def initialise(name):
        prepared(tiny({"model": {"name": name, "width": 2}})).program.initial_states([0], 0.1)

    initialise("resnet8")
    compiled, compile_now = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self: compiled.append(self) or compile_now(self)
    )
    initialise("resnet20")
    assert not any("threefry" in lowered.as_text() for lowered in compiled)


def test_bundled_parts_are_not_even_traced_again():
    def run(changes):
        return prepared(tiny({"model": {"name": "resnet8", "block": "quotient"}} | changes))

    plain, respelled = run({}), run({"model.shortcut": "conv3x3", "model.attention": "none"})
    assert respelled.program is plain.program and respelled.effect == plain.effect
    for change in ({"optimizer.learning_rate": 0.3}, {"optimizer.weight_decay": 0.3}):
        assert run(change).program.recipe.identity == plain.program.recipe.identity
        assert run(change).effect != plain.effect
    for change in (
        {"model.alpha": 1.5},
        {"model.init": "torch"},
        {"model.norm_scale_init": 0.5},
        {"optimizer.clip": 1},
    ):
        assert run(change).program.recipe.identity != plain.program.recipe.identity
