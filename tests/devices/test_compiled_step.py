"""What the compiled step holds, on several devices and on accelerators."""

import re
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import IEBN
from jaxgate._kernels import build
from jaxgate._kernels.switch import fast_paths
from jaxgate.data.augment import crop_by_products, crop_by_slicing
from jaxgate.devices import sweep
from jaxgate.devices.sweep import Arithmetic
from jaxgate.doctor.steps import count_all_gathers
from jaxgate.layers.common import conv
from jaxgate.runs import open_run
from jaxgate.training import feeds, train
from jaxgate.training.program import empty_totals
from jaxgate.training.timing import Candidate
from scripts.check_layouts import LARGEST_EXCESS, work_of
from tests.helpers import normal, prepared, random_variables, tiny, value_and_gradients


class Depthwise(nn.Module):
    """A stranger's grouped convolution."""

    num_classes: int

    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Conv(16, (3, 3))(x)
        x = nn.Conv(32, (3, 3), feature_group_count=16)(nn.relu(x))
        return nn.Dense(self.num_classes)(x.mean((1, 2)))


class Jitted(nn.Module):
    """Its convolution is traced once, unless JAX can tell the layouts apart."""

    num_classes: int
    layer = nn.jit(nn.Conv)

    @nn.compact
    def __call__(self, x, *, train):
        return nn.Dense(self.num_classes)(self.layer(4, (3, 3))(x).mean((1, 2)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "layouts"),
    [
        ({"name": "resnext11", "groups": 2, "group_width": 2, "width": 2, "attention": "self"}, [(1, 4, 1)]),
        ({"name": "screennet", "width": 4}, [(1, 4, 2)]),
        ({"name": f"{__name__}:Depthwise"}, [(1, 8, 1), (1, 4, 2), (2, 4, 2)]),
    ],
)
def test_no_device_repeats_anothers_work(network, layouts):
    """scripts/check_layouts.py does the same for every bundled backbone."""
    alone = work_of(network, (1, 1, 1))
    for layout in layouts:
        work = work_of(network, layout)
        assert work.all_gathers == 0
        assert work.operations_per_image == pytest.approx(alone.operations_per_image, rel=LARGEST_EXCESS)


def test_a_jitted_layer_gathers_nothing_under_vmap_after_taking_turns():
    for layout in [(1, 4, 1), (1, 4, 2)]:
        assert work_of({"name": f"{__name__}:Jitted"}, layout).all_gathers == 0


def test_scoring_gathers_nothing():
    run = prepared(
        tiny({"seeds": 2, "mesh": {"data": 4, "seeds_per_device": 2}, "train.score_with_mirror": True})
    )
    candidate = Candidate(run, run.layout)
    variables = candidate.first_carry()[0].variables
    step = sweep.lift(partial(run.program.scorer._score_batch, run.layout), run.layout)
    assert count_all_gathers(step.lower(variables, candidate.batch()).compile()) == 0


def exported_for_a_tpu(changes):
    run = prepared(tiny({"train.fast_paths": False, **changes}))
    carry = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype),
        (run.program.state_shapes, empty_totals()),
    )
    export = jax.export.export(run.program.step(run.layout), platforms=["tpu"])
    return export(carry, Candidate(run, run.layout).batch()).mlir_module()


@pytest.mark.parametrize("attention", ["self", "mha", "cbam"])
def test_an_accelerators_step_has_no_loop_and_no_slicing_by_image(attention):
    model = {"name": "resnet8", "norm": "iebn", "attention": attention}
    text = exported_for_a_tpu({"model": model, "data": {"flip": True, "augment": "cutout"}})
    assert "stablehlo.convolution" in text
    assert not re.findall(r"stablehlo\.(while|gather)\b", text)


@given(st.integers(0, 12), st.sampled_from([np.uint8, np.float32]), st.data())
def test_both_crops_give_the_same_pixels(padding, dtype, data):
    image = (np.random.RandomState(padding).rand(5, 7, 3) * 256).astype(dtype)
    corner = [data.draw(st.integers(0, 2 * padding)) for _ in range(2)]
    by_products = crop_by_products(image, *corner, padding)
    np.testing.assert_array_equal(by_products, crop_by_slicing(image, *corner, padding), strict=True)


def test_resident_images_are_flat_rows(monkeypatch):
    monkeypatch.setattr(feeds, "_worth_a_copy", lambda *arguments: True)
    run = prepared(tiny())
    assert feeds.TrainingFeed(run.dataset, run.batching, run.layout)._resident["image"].shape == (180, 64)


@pytest.mark.parametrize("wrap", ["jax.jit", "nn.jit"])
def test_a_jitted_layer_takes_no_cpu_kernel_to_an_accelerator(wrap):
    if not build.load():
        pytest.skip("no C++ compiler")
    layer = (nn.jit(IEBN) if wrap == "nn.jit" else IEBN)(use_running_average=False)
    x = normal(4, 4, 4, 8)
    variables = random_variables(layer, x)

    def apply(x):
        return layer.apply(variables, x, mutable=["batch_stats"])[0]

    inner = jax.jit(apply) if wrap == "jax.jit" else apply
    with fast_paths(native=True):
        assert "ffi_call" in str(jax.make_jaxpr(lambda x: inner(x))(x))
    assert "ffi_call" not in str(jax.make_jaxpr(lambda x: inner(x))(x))


def test_an_even_kernel_keeps_its_gradient_under_the_fast_forms():
    layer, x = conv(3, 2, name=None), normal(2, 5, 5, 2)
    variables = random_variables(layer, x)
    expected = value_and_gradients(layer.apply, variables, x)
    with fast_paths():
        found = value_and_gradients(layer.apply, variables, x)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_the_precision_reaches_every_convolution(precision):
    text = exported_for_a_tpu({"train.matmul_precision": precision})
    convolutions = re.findall(r"stablehlo\.convolution.*", text)
    assert len(convolutions) == 2  # the layer, and its kernel's gradient
    assert all(("HIGHEST" in line) == (precision == "highest") for line in convolutions)


def test_a_stored_run_predicts_at_its_own_precision(tmp_path):
    train(tiny({"train.matmul_precision": "highest", "train.epochs": 1}), tmp_path)
    stored = open_run(tmp_path)
    images = np.zeros((1, *stored.preprocessing.image_shape), np.uint8)
    (convolution,) = re.findall(
        r"stablehlo\.convolution.*", stored.probabilities.lower(stored.variables(), images).as_text()
    )
    assert "HIGHEST" in convolution


def test_xla_knows_the_options_that_make_a_gpu_repeatable(monkeypatch):
    deterministic = Arithmetic(deterministic=True)
    options = deterministic.compiler_options("gpu")
    assert options["xla_gpu_deterministic_ops"] and Arithmetic().compiler_options("gpu") is None
    layout = prepared(tiny()).layout
    ones = np.ones((1, 2), np.float32)
    monkeypatch.setattr(type(layout), "platform", "gpu")
    assert sweep.lift(lambda a, b: a + b, layout, arithmetic=deterministic)(ones, ones).sum() == 4
    monkeypatch.setattr(Arithmetic, "compiler_options", lambda *arguments: {"xla_gpu_no_such_option": True})
    with pytest.raises(Exception, match="xla_gpu_no_such_option"):
        sweep.lift(lambda a, b: a + b, layout, arithmetic=deterministic)(ones, ones)
