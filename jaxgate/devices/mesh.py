"""How seeds and batches are spread over devices."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxgate.config import MeshConfig
from jaxgate.errors import InputError

_USABLE_MEMORY = 0.6
_MAX_SEEDS_PER_DEVICE = 32
_COST_OF_HALVING_A_BATCH = 1.15  # a guess that breaks ties in favour of seeds, which never communicate


@dataclass(frozen=True)
class Layout:
    """A (seed, data) mesh, and the number of seeds that each of its rows runs under `vmap`."""

    mesh: Mesh
    seeds_per_device: int

    @property
    def lanes(self) -> int:
        """Seeds that train at the same time."""
        return self.mesh.shape["seed"] * self.seeds_per_device

    @property
    def data_shards(self) -> int:
        """The number of devices that share one seed's batch."""
        return self.mesh.shape["data"]

    @property
    def keeps_batch_whole(self) -> bool:
        """The fast kernels need this. They walk along the batch, which would gather a sharded one."""
        return self.data_shards == 1

    @property
    def on_cpu(self) -> bool:
        """Whether the devices are CPUs."""
        return self.mesh.devices.flat[0].platform == "cpu"

    def sharding(self, *axes: str | None) -> NamedSharding:
        """Splits an array's leading axes over the mesh axes with these names."""
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def put(self, shape: tuple[int, ...], block: Callable[..., np.ndarray], *axes: str) -> jax.Array:
        """An array on the mesh, of which `block(index)` gives each local part."""
        array = jax.make_array_from_callback(shape, self.sharding(*axes), block)
        # A CPU queues a step whose input is still being copied, and a queued step takes more scratch memory.
        return array.block_until_ready() if self.on_cpu else array


def choose_shape(
    devices: int, seeds: int, batch_size: int, config: MeshConfig, use_all: bool
) -> tuple[int, int]:
    """The mesh that finishes soonest. With several processes every device must be in it."""
    if config.data and batch_size % config.data:
        raise InputError(f"mesh.data={config.data} does not divide the batch of {batch_size}")
    shapes = []
    for rows in [config.seed] if config.seed else range(1, devices + 1):
        for shards in [config.data] if config.data else range(1, devices // rows + 1):
            fits = rows * shards == devices if use_all else rows * shards <= devices
            if fits and batch_size % shards == 0:
                shapes.append((rows, shards))
    if not shapes:
        wanted = f"mesh.seed={config.seed or 'auto'} by mesh.data={config.data or 'auto'}"
        raise InputError(f"{wanted} {'must use all' if use_all else 'does not fit'} {devices} devices")

    def duration(shape: tuple[int, int]) -> float:
        rows, shards = shape
        turns = math.ceil(seeds / rows)
        return turns / shards * _COST_OF_HALVING_A_BATCH ** math.log2(shards)

    return min(shapes, key=duration)


def seeds_that_fit(seeds_per_row: int, bytes_per_seed: float, device_bytes: float) -> int:
    """The size of the fewest, and then the most even, groups that fit the device."""
    most = min(max(1, int(_USABLE_MEMORY * device_bytes / bytes_per_seed)), _MAX_SEEDS_PER_DEVICE)
    return math.ceil(seeds_per_row / math.ceil(seeds_per_row / most))


def choose_layout(
    config: MeshConfig, seeds: int, batch_size: int, bytes_per_seed: Callable[[float], float]
) -> Layout:
    """Spreads a run over the devices.

    Args:
      config: what the user has fixed.
      seeds: how many seeds there are to train.
      batch_size: one seed's batch.
      bytes_per_seed: the memory that one seed needs, given the number of images on a device.
    """
    devices = jax.devices()
    rows, shards = choose_shape(len(devices), seeds, batch_size, config, jax.process_count() > 1)
    if devices[0].platform == "tpu" and rows * shards == len(devices):
        grid = mesh_utils.create_device_mesh((rows, shards), allow_split_physical_axes=True)
    else:
        grid = np.array(devices[: rows * shards]).reshape(rows, shards)
    seeds_per_row = math.ceil(seeds / rows)
    if config.seeds_per_device:
        per_device = min(config.seeds_per_device, seeds_per_row)
    elif devices[0].platform == "cpu":
        per_device = 1  # vmap makes grouped convolutions, which a CPU runs slower than a loop
    else:
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        per_device = seeds_that_fit(seeds_per_row, bytes_per_seed(batch_size / shards), memory)
    return Layout(Mesh(grid, ("seed", "data"), axis_types=(AxisType.Auto,) * 2), per_device)
