"""The C++ kernels against the plain forms, in value and gradient, on shapes that fill no tile evenly."""

import os
import shutil
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from jaxgate._kernels import build, native
from jaxgate._kernels.switch import fast_paths
from jaxgate.layers import IEBN, BatchNorm, MultiHeadAttention, QuotientBlock, ResidualBlock
from jaxgate.layers.common import conv
from tests.helpers import normal, random_variables, relative_error, value_and_gradients


@pytest.fixture(autouse=True, scope="module")
def kernels():
    if jax.default_backend() != "cpu" or not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        pytest.skip("needs a CPU and a C++ compiler")
    assert build.load()


def assert_matches_plain(function, *arguments, tolerance=1e-5):
    with fast_paths(native=True):
        assert "jaxgate_" in str(jax.make_jaxpr(lambda: function(*arguments))())
        fast = value_and_gradients(function, *arguments)
    for actual, expected in zip(fast, value_and_gradients(function, *arguments), strict=True):
        assert jax.tree.map(jnp.result_type, actual) == jax.tree.map(jnp.result_type, expected)
        assert relative_error(actual, expected) < tolerance


def convolve_tap_by_tap(x, kernel, stride, padding):
    """The value, a gradient for it, and the two gradients that follow, in float64."""
    size, top, left = len(kernel), padding[0], padding[2]
    padded = np.pad(x.astype(float), [(0, 0), padding[:2], padding[2:], (0, 0)])
    rows, columns = (length - size + 1 for length in padded.shape[1:3])
    taps = {
        (i, j): np.s_[:, i : i + rows : stride, j : j + columns : stride]
        for i, j in product(range(size), repeat=2)
    }
    value = sum(padded[window] @ kernel[tap] for tap, window in taps.items())
    grad, x_grad, kernel_grad = normal(*value.shape, seed=2), np.zeros(padded.shape), np.zeros(kernel.shape)
    for tap, window in taps.items():
        x_grad[window] += grad @ kernel[tap].T.astype(float)
        kernel_grad[tap] = np.tensordot(padded[window], grad, [(0, 1, 2)] * 2)
    return value, grad, x_grad[:, top : top + x.shape[1], left : left + x.shape[2]], kernel_grad


def assert_close(actual, expected, name):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * abs(expected).max(), err_msg=name)


def assert_convolves(batch, height, width, channels, features, size, stride, padding):
    assume(min(height + sum(padding[:2]), width + sum(padding[2:])) >= size)
    x, kernel = normal(batch, height, width, channels), normal(size, size, channels, features, seed=1)
    value, grad, x_grad, kernel_grad = convolve_tap_by_tap(x, kernel, stride, padding)
    window = {"stride": stride, "top": padding[0], "left": padding[2]}
    for name, expected, arguments in (
        ("conv", value, (x, kernel)),
        ("conv_input_gradient", x_grad, (kernel, grad)),
        ("conv_kernel_gradient", kernel_grad, (x, grad)),
    ):
        assert_close(
            *jax.jit(partial(native.call, name, [expected.shape], **window))(*arguments), expected, name
        )


LENGTHS, WIDTHS = st.integers(1, 19), st.integers(1, 40)
PADDINGS = st.tuples(*[st.integers(0, 4)] * 4)
CENTRED = (1, 1, 1, 1)


@given(st.integers(1, 9), LENGTHS, LENGTHS, WIDTHS, WIDTHS, st.integers(1, 7), st.integers(1, 4), PADDINGS)
@example(70, 17, 17, 3, 5, 3, 1, CENTRED)  # more chunks than tasks
@example(2, 3, 3, 90, 150, 1, 2, (0, 0, 0, 0))  # channels shared among tasks, and pixels that no tap reaches
@example(2, 5, 5, 40, 40, 3, 2, CENTRED)  # a pair of panels and a part of a third, in each of four passes
@example(2, 1, 2, 3, 3, 2, 4, (4, 0, 4, 4))  # a stride that is longer than the image
def test_any_convolution(batch, height, width, channels, features, size, stride, padding):
    assert_convolves(batch, height, width, channels, features, size, stride, padding)


