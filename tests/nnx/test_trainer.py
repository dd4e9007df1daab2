"""An NNX model as `model.name`."""

from functools import partial

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxgate
from jaxgate._kernels import build
from jaxgate.layers.calls import frozen_gate_paths
from jaxgate.probes.taps import layer_shapes
from jaxgate.training import train
from jaxgate.training.timing import Candidate
from tests.helpers import final_variables, normal, prepared, relative_error, tiny
from tests.training.test_faults import OFTEN, interrupt

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Net(nnx.Module):
    """It has a list, dropout, an annotation, and a random array that is no parameter."""

    def __init__(self, num_classes, *, rngs, width=8):
        self.mixing = jax.random.normal(rngs.params(), (64, width)) / 8
        self.norms = nnx.List([jaxgate.nnx.IEBN(width, momentum=0.5, rngs=rngs)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        kernel_init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        self.head = nnx.Linear(width, num_classes, kernel_init=kernel_init, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norms[0](x.reshape(len(x), -1) @ self.mixing)))


class Convolutional(nnx.Module):
    def __init__(self, num_classes, *, rngs):
        self.conv = nnx.Conv(1, num_classes, (3, 3), 2, rngs=rngs)

    def __call__(self, x):
        return self.conv(x).mean((1, 2))


def test_a_plain_convolution_takes_the_kernels_in_the_trainer_and_in_a_step_of_ones_own():
    if not build.load():
        pytest.skip("needs a CPU and a C++ compiler")
    run = prepared(tiny({"model.name": Convolutional}))
    assert "jaxgate_conv_kernel_gradient" in Candidate(run, run.layout).compiled.as_text()

    model, x = Convolutional(3, rngs=nnx.Rngs(0)), normal(2, 6, 7, 1)
    gradient = nnx.jit(nnx.grad(lambda model: (model(x) ** 2).sum()))
    with jaxgate.fast_paths():
        assert "jaxgate_conv" in gradient.lower(model).as_text()
        found = gradient(model)
    assert "jaxgate_conv" not in gradient.lower(model).as_text()
    assert relative_error(found, gradient(model)) < 1e-5


def test_it_learns_resumes_to_the_same_bits_and_exports(tmp_path, cli):
    config = tiny(OFTEN | {"model.name": Net, "model.options.width": 32, "data.crop_padding": 0})
    results = train(config, tmp_path / "whole")
    assert results["seeds"][0]["test_accuracy"] > 0.5
    first = final_variables(tmp_path / "whole")
    assert first["batch_stats"]["norms"]["0"]["mean"].all()
    assert first["nnx_state"]["mixing"].shape == (64, 32)

    interrupt(config, tmp_path / "broken")
    train(config, tmp_path / "broken")
    chex.assert_trees_all_equal(final_variables(tmp_path / "broken"), first)
    cli("export", tmp_path / "whole", "--out", tmp_path / "weights.safetensors")
    assert len(load_file(tmp_path / "weights.safetensors")) == len(jax.tree.leaves(first))

    linen, variables = jaxgate.load_run(tmp_path / "whole")
    with nnx.use_eager_sharding(False):
        model = Net(10, width=32, rngs=nnx.Rngs(5))
    jaxgate.nnx.load_linen_variables(model, variables)
    model.eval()
    x = normal(2, 8, 8, 1)
    np.testing.assert_allclose(model(x), linen.apply(variables, x, train=False), atol=1e-6)


def test_each_seed_has_its_own_weights():
    model = jaxgate.nnx.LinenModel(lambda rngs: nnx.Linear(1, 1, rngs=rngs))
    first, second = (model.init(jax.random.key(seed), np.ones((1, 1)), train=False) for seed in (0, 1))
    assert first["params"]["kernel"] != second["params"]["kernel"]


def test_dropout_follows_the_steps_key():
    model, x = jaxgate.nnx.LinenModel(lambda rngs: nnx.Dropout(0.5, rngs=rngs)), np.ones((4, 16))
    first, again, other = (
        model.apply({}, x, train=True, rngs={"dropout": jax.random.key(k)}) for k in (0, 0, 1)
    )
    assert (first == again).all() and (first != other).any()
    assert (model.apply({}, x, train=False) == x).all()


def test_probes_do_not_mistake_the_inside_of_a_layer_for_the_models():
    model, x = (
        jaxgate.nnx.LinenModel(lambda rngs: jaxgate.nnx.ResidualBlock(2, 2, rngs=rngs)),
        normal(1, 2, 2, 2),
    )
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), x, train=False))
    assert layer_shapes(model, variables, x) == {}


def test_frozen_gates_are_found_so_that_weight_decay_spares_them():
    frozen = partial(jaxgate.nnx.IEBN, frozen_gate=True)

    def build(rngs):
        block = jaxgate.nnx.ResidualBlock(2, 4, shortcut_norm=frozen, rngs=rngs)
        return nnx.Sequential(frozen(2, rngs=rngs), jaxgate.nnx.IEBN(2, rngs=rngs), block)

    model, x = jaxgate.nnx.LinenModel(build), normal(2, 2, 2, 2)
    paths = frozen_gate_paths(lambda: model.init(jax.random.key(0), x, train=False))
    assert {path[:-1] for path in paths} == {("layers", "0"), ("layers", "2", "shortcut_norm")}


def with_one_fixed_seed(num_classes):
    return nnx.Linear(1, num_classes, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": with_one_fixed_seed}, "must have the argument rngs"),
        ({"model.name": Net, "model.options.widht": 4}, "cannot build.*widht"),
        ({"model.name": lambda rngs: 3}, "must make a callable nnx.Module"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_anything_is_written(tmp_path, changes, message):
    with pytest.raises(jaxgate.InputError, match=message):
        train(tiny(changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
