"""One config gives one answer on any topology."""

import re
from collections import Counter

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxgate import create_model
from jaxgate._kernels import build
from jaxgate.data.augment import Augment
from jaxgate.devices import sweep
from jaxgate.training import TrainState, make_train_step, train
from jaxgate.training.feeds import TrainingFeed
from jaxgate.training.program import empty_totals
from tests.helpers import Tiny, final_variables, normal, prepared, random_variables, tiny, write_config
from tests.training import processes

pytestmark = pytest.mark.slow

# One network holds all three gates, so that each topology is compiled once.
GATED = {
    "seeds": 3,
    "model": {
        "name": "resnet8",
        "width": 4,
        "norm": "iebn",
        "attention": "mha",
        "num_heads": 2,
        "block": "quotient",
    },
    "data": {"train_limit": 72, "test_limit": 21, "flip": True},
    "train": {"epochs": 1},
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_device")
    results = train(tiny(GATED), folder)
    return [final_variables(folder, seed) for seed in range(3)], results


def assert_agree(folder, expected):
    chex.assert_trees_all_close(
        [final_variables(folder, seed) for seed in range(3)], expected[0], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    "mesh", [{"seed": 2, "data": 1}, {"seed": 1, "data": 2}, {"seed": 2, "data": 4, "seeds_per_device": 2}]
)
def test_virtual_devices_agree(expected, tmp_path, mesh):
    results = train(tiny(GATED | {"mesh": mesh}), tmp_path)
    assert_agree(tmp_path, expected)
    for actual, wanted in zip(results["seeds"], expected[1]["seeds"], strict=True):
        assert actual["test_examples"] == 21 and actual["test_loss"] == pytest.approx(
            wanted["test_loss"], 1e-4
        )


def test_two_processes_agree(expected, tmp_path):
    config = write_config(tmp_path / "config.json", GATED | {"mesh.data": 2})
    first, second = processes.run("train", config, "--out", tmp_path / "run", processes=2)
    assert "Saved in" in first and "Saved in" not in second
    assert_agree(tmp_path / "run", expected)


@pytest.mark.parametrize(
    ("transform", "compiler"), [("pmap", True), ("shard_map", True), ("shard_map", False)]
)
def test_the_public_step_agrees_under_a_users_own_map(expected, transform, compiler, monkeypatch):
    if not compiler:
        monkeypatch.setattr(build, "load", lambda: False)
    config = tiny(GATED)
    run = prepared(config)
    dataset, program, layout = run.dataset, run.program, run.layout
    (state,) = program.initial_states([0], 0.05)
    augment = Augment(dataset.preprocessing, crop_padding=1, flip=True)
    step = make_train_step(program.model, program.optimizer, augment=augment, axis_name="batch")
    if transform == "pmap":
        step, shape = jax.pmap(step, "batch", in_axes=(None, 0), out_axes=None), (2, 8)
    else:
        specs = {"in_specs": (PartitionSpec(), PartitionSpec("batch")), "out_specs": PartitionSpec()}
        step, shape = jax.jit(jax.shard_map(step, mesh=Mesh(jax.devices()[:4], ("batch",)), **specs)), (16,)
    for batch in jax.device_get(list(TrainingFeed(dataset, run.batching, layout).batches([0], range(4)))):
        state = jax.device_get(step(state, {k: v.reshape(*shape, *v.shape[2:]) for k, v in batch.items()})[0])
    chex.assert_trees_all_close(state.variables, expected[0][0], atol=1e-5, rtol=0)


def test_ghost_statistics_do_not_depend_on_the_hardware(tmp_path):
    settings = {
        "model": {"name": "resnet8", "width": 2, "stats_group_size": 4},
        "data.train_limit": 72,
        "train.epochs": 1,
    }
    for shards in (1, 8):  # on 8 devices, each group spans two
        train(tiny(settings | {"mesh.data": shards}), tmp_path / str(shards))
    chex.assert_trees_all_close(
        final_variables(tmp_path / "1"), final_variables(tmp_path / "8"), atol=1e-5, rtol=0
    )


def test_a_norm_with_no_axis_name_is_refused_under_pmap():
    x = normal(2, 2, 8, 8, 1)
    state = TrainState.create(random_variables(Tiny(3), x[0], train=False), optax.sgd(1))
    step = jax.pmap(make_train_step(Tiny(3), optax.sgd(1), axis_name="i"), "i", in_axes=(None, 0))
    with pytest.raises(ValueError, match="BatchNorm_0 needs axis_name='i'"):
        step(state, {"image": x, "label": np.zeros((2, 2), int)})


def replica_groups(hlo):
    """The devices that each collective joins, in any of XLA's three spellings."""
    for line in re.findall(
        r".* (?:all-\w+|reduce-scatter|collective-\w+|to-all)(?:-start)?\(.*",
        hlo.replace("all-to-all", "to-all"),
    ):
        if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
            yield from ([int(n) for n in group.split(",")] for group in re.findall(r"\{(.*?)\}", listed[1]))
        elif iota := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", line):
            groups, sizes, order = (
                [int(n) for n in text.split(",")] if text else None for text in iota.groups()
            )
            yield from np.arange(8).reshape(sizes).transpose(order).reshape(groups).tolist()
        else:
            mesh = re.search(r"replica_groups=mesh\[([^\]]*)\] \{(.*?)\}", line)
            assert mesh, line
            axes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
            joined = [list(axes).index(name) for name in re.findall(r"'(\w+)'", mesh[2])]
            devices = np.moveaxis(np.arange(8).reshape(list(axes.values())), joined, range(-len(joined), 0))
            yield from devices.reshape(-1, np.prod(devices.shape[-len(joined) :])).tolist()


@pytest.mark.parametrize("mesh", [{"seed": 2, "data": 1}, {"seed": 2, "data": 4, "seeds_per_device": 2}])
def test_no_collective_crosses_seeds(mesh):
    config = tiny(GATED | {"mesh": mesh})
    run = prepared(config)
    dataset, program, layout = run.dataset, run.program, run.layout
    carry = sweep.place([(program.initial_states([0], 0.05)[0], empty_totals())], layout)
    batch = next(TrainingFeed(dataset, run.batching, layout).batches(range(layout.lanes), range(1)))
    groups = list(replica_groups(program.step(layout).lower(carry, batch).compile().as_text()))
    assert bool(groups) == (mesh["data"] > 1)
    assert all(len({device // mesh["data"] for device in group}) == 1 for group in groups)


@pytest.mark.parametrize(
    "options",
    [
        {"norm": "iebn", "attention": "self"},
        {
            "norm": "iebn",
            "frozen_gate": True,
            "stats_group_size": 2,
            "attention": "mha",
            "block": "bottleneck",
        },
        {"norm": "gated_group", "attention": "cbam", "block": "quotient"},
        {"norm": "gated_layer", "attention": "se", "block": "additive_twin", "dtype": "bfloat16"},
    ],
)
def test_every_block_lowers_for_tpu_and_cuda(options, monkeypatch):
    model = create_model("resnet11" if options.get("block") == "bottleneck" else "resnet8", **options)
    batch, optimizer = {"image": normal(4, 8, 8, 3), "label": np.zeros(4, np.int32)}, optax.sgd(0.1)
    state = TrainState.create(random_variables(model, batch["image"], train=False), optimizer)

    def work(fast):
        step = jax.jit(make_train_step(model, optimizer, fast_paths=fast))
        exported = jax.export.export(step, platforms=["tpu", "cuda"])(state, batch)
        assert exported.platforms == ("tpu", "cuda")
        text = exported.mlir_module()
        return Counter(
            re.findall(r"stablehlo\.(while|dot_general|dynamic_update_slice|custom_call|reduce)\b", text)
        )

    plain = work(False)
    assert work(True) == plain  # no CPU trick reaches an accelerator
    monkeypatch.setattr(build, "load", lambda: False)
    assert work(True) == plain


def test_a_step_runs_on_64_devices(tmp_path):
    settings = {"seeds": 8, "mesh": {"seed": 8, "data": 8}, "data": {"train_limit": 18, "test_limit": 5}}
    config = write_config(tmp_path / "config.json", GATED | settings)
    with processes.started("train", config, "--out", tmp_path / "run", devices=64) as (process,):
        assert processes.finish(process).count("finished") == 8
    assert '"devices": 64' in (tmp_path / "run" / "run.json").read_text()
