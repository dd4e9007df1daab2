"""A size that cannot run gets one message, and one that can is let through."""

import pytest

from jaxgate import InputError
from jaxgate.config import Config, load_config
from jaxgate.config.validation import known_keys
from jaxgate.training import sizes
from tests.helpers import prepared

SIZES = [
    "data.train_limit",
    "data.test_limit",
    "data.image_size",
    "data.crop_padding",
    "data.mix_ratio",
    "model.width",
    "model.groups",
    "model.group_width",
    "model.norm_groups",
    "model.stats_group_size",
    "model.num_heads",
    "model.reduction",
    "train.epochs",
    "train.batch_size",
    "train.eval_batch_size",
    "optimizer.warmup_epochs",
    "mesh.seed",
    "mesh.data",
    "mesh.seeds_per_device",
    "checkpoint.every_steps",
    "checkpoint.keep",
    "probes.noise_draws",
    "probes.noise_examples",
]


@pytest.mark.parametrize("key", SIZES)
def test_each_size_has_a_stated_limit(key):
    assert key in known_keys(Config)
    with pytest.raises(InputError, match=rf"^{key}: the limit is [\d,]+ \(got"):
        load_config({}, {key: 10**19})


def test_large_values_that_cost_nothing_are_allowed():
    config = load_config({}, ["data.train_limit=1e12", "checkpoint.every_steps=1e12", "model.reduction=1e10"])
    assert config.data.train_limit == 10**12


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.width": 20_000}, "a model of [0-9,]+ parameters needs at least"),
        (
            {"model.width": 256, "data.image_size": 128, "train.batch_size": 90},
            "training on 90 images of 128x128",
        ),
        ({"train.eval_batch_size": 10**7}, "scoring 10,000,000 images.*limit here is 2.0 GB"),
        ({"train.epochs": 10**9}, "the limit is 2,147,483,647"),
        ({"optimizer.schedule": "step", "optimizer.milestones": [1e9]}, "milestones reach step"),
        ({"train.eval_batch_size": 10**5}, None),
    ],
)
def test_sizes_that_cannot_fit_together(monkeypatch, overrides, message):
    monkeypatch.setattr(sizes, "device_memory", lambda: 2e9)
    small = {"model.name": "resnet8", "data.train_limit": 100, "train.batch_size": 8, "mesh.data": 1}
    run = prepared(load_config({}, small | overrides))

    def check():
        sizes.check_length(run)
        sizes.check_memory(run)

    if message is None:
        assert check() is None
    else:
        with pytest.raises(InputError, match=message):
            check()
