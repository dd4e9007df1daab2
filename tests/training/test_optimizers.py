import inspect
import json
import shutil
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgate
from jaxgate.config import OptimizerConfig, load_config
from jaxgate.config.components import Settings
from jaxgate.data import Preprocessing
from jaxgate.data.augment import Augment
from jaxgate.training import TrainState, make_optimizer, make_train_step, train
from jaxgate.training.optimizers import OptimizerRecipe, at_rate
from jaxgate.training.update_rules import Roles
from tests.helpers import (
    Tiny,
    final_variables,
    metric_lines,
    normal,
    pixels,
    prepared,
    random_variables,
    tiny,
    write_folders,
)
from tests.training.test_faults import OFTEN, interrupt


def recipe_of(**settings):
    return OptimizerRecipe.from_settings(Settings(OptimizerConfig(**settings), "optimizer"))[0]


def rated(name, params, **options):
    recipe = recipe_of(name=name, options=options).tried_on(params)
    return lambda rate: recipe.storable(recipe.make(lambda step: 1.0, Roles(), rate))


def first_update(optimizer, grads, params):
    return jax.jit(lambda: optimizer.update(grads, optimizer.init(params), params)[0])()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "step", "milestones": [2, 0.9]}, {0: 1, 19: 1, 20: 0.1, 89: 0.1, 90: 0.01}),
        ({"schedule": "linear", "warmup_epochs": 2}, {0: 1 / 21, 20: 1, 40: 0.75, 100: 0}),
        ({"schedule": "cosine"}, {0: 1, 50: 0.5, 100: 0}),
        ({"schedule": "cosine", "warmup_epochs": 2}, {0: 1 / 21, 20: 1, 60: 0.5}),
        ({"schedule": "constant", "warmup_epochs": 0.1}, {0: 0.5, 99: 1}),
    ],
)
def test_schedules(settings, expected):
    schedule = recipe_of(**settings).schedule(1.0, steps_per_epoch=10, epochs=10)
    assert {step: float(schedule(step)) for step in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("name", "change"), [("sgd", -0.02), ("adam", -0.1), ("adamw", -0.02)])
@pytest.mark.parametrize("decay_on", ["all", "kernels"])
def test_where_weight_decay_acts(name, change, decay_on):
    params = {"kernel": np.full((1, 1), 2.0), "bias": np.full(1, 2.0)}
    optimizer = make_optimizer(OptimizerConfig(name=name, weight_decay=0.1, decay_on=decay_on))
    updates, _ = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
    assert updates["kernel"].item() == pytest.approx(change, 1e-4)
    assert updates["bias"].item() == pytest.approx(change if decay_on == "all" else 0, 1e-4)


OPTAX_OPTIMIZERS = [
    name
    for name, value in vars(optax).items()
    if inspect.isfunction(value) and value.__module__ == "optax._src.alias"
]


@pytest.mark.parametrize("name", OPTAX_OPTIMIZERS)
def test_every_optax_optimizer_takes_a_step(name):
    x = normal(4, 4, 4, 1)
    variables = random_variables(Tiny(3), x, train=False)
    options = {"key": 0} if name == "noisy_sgd" else {}
    if "weight_decay" in inspect.signature(getattr(optax, name)).parameters:
        options["weight_decay"] = 0.1  # which the trial step passes as a traced value
    optimizer = rated(f"optax:{name}", variables["params"], **options)
    state = jax.eval_shape(lambda: TrainState.create(variables, optimizer, rate_scale=0.1))
    step = make_train_step(Tiny(3), optimizer, fast_paths=False)
    after, _ = jax.eval_shape(step, state, {"image": x, "label": np.zeros(4, int)})
    chex.assert_trees_all_equal_shapes_and_dtypes(state, after)


