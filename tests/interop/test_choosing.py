"""Which of a file's arrays become the network. Nothing is built or compiled here."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import InputError
from jaxgate.interop.checkpoint_files import Checkpoint
from jaxgate.interop.networks import choose_network, find_head
from tests.interop.networks import (
    as_in_the_paper,
    as_sequential,
    as_transformers,
    backbone,
    head,
    resnet,
    under,
)

RIGHT, OTHER = (resnet((1, 2, 1, 1), bottleneck=True, seed=seed) for seed in (0, 1))
BODY = backbone(RIGHT)
FEATURES = 64
ONE = np.ones(1)


def taken(arrays, name=None, entries=None):
    network = choose_network(Checkpoint({"": arrays}, entries or {}), name)
    return network.backbone | (find_head(network, FEATURES) or {})


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[key], expected[key]) for key in expected)


WORDS = ["module", "model", "_orig_mod", "backbone", "encoder", "net", "0", "timm_model", "loss", "a+b", "层"]


@given(st.lists(st.sampled_from(WORDS), max_size=4), st.sampled_from(["fc", "linear", "classifier", "fc.1"]))
def test_any_prefix_is_taken_off(words, head_name):
    prefix = "".join(f"{word}." for word in words)
    assert_same(taken(under(prefix, BODY | head(RIGHT, head_name))), RIGHT)


@pytest.mark.parametrize(
    "arrays",
    [
        under("resnet.", as_transformers(RIGHT)) | head(RIGHT, "classifier.1"),
        under("feature_extractor.", as_sequential(RIGHT)) | head(RIGHT, "classifier"),
        under("0.", as_sequential(RIGHT)) | head(RIGHT, "1.2"),
        as_in_the_paper(RIGHT),
        under("state_dict.backbone.", BODY) | head(RIGHT, "state_dict.head.fc"),
        under("model.", RIGHT) | {"criterion.weight": ONE, "val_acc.tp": ONE},
        RIGHT | {"loss_fn.pos_weight": ONE, "layer1.0.total_ops": ONE, "bn1.num_batches_tracked": ONE},
        BODY | head(RIGHT, "last_linear"),
        under("encoder.", BODY) | head(RIGHT, "classifier") | head(OTHER, "projector.0"),
        {key.replace("layer2.", "layer2._orig_mod."): value for key, value in RIGHT.items()},
    ],
)
def test_other_libraries_names_give_the_same_arrays(arrays, said):
    assert_same(taken(arrays), RIGHT)
    assert "Warning" not in said.text


@pytest.mark.parametrize(
    ("latest", "averaged"),
    [
        ("state_dict.", "state_dict_ema."),
        ("model.", "model_ema.module."),
        ("net.", "EMA.shadow."),
        ("model.", "modelEMA."),
        ("model.", "emamodel."),
        ("model_state_dict.", "swa_state_dict."),
        ("", "ema."),
        ("state_dict.online_model.", "state_dict.ema_model."),
    ],
)
def test_averaged_weights_are_taken_and_named(latest, averaged, said):
    arrays = under(latest, OTHER) | under(averaged, RIGHT)
    assert_same(taken(arrays), RIGHT)
    assert f"averaged (EMA or SWA) weights under '{averaged.replace('module.', '')[:-1]}'" in said.text
    assert_same(taken(arrays, latest[:-1] or "."), OTHER)


def test_an_average_gets_its_own_head():
    latest = under("backbone.", backbone(OTHER)) | head(OTHER, "head")
    arrays = latest | under("backbone_ema.", BODY) | head(RIGHT, "head_ema")
    assert_same(taken(arrays), RIGHT)
    assert_same(taken(arrays, "backbone"), OTHER)


@pytest.mark.parametrize(("steps", "expected"), [(5, RIGHT), (0, OTHER)])
def test_an_averaged_model_is_known_by_its_counter(steps, expected, said):
    arrays = under("model.", OTHER) | under("smooth.module.", RIGHT) | {"smooth.n_averaged": np.array(steps)}
    assert_same(taken(arrays), expected)
    assert ("averaged nothing yet" in said.text) == (steps == 0)


def test_mmengine_keeps_the_average_in_state_dict():
    arrays = under("state_dict.backbone.", BODY) | head(RIGHT, "state_dict.head.fc")
    swapped = under("backbone.", backbone(OTHER)) | head(OTHER, "head.fc")
    arrays |= under("ema_state_dict.module.", swapped) | {"ema_state_dict.steps": ONE}
    entries = {"meta": {}, "state_dict": {}, "ema_state_dict": {}}
    assert_same(taken(arrays, entries=entries), RIGHT)
    assert_same(taken(arrays, "ema_state_dict", entries), OTHER)
    del arrays["ema_state_dict.steps"]  # without MMEngine's counter, the names mean what they say
    assert_same(taken(arrays, entries=entries), OTHER)


def test_an_average_of_parameters_gets_the_latest_statistics(said):
    parameters = {key: value for key, value in RIGHT.items() if "running" not in key}
    assert_same(taken(under("model.", OTHER) | under("ema.", parameters)), OTHER | parameters)
    assert "no running statistics" in said.text


def test_an_average_without_names_is_warned_of(said):
    assert_same(taken(under("model.", RIGHT), entries={"ema_decay": 0.99}), RIGHT)
    assert "Warning" not in said.text
    taken(under("model.", RIGHT), entries={"ema": {"shadow_params": [ONE]}})
    assert "did not take ema" in said.text


@pytest.mark.parametrize(
    ("main", "second"), [("encoder_q", "encoder_k"), ("student", "teacher"), ("net", "schema")]
)
def test_a_second_network_is_passed_over_and_named(main, second, said):
    assert_same(taken(under(f"{second}.", OTHER) | under(f"{main}.", RIGHT) | {"queue": ONE}), RIGHT)
    assert f"under '{main}', and not '{second}'" in said.text


def test_a_wrong_choice_lists_the_networks():
    with pytest.raises(InputError, match="Choose from: ema, model"):
        taken(under("model.", OTHER) | under("ema.", RIGHT), "best")
    with pytest.raises(InputError, match="holds one network"):
        taken(RIGHT, "best")


@pytest.mark.parametrize(
    "after",
    [
        {},
        {"fc.0.weight": np.ones((FEATURES, FEATURES))} | head(RIGHT, "fc.2"),
        {"neck.bn.weight": np.ones(FEATURES)} | head(RIGHT, "head.fc"),
        {"classifier.weight": np.ones((3, 2 * FEATURES))},
        head(RIGHT, "projection_head"),
    ],
)
def test_what_is_not_one_linear_layer_is_no_head(after, said):
    assert_same(taken(BODY | after), BODY)
    assert "no head" in said.text and all(key in said.text for key in after)


def test_a_head_that_feeds_another_layer_is_no_head(said):
    second_head = {"auxiliary.weight": np.ones((2, FEATURES))}
    assert_same(taken(under("resnet.", RIGHT) | second_head), RIGHT)
    assert "no head" not in said.text
    assert_same(taken(under("resnet.", RIGHT) | {"classifier.1.weight": np.ones((2, 3))}), BODY)
    assert "no head" in said.text


def test_a_head_with_no_bias_gets_zeros(said):
    assert_same(taken(BODY | {"fc.weight": RIGHT["fc.weight"]}), RIGHT | {"fc.bias": np.zeros(3)})
    assert "no bias" in said.text


def test_a_strange_layer_is_refused_inside_the_network_and_named_outside_it(said):
    with pytest.raises(InputError, match=r"unknown keys: global_pool\.p"):
        taken(under("model.", RIGHT | {"global_pool.p": ONE}))
    assert_same(taken(under("model.", RIGHT) | {"normalize.mean": ONE}), RIGHT)
    assert "Warning: left out normalize.mean" in said.text
