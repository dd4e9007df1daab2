from itertools import zip_longest

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from jaxgate import InputError, create_model
from jaxgate.models import MODEL_NAMES, check_model, count_parameters, parts
from tests.helpers import normal, random_variables


@pytest.mark.parametrize(
    ("name", "classes", "options", "count"),
    [
        ("resnet164", 100, {"norm": "iebn"}, 1_751_508),
        ("resnet164", 100, {}, 1_727_284),
        ("resnet20", 10, {}, 269_722),
        ("resnet20", 10, {"attention": "self"}, 286_189),
        ("resnet20", 10, {"attention": "mha"}, 291_677),
        ("resnet20", 10, {"attention": "cbam"}, 270_691),
        ("resnet44", 10, {"block": "quotient"}, 681_818),
        ("resnet56", 10, {"shortcut": "conv3x3"}, 876_250),
        ("resnet110", 10, {"block": "additive_twin"}, 1_751_194),
        # torchvision's
        ("resnet18", 1000, {}, 11_689_512),
        ("resnet34", 1000, {}, 21_797_672),
        ("resnet50", 1000, {}, 25_557_032),
        ("resnet101", 1000, {}, 44_549_160),
        ("resnet152", 1000, {}, 60_192_808),
        ("resnext50", 1000, {}, 25_028_904),
    ],
)
def test_published_parameter_counts(name, classes, options, count):
    assert (
        count_parameters(check_model(create_model(name, classes, **options), (32, 32, 3))["params"]) == count
    )


@pytest.mark.parametrize(
    ("name", "millions"), [("preresnet164", 1.7), ("densenet100", 0.8), ("resnext29", 34.4)]
)
def test_counts_that_are_published_in_millions(name, millions):
    assert (
        round(count_parameters(check_model(create_model(name), (32, 32, 3))["params"]) / 1e6, 1) == millions
    )


def gradients(model, x):
    variables = random_variables(model, x, train=False)

    def loss(params):
        return jnp.square(model.apply(variables | {"params": params}, x, train=True, mutable=True)[0]).mean()

    return variables["params"], loss


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_listed_model_gives_logits(name):
    assert check_model(create_model(name), (32, 32, 3), 10)["params"]["head"]["kernel"].shape[1] == 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["resnet14", "resnet18", "resnet50", "preresnet20", "densenet16", "resnext29", "resnext50", "screennet"],
)
def test_forward_and_backward_in_each_family(name):
    narrow = {"groups": 2, "group_width": 2} if "resnext" in name else {}
    model = create_model(name, width=2 if "densenet" in name else 4, **narrow)
    params, loss = gradients(model, normal(3, 8, 8, 3))
    grads = jax.jit(jax.grad(loss))(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    assert np.any(grads["stage1_conv" if name == "screennet" else "stem_conv"]["kernel"]) and np.any(
        grads["head"]["kernel"]
    )


@pytest.mark.parametrize(
    "name", ["resnet11", "resnet18", "preresnet8", "densenet16", "resnext11", "screennet"]
)
def test_every_family_takes_every_norm_and_attention(name):
    for norm, attention in zip_longest(parts.NORMS, parts.ATTENTIONS):
        norm, attention = norm or "bn", attention or "none"
        model = create_model(name, norm=norm, attention=attention, num_heads=2)
        params = traverse_util.flatten_dict(check_model(model, (8, 8, 3), 10)["params"], sep="/")
        assert any("gate_scale" in key for key in params) == (norm == "iebn" or "gated" in norm)
        assert any("attention3" in key for key in params) == (attention != "none")


@pytest.mark.slow
def test_arms_of_one_seed_share_their_initial_weights():
    def initial(**options):
        model = create_model("resnet8", width=2, shortcut="conv3x3", **options)
        return traverse_util.flatten_dict(model.init(jax.random.key(3), jnp.zeros((2, 4, 4, 1)), train=False))

    baseline, variant = initial(), initial(norm="iebn", attention="cbam", block="quotient")
    chex.assert_trees_all_equal({path: variant[path] for path in baseline}, baseline)


def test_layers_may_be_callables():
    model = create_model("resnet11", norm=nn.LayerNorm, attention=lambda: nn.PReLU(), block="quotient")
    variables = check_model(model, (8, 8, 3), 10)
    assert "stem_norm" not in variables["batch_stats"] and "PReLU_2" in variables["params"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet21", {}, "Try 20 or 26"),
        ("resnet2", {}, "impossible"),
        ("densenet41", {}, r"6n\+4"),
        ("resnte20", {}, "Did you mean 'resnet20'"),
        ("resnet20", {"norm": "iebm"}, "Did you mean 'iebn'"),
        ("resnet20", {"atention": "mha"}, "Did you mean 'model.attention'"),
        ("resnet20", {"block": "quotient", "alpha": 1}, "alpha.*greater than 1"),
        ("resnet20", {"attention": "mha", "num_heads": 5}, "does not divide"),
        ("resnet20", {"block": "quotient", "shortcut": "pad"}, "would stay zero"),
        ("resnet20", {"frozen_gate": True}, "has no gate"),
        ("resnet20", {"norm": "group", "stats_group_size": 4}, "no meaning"),
        ("resnet20", {"attention": "layer_scale", "attention_control": "identity"}, "no meaning"),
        ("resnet20", {"attention": "eca", "attention_options": {"kernel_size": 4}}, "odd number"),
        ("resnet20", {"norm": nn.PReLU, "block_options": {"zero_init_last": True}}, "takes scale_init"),
        ("resnet18", {"block": "bottleneck"}, "fixed kind"),
        ("preresnet20", {"block": "quotient"}, "needs a resnet"),
        ("densenet40", {"block": "quotient"}, "needs a resnet"),
        ("no.such:module", {}, "cannot import"),
    ],
)
def test_impossible_models_are_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        check_model(create_model(name, **options), (8, 8, 3))


def test_a_model_that_fails_inside_flaxs_nnx_is_pointed_to_the_extra(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "broken_nnx.py").write_text("exec('raise ImportError', {'__name__': 'flax.nnx'})")
    with pytest.raises(InputError, match="'nnx' extra"):
        create_model("broken_nnx:Net")
