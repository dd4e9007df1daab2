"""Which layout a run gets, and why."""

import json
from dataclasses import dataclass
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import InputError
from jaxgate._io.machine import host_memory
from jaxgate.config import MeshConfig
from jaxgate.devices.mesh import MeshShape, arrange, choose_shape
from jaxgate.training import layouts, train
from jaxgate.training.timing import Candidate, usable_bytes
from tests.helpers import prepared, tiny

DEVICES = (1, 2, 4, 8, 64)
# By seeds, the (rows, shards) on each number of devices, for a batch of 128.
IN_ONE_PROCESS = {
    1: [(1, 1), (1, 2), (1, 4), (1, 4), (1, 4)],
    3: [(1, 1), (2, 1), (3, 1), (3, 2), (3, 4)],
    5: [(1, 1), (2, 1), (3, 1), (5, 1), (5, 4)],
    30: [(1, 1), (2, 1), (4, 1), (8, 1), (30, 2)],
}
IN_SEVERAL_PROCESSES = {
    1: [(1, 1), (1, 2), (1, 4), (2, 4), (16, 4)],
    3: [(1, 1), (2, 1), (4, 1), (4, 2), (16, 4)],
    5: [(1, 1), (2, 1), (4, 1), (8, 1), (16, 4)],
    30: [(1, 1), (2, 1), (4, 1), (8, 1), (32, 2)],
}


@pytest.mark.parametrize(("expected", "use_all"), [(IN_ONE_PROCESS, False), (IN_SEVERAL_PROCESSES, True)])
def test_the_default_layouts(expected, use_all):
    for seeds, shapes in expected.items():
        assert [choose_shape(devices, seeds, 128, MeshConfig(), use_all) for devices in DEVICES] == shapes


