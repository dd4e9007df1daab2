"""Parts of the user's own, their options, and settings that have no effect."""

import json
import subprocess
import sys
from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import jaxgate
from jaxgate import InputError, create_model
from jaxgate.config import load_config
from jaxgate.data.augment import cutout, mixup
from jaxgate.layers.calls import called_modules
from jaxgate.models import check_model
from jaxgate.training import train
from tests.helpers import (
    contents,
    final_variables,
    normal,
    prepared,
    random_variables,
    tiny,
    write_config,
)
from tests.training.test_faults import OFTEN, interrupt


class Scale(nn.Module):
    width: int = 1
    activation: object = nn.relu

    @nn.compact
    def __call__(self, x):
        return x * self.activation(self.param("weight", nn.initializers.ones, (self.width,))).mean()


class BlindBlock(jaxgate.ResidualBlock):
    @nn.compact
    def __call__(self, x, train):
        return nn.Conv(self.features, (1, 1), self.strides)(x)


class Annotated(nn.Module):
    num_classes: int
    partitioned: bool = True

    @nn.compact
    def __call__(self, x, *, train):
        def annotate(init, names):
            return nn.with_partitioning(init, names) if self.partitioned else init

        x = jaxgate.IEBN(not train, scale_init=annotate(nn.initializers.ones, ("model",)))(x)
        kernel_init = annotate(nn.initializers.normal(), (None, "model"))
        return nn.Dense(self.num_classes, kernel_init=kernel_init, name="head")(x.reshape(len(x), -1))


def modules_of(model):
    return called_modules(lambda: model.init(jax.random.key(0), jnp.zeros((2, 8, 8, 3)), train=False))


def test_options_reach_each_factory():
    options = {
        "norm": "iebn",
        "norm_options": {"epsilon": 0.5},
        "attention": Scale,
        "attention_options": {"width": 3, "activation": nn.gelu},
        "block": "quotient",
        "block_options": {"alpha": 2.5},
    }
    modules = modules_of(create_model("resnet8", **options))
    assert modules["stem_norm",].epsilon == modules["stage2_block1", "shortcut_norm"].epsilon == 0.5
    assert (modules["attention1",].width, modules["attention1",].activation) == (3, nn.gelu)
    assert modules["stage1_block1",].alpha == 2.5


def test_a_partitioned_model_trains_resumes_and_exports_as_a_plain_one(tmp_path, cli):
    run, export = tmp_path / "run", tmp_path / "weights.safetensors"
    config = tiny(OFTEN | {"model.name": Annotated})
    interrupt(config, run)
    train(config, run)
    train(tiny({"model.name": Annotated, "model.options.partitioned": False}), tmp_path / "plain")
    chex.assert_trees_all_equal(final_variables(run), final_variables(tmp_path / "plain"))
    assert "accuracy" in cli("eval", run).lower()
    cli("export", run, "--out", export)
    assert sorted(array.shape for array in load_file(export).values())[-1] == (64, 10)


def test_a_callable_option_survives_the_stored_config(tmp_path):
    config = load_config({"model": {"attention": Scale, "attention_options.activation": nn.gelu}})
    (tmp_path / "config.json").write_text(config.model_dump_json())
    assert "python:" in (tmp_path / "config.json").read_text()
    for each in (config, load_config(tmp_path / "config.json")):
        assert modules_of(jaxgate.models.build_model(each.model, 10))["attention1",].activation is nn.gelu


@pytest.mark.parametrize(
    ("name", "blocks"),
    [("resnet14", 6), ("resnet18", 8), ("resnext11", 3), ("preresnet8", 3), ("densenet16", 6)],
)
def test_attention_goes_in_every_block_of_every_backbone(name, blocks):
    params = check_model(create_model(name, attention=Scale, attention_at="blocks"), (8, 8, 3), 10)["params"]
    places = [key for key in traverse_util.flatten_dict(params, sep="/") if key.endswith("attention/weight")]
    assert len(places) == blocks and "attention1" not in params