@pytest.mark.parametrize("name", ["fromage", "lars", "sm3"])
def test_the_optimizer_is_handed_the_rate(name):
    """Fromage's update is not linear in its rate, so scaling the update of a rate of 1 would be wrong."""
    params, grads = {"kernel": normal(3, 3)}, {"kernel": normal(3, 3, seed=1)}

    def two_updates(optimizer):
        first, state = optimizer.update(grads, optimizer.init(params), params)
        return first, optimizer.update(grads, state, params)[0]

    found = jax.jit(lambda rate: two_updates(at_rate(rated(f"optax:{name}", params), rate)))(0.3)
    chex.assert_trees_all_close(found, two_updates(getattr(optax, name)(0.3)), atol=1e-6)


@pytest.mark.parametrize("ns_steps", [4, 5, 7])
def test_muon_is_optaxs_on_the_hidden_kernels_and_has_no_loop(ns_steps):
    shapes = {"conv": (3, 3, 4, 8), "wide": (8, 24), "stem": (2, 2, 1, 8), "head": (8, 3)}
    params = {name: {"kernel": normal(*shape), "bias": normal(shape[-1])} for name, shape in shapes.items()}
    params["words"] = {"embedding": normal(5, 8)}
    axes = jax.tree.map(lambda _: None, params)
    for name in ("conv", "wide", "stem"):
        axes[name]["kernel"] = optax.contrib.MuonDimensionNumbers(tuple(range(len(shapes[name]) - 1)), -1)
    settings = {"learning_rate": 0.3, "weight_decay": 0.1}
    ours = make_optimizer(
        OptimizerConfig(name="muon", schedule="constant", options={"ns_steps": ns_steps}, **settings)
    )
    theirs = optax.contrib.muon(
        ns_steps=ns_steps, beta=0.9, adam_learning_rate=0.1, muon_weight_dimension_numbers=axes, **settings
    )

    def two_updates(optimizer):
        state = optimizer.init(params)
        for seed in (1, 2):  # the columns' sizes span three orders
            scales = jax.tree.map(lambda x: np.geomspace(1, 1e-3, x.shape[-1], dtype="f"), params)
            grads = jax.tree.map(
                lambda x, scale, seed=seed: normal(*x.shape, seed=seed) * scale, params, scales
            )
            updates, state = optimizer.update(grads, state, params)
        return updates

    lowered = jax.jit(lambda: two_updates(ours)).lower()
    chex.assert_trees_all_close(lowered.compile()(), jax.jit(lambda: two_updates(theirs))(), atol=1e-3)
    assert "while" not in lowered.as_text()


class Layer(nn.Module):
    plain: bool = False  # has no bias or scale, so that no shape gives a stack of these away

    @nn.compact
    def __call__(self, x):
        if not self.plain:
            x = nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(nn.Conv(4, (3,), use_bias=False)(x)))
        return nn.Dense(4, use_bias=False)(x) * self.param("gain", nn.initializers.ones, (4,)), None


def stack_of(**options):
    return nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)(**options)


