"""Puts each step's batches on the mesh, as [lanes, batch, ...] arrays."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxgate.config import Config
from jaxgate.data import Dataset, Split
from jaxgate.data.dataset import NO_LABEL
from jaxgate.data.order import BatchOrder
from jaxgate.data.stream import stream_images
from jaxgate.devices.mesh import Layout
from jaxgate.training.step import Batch

MAX_RESIDENT_BYTES = 2**30


class LocalShare:
    """The lanes and batch positions that this process's devices hold, and so all that it has to read."""

    def __init__(self, layout: Layout, batch_size: int) -> None:
        self._layout, self._shape = layout, (layout.lanes, batch_size)
        blocks: Any = layout.sharding("seed", "data").addressable_devices_indices_map(self._shape).values()
        self.lanes, self.positions = (
            np.unique(np.concatenate([np.arange(self._shape[axis])[block[axis]] for block in blocks]))
            for axis in (0, 1)
        )

    def assemble(self, local: np.ndarray) -> jax.Array:
        """The global array of which `local`, over `lanes` and `positions`, is this process's part."""

        def block(index: Any) -> np.ndarray:
            spans = []
            for held, part, size in zip((self.lanes, self.positions), index, self._shape, strict=False):
                spans.append(slice(*np.searchsorted(held, part.indices(size)[:2])))
            return local[tuple(spans)]

        return self._layout.put((*self._shape, *local.shape[2:]), block, "seed", "data")


@lru_cache(maxsize=8)
def _gatherer(layout: Layout) -> Any:
    def gather(data: Batch, rows: jax.Array) -> Batch:
        return jax.tree.map(lambda column: column[rows], data)

    sharded = layout.sharding("seed", "data")
    return jax.jit(gather, in_shardings=(layout.sharding(), sharded), out_shardings=sharded)


def _worth_a_copy(store: Any, count: int, layout: Layout) -> bool:
    """Whether to put `count` images on the device. A CPU already has an array in its own memory."""
    if layout.on_cpu and isinstance(store, np.ndarray):
        return False
    size = count * np.prod(store.shape[1:]) * store.dtype.itemsize
    return size <= MAX_RESIDENT_BYTES and jax.process_count() == 1


class TrainingFeed:
    """Data that fits lives on the accelerator. Otherwise each process reads its own rows, step by step."""

    def __init__(self, dataset: Dataset, config: Config, layout: Layout) -> None:
        self._config, self._layout, self._share = config, layout, LocalShare(layout, config.images_per_batch)
        self._sources = [(dataset.train, config.train.batch_size)]
        if dataset.foreign is not None and config.foreign_per_batch:
            self._sources.append((dataset.foreign, config.foreign_per_batch))
        splits = [split for split, _ in self._sources]
        self._starts = np.cumsum([0, *map(len, splits)])
        self._labels = np.concatenate([split.labels for split in splits])
        self._resident = None
        if not config.data.stream and _worth_a_copy(dataset.train.store, self._starts[-1], layout):
            data = {"image": np.concatenate([split.images() for split in splits]), "label": self._labels}
            self._resident = jax.device_put(data, layout.sharding())

    def _row_chooser(self, seeds: Sequence[int]) -> Callable[[int], np.ndarray]:
        orders = [
            [BatchOrder(len(split), size, seed, stream) for stream, (split, size) in enumerate(self._sources)]
            for seed in seeds
        ]

        def rows(step: int) -> np.ndarray:
            lanes = [[order.at(step) + self._starts[i] for i, order in enumerate(lane)] for lane in orders]
            return np.array([np.concatenate(lane) for lane in lanes], np.int32)

        return rows

    def _read(self, rows: np.ndarray) -> np.ndarray:
        store = self._sources[0][0].store
        images = np.empty((*rows.shape, *store.shape[1:]), store.dtype)
        for start, (split, _) in zip(self._starts, self._sources, strict=False):
            inside = (rows >= start) & (rows < start + len(split))
            images[inside] = split.images(rows[inside] - start)
        return images

    def batches(self, seeds: Sequence[int], steps: range) -> Generator[Batch, None, None]:
        """`seeds` has one entry for each lane."""
        share, config = self._share, self._config
        seeds = [seeds[lane] for lane in share.lanes]
        rows = self._row_chooser(seeds)
        if self._resident is not None:
            for step in steps:
                yield _gatherer(self._layout)(self._resident, rows(step))
            return
        if config.data.stream:
            train, size = self._sources[0]
            pixels = stream_images(
                train, seeds, size, share.positions, steps, config.data.random_resized_crop
            )
        else:
            pixels = (self._read(rows(step)[:, share.positions]) for step in steps)
        with closing(pixels):
            for step, images in zip(steps, pixels, strict=True):
                labels = self._labels[rows(step)[:, share.positions]]
                yield {"image": share.assemble(images), "label": share.assemble(labels)}


def evaluation_batches(split: Split, batch_size: int, layout: Layout) -> Iterator[Batch]:
    """Every example once, the same for each lane. The last batch is padded with unlabelled copies."""
    batch_size += -batch_size % layout.data_shards
    share = LocalShare(layout, batch_size)
    for start in range(0, len(split), batch_size):
        wanted = start + share.positions
        indices = np.minimum(wanted, len(split) - 1)
        labels = np.where(wanted < len(split), split.labels[indices], NO_LABEL).astype(np.int32)
        yield {
            name: share.assemble(np.broadcast_to(column, (len(share.lanes), *column.shape)))
            for name, column in (("image", split.images(indices)), ("label", labels))
        }
