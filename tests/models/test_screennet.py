"""The screening network, its whitening and its recipe."""

import dataclasses

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgate
from jaxgate import InputError, create_model
from jaxgate.config import load_config
from jaxgate.config.files import bundled_configs, load_document
from jaxgate.data import Split, load_dataset
from jaxgate.models import check_model, parts, whiten
from jaxgate.models.registry import resolve_model
from jaxgate.models.whitening import Whitening
from jaxgate.training import train
from jaxgate.training.preparing import prepare_run
from tests.helpers import final_variables, normal, random_variables, relative_error, tiny, value_and_gradients

ARMS = [
    *({"norm": norm} for norm in parts.NORMS[1:]),
    *(
        {"attention": name, "attention_at": at}
        for name in parts.ATTENTIONS[1:]
        for at in ("stages", "blocks")
    ),
    *({"block": block} for block in ("bottleneck", "quotient", "additive_twin")),
    {"norm": "iebn", "frozen_gate": True},
    {"attention": "self", "attention_control": "identity"},
    {"attention": "mha", "attention_control": "uniform"},
    {"block": "quotient", "alpha": 1.5},
    {"block": "quotient", "stem_activation": "relu"},
]
SMALL = {"model.name": "screennet", "model.width": 8, "train.epochs": 2}


@pytest.mark.slow
def test_every_part_and_control_swaps_in_and_changes_the_network():
    traces = set()
    for options in [{}, *ARMS]:
        resolved = resolve_model(load_config({"model": {"name": "screennet", **options}}).model, 10)
        assert not resolved.unused_keys
        model, x = resolved.module, normal(2, 8, 8, 3)
        traced = jax.make_jaxpr(lambda v, m=model, x=x: m.apply(v, x, train=False))
        traces.add(str(traced(check_model(model, (8, 8, 3), 10))))
    assert len(traces) == 1 + len(ARMS)


def test_a_blocks_arms_have_the_same_layers_and_no_shortcut_to_set():
    def shapes(**options):
        return flatten_dict(check_model(create_model("screennet", **options), (32, 32, 3)))

    assert shapes() == shapes(block="quotient") == shapes(block="additive_twin")
    config = load_config({"model": {"name": "screennet", "shortcut": "conv3x3"}})
    assert resolve_model(config.model, 10).unused_keys == ["model.shortcut"]


@pytest.mark.parametrize("shape", [(2, 2, 1), (5, 40, 4), (28, 28, 1), (64, 48, 3)])
def test_any_image_of_two_pixels_or_more_will_do(shape):
    check_model(create_model("screennet"), shape, 10)
    with pytest.raises(InputError, match="at least 2x2"):
        check_model(create_model("screennet"), (1, *shape[1:]))


@pytest.mark.slow
def test_the_fast_forms_keep_its_gradient():
    # Its first stage is too narrow for the fused pool, and the other two take it.
    model, x = create_model("screennet", width=8), normal(4, 18, 18, 3)
    variables = random_variables(model, x, train=False)

    def apply(variables, x):
        return model.apply(variables, x, train=True, mutable=["batch_stats"])[0]

    found = jaxgate.fast_paths()(value_and_gradients)(apply, variables, x)
    for pair in zip(found, value_and_gradients(apply, variables, x), strict=True):
        assert relative_error(*pair) < 1e-4


def unfitted(channels):
    return {"batch_stats": {"whitening": {"kernel": np.zeros((2, 2, channels, 1))}}}


@settings(max_examples=6)
@given(st.integers(1, 4), st.integers(0, 99))
def test_whitened_patches_are_uncorrelated_and_the_relu_loses_nothing(channels, seed):
    images = (normal(50, 7, 6, channels, seed=seed).cumsum(1).cumsum(2) + 1).cumsum(3)
    fitted = whiten(unfitted(channels), images)["batch_stats"]["whitening"]
    y, count = np.asarray(Whitening().apply({"batch_stats": fitted}, images)), 4 * channels
    parts_of_a_patch = (y[..., :count].clip(0) - y[..., count : 2 * count].clip(0)).reshape(-1, count)
    np.testing.assert_allclose(parts_of_a_patch.T @ parts_of_a_patch / 1500, np.eye(count), atol=0.02)
    assert y.shape[-1] % 16 == 0
    np.testing.assert_allclose(np.square(y).mean((0, 1, 2)), 1, atol=0.02)


def test_blank_images_give_a_finite_whitening_and_bad_ones_are_refused():
    assert np.isfinite(jax.tree.leaves(whiten(unfitted(3), np.zeros((1, 2, 2, 3))))).all()
    for images in (
        np.zeros((0, 4, 4, 3)),
        np.zeros((4, 4, 3)),
        np.zeros((1, 4, 4, 1)),
        np.full((1, 4, 4, 3), np.nan),
    ):
        with pytest.raises(InputError, match="finite images of shape"):
            whiten(unfitted(3), images)
    with pytest.raises(InputError, match="only the variables of a screennet"):
        whiten({"params": {}}, np.zeros((1, 4, 4, 3)))


@pytest.mark.slow
def test_a_run_stores_the_whitening_of_its_training_split_alone_and_never_moves_it(tmp_path, cli):
    config = tiny(SMALL | {"optimizer.weight_decay": 0.01})
    dataset = load_dataset(config.data)
    expected = whiten(unfitted(1), dataset.preprocessing.normalise(dataset.train.images()))["batch_stats"]
    results = train(config, tmp_path / "run")
    stored = final_variables(tmp_path / "run")["batch_stats"]["whitening"]["kernel"]
    np.testing.assert_array_equal(stored, expected["whitening"]["kernel"])
    scored = cli("eval", tmp_path / "run", "--json", as_json=True)
    assert scored["seeds"][0]["test_loss"] == pytest.approx(results["seeds"][0]["test_loss"], rel=1e-5)

    # Other data moves a fresh network's whitening, and not that of a network which is fine-tuned.
    other = dataclasses.replace(dataset, train=Split.whole(dataset.train.images() // 2, dataset.train.labels))
    for changes, is_kept in (({}, False), ({"pretrained.run": str(tmp_path / "run")}, True)):
        run = prepare_run(tiny(SMALL | changes), other)
        started = run.starter(random_variables(run.program.model, normal(2, 8, 8, 1), train=False))
        assert np.array_equal(started["batch_stats"]["whitening"]["kernel"], stored) == is_kept


def test_bundled_recipes_hold_out_enough_images_to_tell_rates_apart():
    sizes = {"cifar10": 50_000, "cifar100": 50_000, "mnist": 60_000, "fashion_mnist": 60_000}
    sizes |= {"svhn_cropped": 73_257, "imagenet2012": 1_281_167}
    recipes = [load_config(name).data for name in bundled_configs() if "arms" not in load_document(name)]
    held_out = [sizes[d.source[5:]] * d.validation_fraction for d in recipes if d.source.startswith("tfds:")]
    assert len(held_out) > 20 and min(held_out) >= 5000