class Stacked(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(self.num_classes)(
            stack_of(plain=True, name="stack")(x.reshape(len(x), -1, 4))[0].mean(1)
        )


@pytest.mark.parametrize("settings", [{"name": "muon"}, {"name": "sgd", "decay_on": "kernels"}])
def test_a_stack_is_updated_as_its_layers_would_be(settings):
    x = normal(2, 5, 4)
    params, grads = (random_variables(stack_of(), x, seed)["params"] for seed in (0, 1))
    grads = jax.tree.map(lambda g: (g.T * np.float32([1, 0.1, 0.01])).T, grads)

    def apart(tree):
        return {f"layer{i}": jax.tree.map(lambda leaf, i=i: leaf[i], tree) for i in range(3)}

    optimizer = make_optimizer(OptimizerConfig(weight_decay=0.5, **settings))
    expected = first_update(optimizer, apart(grads), apart(params))
    chex.assert_trees_all_close(apart(first_update(optimizer, grads, params)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "head_decays"), [({"name": "muon"}, False), ({"decay_on": "kernels"}, True)]
)
def test_the_trainer_finds_stacks_and_the_last_layer_by_watching_the_model(settings, head_decays):
    program = prepared(tiny({"model.name": Stacked, "optimizer": settings})).program
    params = jax.tree.map(lambda leaf: np.ones(leaf.shape, "f"), program.variable_shapes["params"])
    updates = first_update(program.optimizer(0.1), jax.tree.map(np.zeros_like, params), params)
    assert jax.tree.map(lambda update: bool(update.any()), updates) == {
        "stack": {"Dense_0": {"kernel": True}, "gain": False},
        "Dense_0": {"kernel": head_decays, "bias": False},
    }


class Level(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, *, train):
        level = self.param("level", nn.initializers.zeros, (self.num_classes,))
        seen = self.variable("batch_stats", "seen", jnp.zeros, ())
        if train:
            seen.value = 0.5 * (seen.value + level[0])
        return jnp.zeros((len(x), 1)) + level


def slope(logits, targets):
    return logits[:, 0]


def descend(folder, more=None, **optimizer):
    """Takes 12 steps at a peak rate of 0.1, on a gradient of 1. Returns the weight and its statistic."""
    optimizer = {"learning_rate": 0.1, "schedule": "constant"} | optimizer
    settings = {"model.name": Level, "train": {"loss": slope, "epochs": 1, "batch_size": 15}}
    train(tiny(settings | {"optimizer": optimizer} | (more or {})), folder)
    variables = jaxgate.load_run(folder)[1]
    return float(variables["params"]["level"][0]), float(variables["batch_stats"]["seen"])


def test_a_schedule_free_optimizer_is_kept_at_its_average_with_statistics_to_match(tmp_path):
    name = "optax.contrib:schedule_free_sgd"
    assert descend(tmp_path / "first", name=name) == pytest.approx((-0.65, -0.65), 1e-4)  # mean(-0.1 * 1..12)

    def nested(learning_rate):
        rules = {True: optax.contrib.schedule_free_sgd(learning_rate)}
        return optax.chain(optax.clip(5), optax.partition(rules, {"level": True}))

    more = {"pretrained": {"run": str(tmp_path / "first"), "keep_head": True}}
    assert descend(tmp_path / "second", more, name=nested) == pytest.approx((-1.3, -1.3), 1e-4)


def test_the_average_of_the_clipped_steps_is_kept(tmp_path):
    expected = np.average(-0.05 * np.arange(1, 13), weights=0.8 ** np.arange(12)[::-1])
    found = descend(tmp_path, name="optax:sgd", average=0.8, clip=0.5)
    assert found == pytest.approx((expected, expected), 1e-4)
    assert final_variables(tmp_path)["params"]["level"][0] == pytest.approx(-0.6, 1e-4)


def test_the_average_follows_the_rate_in_your_own_loop():
    optimizer = make_optimizer(OptimizerConfig(momentum=0, weight_decay=0, schedule="constant", average=0.5))
    state = TrainState.create(
        {"params": {"level": jnp.zeros(2)}, "batch_stats": {"seen": 0.0}}, optimizer, rate_scale=3
    )
    step = jax.jit(make_train_step(Level(2), optimizer, loss=slope))
    for _ in range(2):
        state, _ = step(state, {"image": np.zeros((1, 1)), "label": np.zeros(1, int)})
    assert (state.params["level"][0], state.averaged_params["level"][0]) == pytest.approx((-0.6, -0.5))


def every_fourth(learning_rate):
    return optax.MultiSteps(optax.sgd(learning_rate), 4)


def test_the_schedule_goes_by_the_batches_whatever_the_optimizer_counts(tmp_path):
    expected = -0.1 * sum(1 - step / 12 for step in (3, 7, 11))
    assert descend(tmp_path, name=every_fourth, schedule="linear")[0] == pytest.approx(expected, 1e-4)
    optimizer, total = make_optimizer(OptimizerConfig(name=every_fourth, schedule="linear"), 12), 0
    state, update = optimizer.init(jnp.zeros(())), jax.jit(optimizer.update)
    for _ in range(12):
        change, state = update(jnp.ones(()), state, jnp.zeros(()))
        total += change
    assert total == pytest.approx(expected, 1e-4)


class NoStatistics(nn.Module):
    num_classes: int

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(self.num_classes)(nn.tanh(nn.Dense(8)(x.reshape(len(x), -1))))


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_accumulated_batches_of_32_train_as_one_of_64(tmp_path, stream):
    data = {"flip": True}  # and 180 images, which make five batches of 32 but two of 64
    if stream:
        source = write_folders(tmp_path / "data", pixels(260), [0, 1] * 130)
        data |= {"source": str(source), "stream": True, "alternate_flips": True, "image_size": 8}
    optimizer = {"name": "adamw", "learning_rate": 0.01, "warmup_epochs": 1, "clip": 0.5, "average": 0.5}
    settings = {"model.name": NoStatistics, "data": data, "optimizer": optimizer, "train.epochs": 6}
    (whole,) = train(tiny(settings | {"train.batch_size": 64}), tmp_path / "64")["seeds"]
    config = tiny(settings | OFTEN | {"train.batch_size": 32, "optimizer.accumulate": 2})
    interrupt(config, tmp_path / "32")  # at step 21, between the two halves of an update
    (halves,) = train(config, tmp_path / "32")["seeds"]
    chex.assert_trees_all_close(final_variables(tmp_path / "32"), final_variables(tmp_path / "64"), atol=1e-5)
    assert halves["test_loss"] == pytest.approx(whole["test_loss"], 1e-4)
    for key in ("learning_rate", "train_loss"):
        found, expected = ([line[key] for line in metric_lines(tmp_path / size)] for size in ("32", "64"))
        assert found == pytest.approx(expected, 1e-4)


@pytest.mark.slow
def test_a_run_that_was_killed_under_the_earlier_muon_ends_as_the_unbroken_one_did(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "format_2_muon.zip", tmp_path)
    config = load_config(tmp_path / "killed" / "config.json", {"seeds": 2})
    found = train(config, tmp_path / "killed")["seeds"]
    expected = json.loads((tmp_path / "unbroken.json").read_text())["seeds"]
    assert [seed["test_loss"] for seed in found] == pytest.approx(
        [seed["test_loss"] for seed in expected], 1e-3
    )
    assert train(config, tmp_path / "killed")["seeds"] == found


def test_augmentation_gives_every_crop_and_flip_and_nothing_else():
    (image,) = pixels(1, 4)
    unchanged = Preprocessing(image_shape=(4, 4, 3), mean=(0,), std=(1 / 255,), class_names=())
    outputs = jax.jit(Augment(unchanged, 1, True))(
        np.stack([image] * 300), jax.random.split(jax.random.key(0), 300)
    )
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    expected = {
        padded[i : i + 4, j : j + 4][:, ::flip].tobytes() for i, j in np.ndindex(3, 3) for flip in (1, -1)
    }
    assert {output.tobytes() for output in np.rint(outputs).astype(np.uint8)} == expected


def test_an_optimizer_that_reads_the_loss_cannot_accumulate():
    with pytest.raises(jaxgate.InputError, match="cannot accumulate"):
        recipe_of(name="optax:polyak_sgd", accumulate=2).tried_on({"kernel": jnp.ones(2)})


def test_your_own_loop_gets_an_optimizer_that_takes_no_schedule():
    optimizer, params = make_optimizer(OptimizerConfig(name="optax:sm3")), {"kernel": jnp.ones(2)}
    assert (optimizer.update(params, optimizer.init(params), params)[0]["kernel"] < 0).all()