@given(st.integers(1, 64), st.integers(1, 40), st.integers(1, 512), st.booleans())
def test_the_automatic_mesh_fits_and_starves_no_device(devices, seeds, batch, use_all):
    rows, shards = choose_shape(devices, seeds, batch, MeshConfig(), use_all)
    assert batch % shards == 0 and (rows * shards == devices if use_all else rows * shards <= devices)
    assert shards == 1 or batch // shards >= 32
    assert shards == 1 or rows >= seeds or -(-seeds // rows) == -(-seeds // devices)


def test_the_config_has_the_last_word():
    assert choose_shape(64, 1, 128, MeshConfig(data=64), True) == (1, 64)
    assert choose_shape(8, 5, 128, MeshConfig(seed=2), False) == (2, 4)
    for config, message in (
        (MeshConfig(seed=4, data=4), "does not fit 8"),
        (MeshConfig(data=3), "not divide"),
    ):
        with pytest.raises(InputError, match=message):
            choose_shape(8, 4, 128, config, False)


@dataclass(frozen=True)
class MockTpu:
    id: int
    slice_index: int
    coords: tuple[int, int, int]
    core_on_chip = process_index = 0
    platform, device_kind = "tpu", "TPU v5 lite"


@pytest.mark.parametrize(("shape", "slices_in_a_row"), [((4, 2), 1), ((2, 4), 1), ((1, 8), 2)])
def test_a_seed_spans_tpu_slices_only_if_it_must(shape, slices_in_a_row):
    places = product(range(2), range(2), range(2))
    devices = [MockTpu(id, index, (x, y, 0)) for id, (index, y, x) in enumerate(places)]
    grid = arrange(devices, MeshShape(*shape))
    assert grid.shape == shape and set(grid.flat) == set(devices)
    assert {len({device.slice_index for device in row}) for row in grid} == {slices_in_a_row}


@pytest.fixture
def accelerator(monkeypatch):
    """Describes a device with 100 bytes of memory, by the memory and the time of each layout's step."""

    def describe(device_bytes, seconds_per_step):
        monkeypatch.setattr(layouts, "usable_bytes", lambda: 100)
        monkeypatch.setattr(layouts, "decide_layout", layouts.measure_layout)
        monkeypatch.setattr(Candidate, "device_bytes", property(lambda self: device_bytes(self.layout)))
        monkeypatch.setattr(
            Candidate, "seconds_per_step", property(lambda self: seconds_per_step(self.layout))
        )

    return describe


@pytest.mark.parametrize(
    ("bytes_by_width", "seconds_by_width", "changes", "width", "reason"),
    [
        (lambda n: n, lambda n: 1 + n / 10, {}, 10, "vmap ran at 5.50 times"),
        (lambda n: n, lambda n: n * n, {}, 1, "vmap ran at 0.10 times"),
        (lambda n: 12 * n, lambda n: 1, {}, 5, "vmap ran at 5.00 times"),  # 8 would fit, but groups are even
        (lambda n: 10 * n * n, lambda n: 1, {}, 2, "vmap ran"),  # the compiler's count is what decides
        (lambda n: 60 * n, lambda n: 1, {}, 1, "two do not fit"),
        (lambda n: n, lambda n: 1, {"train.deterministic": True}, 1, "would not repeat"),
        (lambda n: n, lambda n: 1, {"mesh.seeds_per_device": 3}, 3, "config"),
    ],
)
def test_vmap_is_taken_where_it_fits_and_pays(
    accelerator, bytes_by_width, seconds_by_width, changes, width, reason
):
    accelerator(lambda layout: bytes_by_width(layout.lanes), lambda layout: seconds_by_width(layout.lanes))
    choice = layouts.measure_layout(prepared(tiny({"seeds": 10, **changes})))
    assert choice.layout.seeds_per_device == width and reason in " ".join(choice.reasons)


def test_a_seed_that_does_not_fit_is_sharded(accelerator):
    accelerator(lambda layout: 300 * layout.seeds_per_device / layout.data_shards, lambda layout: 1)
    choice = layouts.measure_layout(prepared(tiny({"seeds": 8, "mesh": {"seed": None, "data": None}})))
    assert (choice.layout.rows, choice.layout.data_shards, choice.layout.seeds_per_device) == (2, 4, 1)
    assert "would not fit" in choice.reasons[0]


def test_the_choice_is_said_and_kept_for_a_resumed_run(accelerator, tmp_path, caplog):
    caplog.set_level("INFO", "jaxgate")
    config = tiny({"seeds": 2, "train.epochs": 1})
    accelerator(lambda layout: 1, lambda layout: 1)
    train(config, tmp_path)
    assert "2 to a device under vmap. The config sets the mesh. Timed here, vmap ran at 2.00" in caplog.text
    (recorded,) = json.loads((tmp_path / "run.json").read_text())["layouts"]

    accelerator(lambda layout: 1, lambda layout: layout.lanes**2)  # now vmap would lose
    train(config, tmp_path)
    resumed, _ = layouts.settle_layout(prepared(config), tmp_path)
    assert resumed.layout.seeds_per_device == recorded["seeds_per_device"] == 2
    more_seeds, _ = layouts.settle_layout(prepared(tiny({"seeds": 3, "train.epochs": 1})), tmp_path)
    assert more_seeds.layout.seeds_per_device == 1

    # As in a study's next round, only the new seeds need lanes.
    accelerator(lambda layout: 1, lambda layout: 1)
    next_round, _ = layouts.settle_layout(prepared(tiny({"seeds": 5, "train.epochs": 1})), tmp_path)
    assert next_round.layout.lanes == 3


def test_spare_devices_are_explained():
    run = prepared(tiny({"seeds": 9, "mesh": {"seed": None, "data": None}}))
    assert layouts.decide_layout(run).reasons[1:4] == [
        "On all the devices they would still take 2 turns.",
        "A batch is shared only in equal parts of 32 images or more.",
        "More seeds could use the spare devices.",
    ]


def test_the_memory_comes_from_the_compiler():
    small, large = (prepared(tiny({"train.batch_size": size})) for size in (16, 64))
    needs = [Candidate(run, run.layout).device_bytes for run in (small, large)]
    # At the least, the step holds the parameters, their momentum, and the first layer's output.
    assert 8 * small.program.parameters + 16 * 4 * 4 * 4 * 4 < needs[0] < needs[1] < 1e6
    assert 1e6 < usable_bytes() < host_memory()