@pytest.mark.slow
@settings(max_examples=20)
@given(st.integers(12, 60), *[st.integers(2, 9)] * 2, *[st.sampled_from([16, 32, 80])] * 2, PADDINGS)
@example(60, 33, 31, 16, 16, CENTRED)  # more runs of tiles than tasks
@example(48, 3, 3, 48, 48, CENTRED)  # a pair of panels and one left over
@example(48, 2, 2, 16, 32, CENTRED)  # the small tiles
def test_winograd_convolution(batch, height, width, channels, features, padding):
    assert_convolves(batch, height, width, channels, features, 3, 1, padding)


@pytest.mark.slow
@settings(max_examples=5)
@given(st.integers(1, 20), *[st.integers(4, 12)] * 2, *[st.sampled_from([16, 32, 48])] * 2, PADDINGS)
@example(40, 17, 19, 32, 16, (0, 0, 0, 0))  # the large tiles, and more chunks than tasks
@example(3, 1, 4, 16, 16, (1, 2, 1, 1))
def test_pooled_convolution(batch, height, width, channels, features, padding):
    x, kernel = normal(batch, height, width, channels), normal(3, 3, channels, features, seed=1)
    border, bottom, _, right = padding
    height, width = height + border + bottom - 2, width + border + right - 2
    size = (height // 2, width // 2)
    y, winners = native.call("pooled_conv", [(batch, *size, features)] * 2, x, kernel, border=border)

    def windows(x, kernel):
        full = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), [(border, bottom), (border, right)], None, None, ("NHWC", "HWIO", "NHWC")
        )
        return jnp.stack(
            [full[:, i : height - 1 + i : 2, j : width - 1 + j : 2] for i in (0, 1) for j in (0, 1)]
        )

    def at_the_winners(x, kernel):  # rounding may settle a near tie either way
        return jnp.take_along_axis(windows(x, kernel), winners[None].astype(int), 0)[0]

    assert_close(y, np.max(jax.jit(windows)(x, kernel), 0), "the largest")
    found, expected = (
        value_and_gradients(f, x, kernel)
        for f in (lambda x, kernel: native.pooled_conv(x, kernel, border, size), at_the_winners)
    )
    for name, *pair in zip(("value", "value", "input", "kernel"), found, expected, strict=True):
        assert_close(*pair, name)


