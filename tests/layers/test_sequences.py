"""Masks and causality, on sequences, images and volumes."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxgate
from jaxgate._kernels import attention
from jaxgate.testing import assert_causal
from tests.helpers import forward, normal, random_variables, relative_error, value_and_gradients

SHAPES = {"1d": (3, 5, 4), "2d": (3, 3, 2, 4), "3d": (3, 3, 2, 2, 4)}
CAUSAL = {
    "causal_layer": jaxgate.GatedLayerNorm(causal=True),
    "causal_self": jaxgate.SelfAttention(causal=True),
    "causal_mha": jaxgate.MultiHeadAttention(2, causal=True),
    "causal_uniform": jaxgate.SelfAttention(causal=True, control="uniform"),
}
MASKED = {
    "iebn": jaxgate.IEBN(use_running_average=False),
    "iebn_evaluating": jaxgate.IEBN(use_running_average=True),
    "group": jaxgate.GatedGroupNorm(2),
    "layer": jaxgate.GatedLayerNorm(),
    "causal_layer": CAUSAL["causal_layer"],
    "self": jaxgate.SelfAttention(),
    "causal_mha": CAUSAL["causal_mha"],
    "cbam": jaxgate.CBAM(2),
    "se": jaxgate.SqueezeExcite(2),
    "eca": jaxgate.ECA(),
    "srm": jaxgate.SRM(use_running_average=False),
    "layer_scale": jaxgate.LayerScale(),
}
VARIANTS = {
    "instance": jaxgate.GatedGroupNorm(None, group_size=1),
    "layer_over_all": jaxgate.GatedLayerNorm(reduction_axes=(1, 2), gate_operator="dense"),
    "uniform_self": jaxgate.SelfAttention(control="uniform"),
    "uniform_cbam": jaxgate.CBAM(2, control="uniform"),
}
seeds = st.integers(0, 2**16)


# The three variants share their handling of axes with another layer here, so one rank is enough for them.
@pytest.mark.parametrize(
    ("name", "rank"),
    [
        (name, rank)
        for name in MASKED
        for rank in (["2d"] if name in ("iebn_evaluating", "causal_layer", "causal_mha") else SHAPES)
    ],
)
def test_what_lies_under_the_mask_changes_nothing(name, rank):
    layer, shape = MASKED[name], SHAPES[rank]
    x, signal = normal(*shape), normal(*shape, seed=1)
    variables = random_variables(layer, x)

    def loss(params, x, mask):
        y, statistics = layer.apply({**variables, "params": params}, x, mask=mask, mutable=["batch_stats"])
        y = jnp.where(mask[..., None], y, 0)
        return (y * signal).sum(), (y, statistics)

    observe = jax.jit(jax.grad(loss, (0, 1), has_aux=True))

    @settings(max_examples=10)
    @given(seeds, st.sampled_from([np.nan, np.inf, -3e38, 1e15, 7]))
    def check(seed, filler):
        mask = normal(*shape[:-1], seed=seed) > -0.5
        mask[seed % 4 :][:1] = False  # mostly, one example is masked whole
        found = observe(variables["params"], np.where(mask[..., None], x, np.float32(filler)), mask)
        chex.assert_tree_all_finite(found)
        chex.assert_trees_all_close(found, observe(variables["params"], x, mask), atol=1e-6, rtol=0)

    check()


@pytest.mark.parametrize("name", [*MASKED, *VARIANTS])
def test_a_padded_sequence_gives_what_the_short_one_gives(name):
    layer, short = (MASKED | VARIANTS)[name], normal(3, 4, 4) - 1
    variables = random_variables(layer, short)
    padded = np.pad(short, [(0, 0), (1, 2), (0, 0)], constant_values=np.nan)
    output = forward(layer, variables, padded, mask=np.isfinite(padded[..., 0]))
    assert np.isfinite(output).all()
    np.testing.assert_allclose(output[:, 1:5], forward(layer, variables, short), atol=1e-5)


@pytest.mark.parametrize("group_size", [None, 2])
def test_a_batch_that_is_masked_whole_adds_nothing_to_the_running_statistics(group_size):
    layer = jaxgate.BatchNorm(use_running_average=False, momentum=0.0, stats_group_size=group_size)
    x = normal(4, 3, 2) + 5
    variables = random_variables(layer, x)
    statistics = jax.jit(lambda mask: layer.apply(variables, x, mask=mask, mutable=True)[1]["batch_stats"])
    mask = np.zeros((4, 3), bool)
    chex.assert_trees_all_equal(statistics(mask), variables["batch_stats"])
    mask[:2] = True
    expected = {"mean": x[:2].mean((0, 1)), "var": x[:2].var((0, 1))}
    chex.assert_trees_all_close(statistics(mask), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["iebn", "layer", "self"])
def test_a_mask_names_positions_even_when_all_axes_are_of_one_size(name):
    layer, x = MASKED[name], normal(4, 4, 4)
    variables, mask = random_variables(layer, x), np.tri(4, dtype=bool)
    expected = forward(layer, variables, x, mask=mask[..., None])
    np.testing.assert_array_equal(forward(layer, variables, x, mask=mask), expected)


@pytest.mark.parametrize(
    ("gated", "plain", "fields"),
    [(jaxgate.GatedGroupNorm, nn.GroupNorm, {"num_groups": 2}), (jaxgate.GatedLayerNorm, nn.LayerNorm, {})],
)
def test_an_open_gate_gives_flaxs_norm_under_a_mask_of_entries(gated, plain, fields):
    x = normal(2, 3, 8)
    mask = (np.arange(x.size) % 3 > 0).reshape(x.shape)
    layer = gated(gate_bias_init=40.0, frozen_gate=True, **fields)
    variables = random_variables(layer, x)
    expected = forward(plain(use_fast_variance=False, **fields), variables, x, mask=mask)
    np.testing.assert_allclose(forward(layer, variables, x, mask=mask), expected, atol=1e-5)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("layer", CAUSAL.values(), ids=CAUSAL)
def test_later_positions_change_nothing(layer, shape):
    x = normal(*shape)
    variables, in_one_row = random_variables(layer, x), x.reshape(len(x), -1, shape[-1])
    run = jax.jit(lambda row: layer.apply(variables, row.reshape(shape)).reshape(row.shape))

    @settings(max_examples=10)
    @given(seeds, st.integers(1, in_one_row.shape[1] - 1))
    def check(seed, cut):
        changed = in_one_row.copy()
        changed[:, cut:] += 100 * normal(*changed[:, cut:].shape, seed=seed)
        np.testing.assert_allclose(run(changed)[:, :cut], run(in_one_row)[:, :cut], atol=1e-6, rtol=0)

    check()


@pytest.mark.parametrize("layer", CAUSAL.values(), ids=CAUSAL)
def test_a_causal_output_is_what_the_plain_layer_makes_of_the_positions_so_far(layer):
    x = normal(2, 5, 4)
    variables = random_variables(layer, x)
    expected = forward(layer.clone(causal=False), variables, x[:, :3])[:, -1]
    np.testing.assert_allclose(forward(layer, variables, x)[:, 2], expected, atol=1e-5)


def test_a_long_sequence_is_attended_in_blocks_with_the_same_result(monkeypatch):
    heads, kept = normal(3, 2, 2, 7, 3), normal(2, 7) > -0.5

    def observe():
        return value_and_gradients(lambda *heads: attention.attend_to_visible(*heads, kept, True), *heads)

    whole = observe()
    monkeypatch.setattr(attention, "_SCORES_PER_BLOCK", 2 * 2 * 7 * 3)
    chex.assert_trees_all_close(observe(), whole, atol=1e-5)
    monkeypatch.setattr(attention, "_MAX_BLOCKS_WITHOUT_A_LOOP", 2)
    chex.assert_trees_all_close(observe(), whole, atol=1e-5)


def test_statistics_over_positions_are_refused_as_causal():
    with pytest.raises(ValueError, match="cover later positions"):
        random_variables(jaxgate.GatedLayerNorm(causal=True, reduction_axes=(1, 2)), normal(2, 3, 4))


@pytest.mark.parametrize("layer", [jaxgate.GatedLayerNorm(), jaxgate.SelfAttention(), jaxgate.BatchNorm()])
def test_assert_causal_finds_a_leak_in_a_new_layer(layer):
    x = normal(2, 4, 4)
    mode = {"use_running_average": True} if isinstance(layer, nn.BatchNorm) else {}
    variables = jax.jit(lambda: layer.init(jax.random.key(0), x, **mode))()
    with pytest.raises(AssertionError, match="not causal"):
        assert_causal(layer, variables, x)
    assert_causal(layer if mode else layer.clone(causal=True), variables, x, **mode)


def test_assert_causal_takes_a_function_of_tokens():
    tokens = np.zeros((1, 4), np.int32)
    assert_causal(lambda x: x.cumsum(1), tokens)
    assert_causal(lambda x: x.cumsum(0), tokens.T, axis=0)
    with pytest.raises(AssertionError, match="from position 3 on"):
        assert_causal(lambda x: x.at[:, 2].add(x[:, 3] * (x[:, 2] == 0)), tokens)
    with pytest.raises(AssertionError, match="not finite"):
        assert_causal(lambda x: x / 0, tokens)
    with pytest.raises(ValueError, match="the output has 1"):
        assert_causal(lambda x: x[:, :1], tokens)
    with pytest.raises(TypeError, match="must return one array"):
        assert_causal(lambda x: (x, x.sum()), tokens)
    with pytest.raises(ValueError, match="lacks the axis of time"):
        assert_causal(lambda x: x, tokens[0])


def test_assert_causal_never_checks_new_parameters_without_noise():
    layer, x = jaxgate.GatedLayerNorm(), normal(2, 4, 4)
    variables = jax.jit(layer.init)(jax.random.key(0), x)
    with pytest.raises(AssertionError, match="not causal"):
        assert_causal(jax.jit(layer.apply), variables, x)
    with pytest.raises(AssertionError, match="not causal"):
        assert_causal(layer, variables, x, rngs={"dropout": jax.random.key(0)})
    with pytest.raises(TypeError, match="in their collections"):
        assert_causal(layer, variables["params"], x)


def test_assert_causal_reads_several_axes_row_by_row():
    x = normal(1, 2, 3, 1)
    assert_causal(lambda x: x.cumsum(1).cumsum(2), x, axis=(1, 2))
    with pytest.raises(AssertionError, match="from position 1 on"):
        assert_causal(lambda x: x[:, :, ::-1], x, axis=(1, 2))


@pytest.mark.parametrize("name", [*MASKED, *VARIANTS])
def test_in_float16_a_masked_sum_or_count_may_pass_the_largest_number(name):
    layer = (MASKED | VARIANTS)[name]
    length = 400 if name in ("self", "causal_mha") else 70_000  # their scores grow with its square
    x = np.random.RandomState(0).uniform(0.5, 3.5, (2, length, 4)).astype(np.float16)
    variables, mask = random_variables(layer, x), np.arange(length) < np.array([[length], [length - 9]])
    found = forward(layer.clone(dtype=jnp.float16), variables, x, mask=mask)
    assert relative_error(found, forward(layer, variables, x.astype(np.float32), mask=mask)) < 0.01
