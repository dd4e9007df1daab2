"""How seeds and batches are spread over devices."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int, Shaped

from jaxgate.config import MeshConfig
from jaxgate.errors import InputError

# With fewer images than this, a device is expected to wait for the others longer than it computes.
FEWEST_IMAGES_PER_DEVICE = 32


@dataclass(frozen=True)
class Layout:
    """A (seed, data) mesh, and the number of seeds that each of its rows runs under `vmap`."""

    mesh: Mesh
    seeds_per_device: int

    @classmethod
    def on(cls, grid: np.ndarray, seeds_per_device: int = 1) -> "Layout":
        """The layout of a [rows, shards] array of devices."""
        return cls(Mesh(grid, ("seed", "data"), axis_types=(AxisType.Auto,) * 2), seeds_per_device)

    @property
    def rows(self) -> int:
        """Groups of devices that train different seeds, and never communicate."""
        return self.mesh.shape["seed"]

    @property
    def lanes(self) -> int:
        """Seeds that train at the same time."""
        return self.rows * self.seeds_per_device

    @property
    def data_shards(self) -> int:
        """The number of devices that share one seed's batch."""
        return self.mesh.shape["data"]

    @property
    def keeps_batch_whole(self) -> bool:
        """The fast kernels need this. They walk along the batch, which would gather a sharded one."""
        return self.data_shards == 1

    @property
    def platform(self) -> str:
        """The kind of the devices: "cpu", "gpu" or "tpu"."""
        return self.mesh.devices.flat[0].platform

    @property
    def on_cpu(self) -> bool:
        """Whether the devices are CPUs."""
        return self.platform == "cpu"

    def turns(self, seeds: int) -> int:
        """How many groups of seeds train one after another."""
        return math.ceil(seeds / self.lanes)

    def sharding(self, *axes: str | None) -> NamedSharding:
        """Splits an array's leading axes over the mesh axes with these names."""
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def put(self, shape: tuple[int, ...], block: Callable[..., np.ndarray], *axes: str) -> jax.Array:
        """An array on the mesh, of which `block(index)` gives each local part."""
        array = jax.make_array_from_callback(shape, self.sharding(*axes), block)
        # A CPU queues a step whose input is still being copied, and a queued step takes more scratch memory.
        return array.block_until_ready() if self.on_cpu else array


class LocalShare:
    """The lanes and batch positions that this process's devices hold."""

    def __init__(self, layout: Layout, batch_size: int) -> None:
        self._layout = layout
        self._shape = (layout.lanes, batch_size)
        self.lanes = self._held_along(0)
        self.positions = self._held_along(1)

    def _held_along(self, axis: int) -> Int[np.ndarray, " held"]:
        blocks = self._layout.sharding("seed", "data").addressable_devices_indices_map(self._shape)
        everything = np.arange(self._shape[axis])
        return np.unique(np.concatenate([everything[block[axis]] for block in blocks.values() if block]))

    def assemble(self, local: Shaped[np.ndarray, "lanes positions ..."]) -> jax.Array:
        """The array over the whole mesh, of which `local` is this process's part."""

        def block(index: tuple[slice, ...]) -> np.ndarray:
            spans = []
            for held, wanted, size in zip((self.lanes, self.positions), index, self._shape, strict=False):
                start, stop, _ = wanted.indices(size)
                spans.append(slice(*np.searchsorted(held, (start, stop))))
            return local[tuple(spans)]

        return self._layout.put((*self._shape, *local.shape[2:]), block, "seed", "data")


class MeshShape(NamedTuple):
    """`rows` seeds train side by side, each on `shards` devices."""

    rows: int
    shards: int


def possible_shapes(devices: int, batch_size: int, config: MeshConfig, use_all: bool) -> list[MeshShape]:
    """Every mesh that keeps to the config and splits the batch evenly. Several processes must `use_all`."""
    if config.data and batch_size % config.data:
        raise InputError(f"mesh.data={config.data} does not divide the batch of {batch_size}")
    shapes = []
    for rows in [config.seed] if config.seed else range(1, devices + 1):
        for shards in [config.data] if config.data else range(1, devices // rows + 1):
            fits = rows * shards == devices if use_all else rows * shards <= devices
            if fits and batch_size % shards == 0:
                shapes.append(MeshShape(rows, shards))
    if not shapes:
        wanted = f"mesh.seed={config.seed or 'auto'} by mesh.data={config.data or 'auto'}"
        raise InputError(f"{wanted} {'must use all' if use_all else 'does not fit'} {devices} devices")
    return shapes


def choose_shape(devices: int, seeds: int, batch_size: int, config: MeshConfig, use_all: bool) -> MeshShape:
    """Gives the devices to the seeds first. Those left over share each batch, while that is of use.

    >>> choose_shape(devices=8, seeds=3, batch_size=128, config=MeshConfig(), use_all=False)
    MeshShape(rows=3, shards=2)
    """

    def drawbacks(shape: MeshShape) -> tuple[int, ...]:
        """The gravest comes first."""
        starves_devices = shape.shards > 1 and batch_size // shape.shards < FEWEST_IMAGES_PER_DEVICE
        turns = math.ceil(seeds / shape.rows)
        images_per_device = batch_size // shape.shards
        return starves_devices, turns, images_per_device, shape.rows

    return min(possible_shapes(devices, batch_size, config, use_all), key=drawbacks)


def arrange(devices: Sequence[jax.Device], shape: MeshShape) -> np.ndarray:
    """The devices as a [rows, shards] array, in which those that share a batch lie close together."""
    rows, shards = shape
    if devices[0].platform != "tpu" or rows * shards < len(devices):
        by_process = sorted(devices, key=lambda device: device.process_index)
        return np.array(by_process[: rows * shards]).reshape(shape)
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    # The network between slices is slow, so they take different seeds as far as the rows allow.
    slices_down = math.gcd(slices, rows)
    slices_across = slices // slices_down
    return mesh_utils.create_hybrid_device_mesh(
        (rows // slices_down, shards // slices_across),
        (slices_down, slices_across),
        devices,
        allow_split_physical_axes=True,
    )


def choose_layout(config: MeshConfig, seeds: int, batch_size: int) -> Layout:
    """Spreads a run over the devices, by what is known without compiling it.

    Seeds that share a device take turns, unless the config says otherwise. On an accelerator,
    `training/layouts.py` then measures whether `vmap` would be faster.
    """
    devices = jax.devices()
    shape = choose_shape(len(devices), seeds, batch_size, config, use_all=jax.process_count() > 1)
    seeds_per_row = math.ceil(seeds / shape.rows)
    return Layout.on(arrange(devices, shape), min(config.seeds_per_device or 1, seeds_per_row))


def most_sharded_layout(batch_size: int) -> Layout:
    """The layout in which as many devices as possible share one batch."""
    shapes = possible_shapes(jax.device_count(), batch_size, MeshConfig(), use_all=jax.process_count() > 1)
    return Layout.on(arrange(jax.devices(), max(shapes, key=lambda shape: shape.shards)))