@pytest.mark.parametrize("corner", [(0, 0), (3, 3)])
def test_the_pool_keeps_a_nan(corner):
    x = normal(2, 4, 4, 16)
    x[0, *corner] = np.nan
    y = native.pooled_conv(x, normal(3, 3, 16, 16), 1, (2, 2))
    assert np.isnan(y[0, corner[0] // 2, corner[1] // 2]).all() and np.isfinite(y[1]).all()


@pytest.mark.parametrize(
    ("size", "strides", "dtype"), [(7, 2, jnp.float32), (2, 3, jnp.float32), (3, 1, jnp.bfloat16)]
)
def test_the_convolution_layer(size, strides, dtype):
    layer, x = conv(5, size, strides=strides, dtype=dtype, name="conv"), normal(3, 9, 6, 3)
    tolerance = 1e-5 if dtype == jnp.float32 else 2e-2
    assert_matches_plain(layer.apply, random_variables(layer, x), x, tolerance=tolerance)


@pytest.mark.slow
@settings(max_examples=20)
@given(st.just(2), st.integers(1, 3), st.integers(2, 50), st.sampled_from([1, 2, 3, 4, 8, 16, 21, 40]))
@example(2, 2, 300, 2)
@example(8, 3, 19, 4)  # from this batch on, one task takes all the heads of an example
@example(9, 2, 19, 21)
def test_attention(batch, heads, positions, size):
    # Large scores and off-centre keys, where a careless softmax overflows or cancels.
    shape = (batch, heads, positions, size)
    arguments = 3 * normal(*shape) / size**0.5, normal(*shape, seed=1) + 10, normal(*shape, seed=2)
    with jax.enable_x64():
        wide = [a.astype(float) for a in arguments]
        plain = jax.device_get(value_and_gradients(lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v, *wide))
    for actual, expected in zip(value_and_gradients(native.attend, *arguments), plain, strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("size", [2, 5])
def test_attention_survives_huge_scores_and_keeps_a_nan(size):
    query, key, value = (normal(1, 2, 20, size, seed=seed) for seed in range(3))
    output, *rest = value_and_gradients(native.attend, 1e9 * query, key, value)
    nearest = np.take_along_axis(value, (query @ key.mT).argmax(-1)[..., None], 2)
    np.testing.assert_allclose(output, nearest, rtol=1e-6)
    assert all(np.isfinite(array).all() for array in rest)

    key[0, 0, 7, 0] = np.nan
    output = native.attend(query, key, value)
    assert np.isnan(output[0, 0]).all() and np.isfinite(output[0, 1]).all()


@pytest.mark.parametrize(
    ("layer", "shape", "call"),
    [
        (BatchNorm(False), (3, 70, 21), {}),
        (BatchNorm(False, noise_scale=0.8, noise_shift=0.5), (2, 1, 1, 3), {}),
        (IEBN(False), (4, 9, 10, 40), {}),
        (IEBN(False, stats_group_size=2), (6, 3, 2, 2, 5), {}),
        (MultiHeadAttention(2), (3, 5, 4, 16), {}),
        (ResidualBlock(16), (3, 8, 8, 16), {"train": True}),
        (QuotientBlock(6, strides=2), (3, 5, 5, 4), {"train": True}),
    ],
)
def test_norms_and_blocks(layer, shape, call):
    x = normal(*shape) + normal(shape[0], *[1] * (len(shape) - 2), shape[-1], seed=1)
    variables = random_variables(layer, x, **call)
    assert_matches_plain(partial(layer.apply, mutable=["batch_stats"], **call), variables, x)


def test_statistics_hold_at_a_large_mean():
    layer, x = BatchNorm(False, momentum=0), normal(8, 32, 32, 3) + np.float32(1e4)
    with fast_paths(native=True):
        _, updated = layer.apply(random_variables(layer, x), x, mutable=["batch_stats"])
    np.testing.assert_allclose(updated["batch_stats"]["var"], x.var((0, 1, 2), dtype=float), rtol=1e-5)


def test_vmap_and_rematerialisation():
    block, x = ResidualBlock(4), normal(2, 3, 4, 4, 4)

    def apply(variables, x):
        return jax.checkpoint(lambda x: block.apply(variables, x, train=True, mutable=["batch_stats"])[0])(x)

    assert_matches_plain(jax.vmap(apply, (None, 0)), random_variables(block, x[0], train=True), x)


def test_the_sharing_of_work_among_threads_changes_no_bit():
    x, grad = normal(64, 16, 16, 16), normal(64, 16, 16, 16, seed=1)
    window = {"stride": 1, "top": 1, "left": 1}
    kernel_gradient = jax.jit(partial(native.call, "conv_kernel_gradient", [(3, 3, 16, 16)], **window))
    results = [kernel_gradient(*jax.device_put((x, grad), device)) for device in jax.devices() * 3]
    assert len({np.asarray(result).tobytes() for result in results}) == 1


def test_other_types_and_empty_batches_keep_the_plain_forms():
    layer = conv(2, 3, name="conv")
    variables = random_variables(layer, normal(1, 4, 4, 2))
    with fast_paths(native=True), jax.enable_x64():
        assert "jaxgate_" not in str(jax.make_jaxpr(layer.apply)(variables, np.ones((1, 4, 4, 2))))
        assert layer.apply(variables, normal(0, 4, 4, 2)).shape == (0, 4, 4, 2)