def test_attention_in_a_block_acts_on_the_branch_alone():
    x = np.abs(normal(2, 4, 4, 3))
    block = jaxgate.ResidualBlock(3, branch_attention=partial(Scale, activation=jnp.zeros_like))
    np.testing.assert_array_equal(block.apply(random_variables(block, x, train=False), x, train=False), x)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.attention": Scale, "model.attention_options.widht": 2}, "Did you mean 'width'"),
        ({"model.attention": Scale()}, "takes the class"),
        ({"optimizer.name": optax.adam(0.1)}, "not its result"),
        ({"model.norm_options.name": "a"}, "cannot be set"),
        ({"model": {"attention": "se", "attention_at": "blocks", "block": BlindBlock}}, "branch_attention"),
        ({"optimizer.name": "lion"}, "package.module:name"),
        ({"optimizer.name": "optax:lion", "optimizer.options.b3": 1}, "no option 'b3'"),
        ({"optimizer.options.learning_rate": 1}, "cannot be set"),
        ({"optimizer.name": lambda learning_rate: 3}, "cannot take a step"),
        ({"optimizer.name": "optax:scale_by_adam"}, "would climb"),
        ({"optimizer.name": lambda: optax.MultiSteps(optax.trace(0.9), 4)}, "would climb"),
        ({"optimizer.name": "muon", "optimizer.options.ns_steps": 0}, "ns_steps must be"),
        ({"optimizer.accumulate": 12}, "192 is more than the 180"),
        ({"train.loss": lambda logits, targets: logits.sum()}, "one loss for each example"),
        ({"data.augment": lambda key, images, targets: images}, r"must return \(images, targets\)"),
        ({"data.augment": "mixup", "data.augment_options.alpha": -1}, "at least 0"),
        ({"model.attention": "__main__:Gone"}, "script or a notebook"),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(tiny({"model.name": "resnet8"} | changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("key", "value", "with_effect"),
    [
        ("model.num_heads", 4, {"model.attention": "mha"}),
        ("model.reduction", 4, {"model.attention": "se"}),
        ("model.alpha", 1.5, {"model.branch_activation": "quotient"}),
        ("model.norm_groups", 4, {"model.norm": "gated_group"}),
        ("model.attention_at", "blocks", {"model.attention": "cbam"}),
        ("model.attention_residual", "plain", {"model.attention": "self"}),
        ("model.attention_options", {"width": 2}, {"model.attention": Scale}),
        ("optimizer.step_factor", 0.5, {"optimizer.schedule": "step"}),
        ("data.augment_options", {"alpha": 1.0}, {"data.augment": "mixup"}),
        ("probes.noise_draws", 3, {"probes.noise": True}),
    ],
)
def test_a_setting_is_unused_until_a_part_takes_it(key, value, with_effect):
    settings = {"model.name": "resnet8", key: value}
    assert prepared(tiny(settings)).unused_keys == [key]
    assert prepared(tiny(settings | with_effect)).unused_keys == []


def test_train_warns_of_a_setting_with_no_effect(tmp_path, caplog):
    train(tiny({"optimizer": {"name": "optax:lion", "momentum": 0.9}, "train.epochs": 1}), tmp_path)
    assert "optimizer.momentum has no effect" in caplog.text


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.2, 1.0, 8.0]))
def test_mixup_blends_images_and_targets_alike(seed, alpha):
    images = jnp.asarray(normal(4, 2, 2, 1))
    mixed, targets = mixup(jax.random.key(seed), images, jnp.eye(4), alpha)
    np.testing.assert_allclose(mixed, np.einsum("ij,jhwc->ihwc", targets, images), atol=1e-5)
    np.testing.assert_allclose(targets.sum(-1), 1, atol=1e-6)


def test_cutout_blanks_one_square_anywhere():
    images, targets = cutout(jax.random.key(0), jnp.ones((400, 6, 6, 2)), jnp.ones((400, 1)), size=3)
    blank = np.asarray(images[..., 0] == 0)
    np.testing.assert_array_equal(blank, blank.any(2)[:, :, None] & blank.any(1)[:, None, :])
    assert set(blank.sum((1, 2))) == {4, 6, 9} and blank.any(0).all() and targets.all()


def scaled_loss(logits, targets, scale):
    return scale * optax.softmax_cross_entropy(logits, targets)


def test_an_own_loss_and_augmentation_are_what_is_trained_on(tmp_path):
    """Twice the loss at half the rate is the same run, and moving every target moves the head's columns."""
    plain = {"optimizer.weight_decay": 0, "train.epochs": 1}
    (expected,) = train(tiny(plain), tmp_path / "plain")["seeds"]
    own = {"train": {"loss": scaled_loss, "loss_options.scale": 2}, "optimizer.learning_rate": 0.025}
    (found,) = train(tiny(plain | own), tmp_path / "doubled")["seeds"]
    chex.assert_trees_all_close(
        *(final_variables(tmp_path / name) for name in ("plain", "doubled")), atol=1e-5
    )
    assert found["test_loss"] == pytest.approx(expected["test_loss"], 1e-4)  # still the cross-entropy

    def all_sevens(key, images, targets):
        return images, jnp.zeros_like(targets).at[:, 7].set(1)

    train(tiny(plain | {"data.augment": all_sevens}), tmp_path / "sevens")
    assert final_variables(tmp_path / "sevens")["params"]["head"]["bias"].argmax() == 7


OWN_MODEL = """
import flax.linen as nn
GAIN = 1.0
class Net(nn.Module):
    num_classes: int
    @nn.compact
    def __call__(self, x, *, train):
        return GAIN * nn.Dense(self.num_classes)(x.reshape(len(x), -1))
"""


def test_code_that_was_edited_between_seeds_is_refused_unless_accepted(tmp_path, cli, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    out = tmp_path / "run"
    config = write_config(tmp_path / "c.json", {"model.name": "edited_net:Net", "train.epochs": 1})

    def train_with(text, *arguments, status=0):
        (tmp_path / "edited_net.py").write_text(text)
        sys.modules.pop("edited_net", None)
        return cli("train", config, "--out", out, *arguments, status=status)

    train_with(OWN_MODEL)
    train_with(OWN_MODEL, "seeds=2")
    before, edited = contents(out), OWN_MODEL.replace("1.0", "2.50")
    assert "(edited_net, model.name)" in train_with(edited, "seeds=3", status=2) and contents(out) == before
    assert "has changed" in cli("eval", out)
    train_with(edited, "seeds=3", "--accept-code-change")
    train_with(edited, "seeds=3")
    stored = json.loads((out / "run.json").read_text())
    (change,) = stored["code_changes"]
    assert (change["changed"], change["seeds_before"]) == (["edited_net", "model.name"], [0, 1])
    assert (out / change["earlier_sources"]["edited_net"]).read_text() == OWN_MODEL
    assert (out / stored["sources"]["edited_net"]).read_text() == edited


@pytest.mark.slow
def test_a_class_from_a_script_can_be_traced(tmp_path, cli):
    script = OWN_MODEL + (
        "import jaxgate\nfrom tests.helpers import tiny\n"
        "jaxgate.training.train(tiny({'model.name': Net, 'train.epochs': 1}), 'run')\n"
        "assert type(jaxgate.load_run('run')[0]) is Net\n"
    )
    (tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    (copy,) = (tmp_path / "run" / "code").rglob("main-*.py")
    assert copy.read_text() == script and str(copy) in cli("eval", tmp_path / "run", status=2)
