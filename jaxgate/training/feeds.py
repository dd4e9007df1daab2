"""Puts each step's batches on the mesh, as [lanes, batch, ...] arrays."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

import jax
import numpy as np
from jaxtyping import Int, Shaped

from jaxgate.data import Dataset, Split
from jaxgate.data.batches import BatchOrder, alternating_flips, stream_images
from jaxgate.devices.mesh import Layout, LocalShare
from jaxgate.runs.scoring import Batch

MAX_RESIDENT_BYTES = 2**30
_SECONDS_BEFORE_JUDGING_WAITS = 10.0
_WAIT_WORTH_A_WARNING = 0.25  # as a share of the time

log = logging.getLogger(__name__)

Rows = Int[np.ndarray, "lanes batch"]
"""Indices into the training images, which the images of `data.mix_source` follow."""


@dataclass(frozen=True)
class Batching:
    """How training batches are made."""

    batch_size: int  # the labelled images in each
    foreign: int = 0  # the images from `data.mix_source` that join them
    stream: bool = False  # whether images are decoded from their files at each step
    random_resized_crop: bool = False
    alternate_flips: bool = False  # whether batches say, under "mirrored", which images this epoch mirrors
    stream_processes: int = 0
    accumulate: int = 1  # the batches of one update are the parts of one large batch

    @property
    def images(self) -> int:
        """The size of a whole batch."""
        return self.batch_size + self.foreign


@dataclass(frozen=True)
class _Source:
    split: Split
    per_batch: int
    first_row: int


@lru_cache(maxsize=8)
def _gatherer(layout: Layout, image_shape: tuple[int, ...]) -> jax.stages.Wrapped:
    """The images are kept as flat rows. Given four axes, a TPU copies them all into another order first."""

    def gather(data: Batch, rows: jax.Array) -> Batch:
        return {"image": data["image"][rows].reshape(*rows.shape, *image_shape), "label": data["label"][rows]}

    sharded = layout.sharding("seed", "data")
    return jax.jit(gather, in_shardings=(layout.sharding(), sharded), out_shardings=sharded)


def _worth_a_copy(train: Split, count: int, layout: Layout) -> bool:
    """Whether to put `count` images on the device. A CPU already has an array in its own memory."""
    if layout.on_cpu and isinstance(train.store, np.ndarray):
        return False
    size = count * math.prod(train.store.shape[1:]) * train.store.dtype.itemsize
    return size <= MAX_RESIDENT_BYTES and jax.process_count() == 1


class TrainingFeed:
    """Data that fits lives on the accelerator. Otherwise each process reads its own rows, step by step."""

    def __init__(self, dataset: Dataset, batching: Batching, layout: Layout) -> None:
        self._train = dataset.train
        self._batching = batching
        self._layout = layout
        self._share = LocalShare(layout, batching.images)
        self._sources = [_Source(dataset.train, batching.batch_size, first_row=0)]
        if dataset.foreign is not None and batching.foreign:
            self._sources.append(_Source(dataset.foreign, batching.foreign, first_row=len(dataset.train)))
        self._labels = np.concatenate([source.split.labels for source in self._sources])
        self._resident = None
        if not batching.stream and _worth_a_copy(dataset.train, len(self._labels), layout):
            images = np.concatenate([source.split.images() for source in self._sources])
            flat = images.reshape(len(images), -1)
            self._resident = jax.device_put({"image": flat, "label": self._labels}, layout.sharding())

    @property
    def advice_if_slow(self) -> str | None:
        """How to get batches sooner. None if they are already where the devices need them."""
        if self._batching.stream:
            return (
                "Give the job more cores, set data.stream_processes, or keep smaller images on a local disk."
            )
        if self._resident is None and not self._layout.on_cpu:
            return "The host copies each batch from the cache. Put JAXGATE_CACHE on a fast local disk."
        return None

    def _row_chooser(self, seeds: Sequence[int]) -> Callable[[int], Rows]:
        parts = self._batching.accumulate
        orders = {
            (seed, index): BatchOrder(len(source.split), parts * source.per_batch, seed, index)
            for seed in seeds
            for index, source in enumerate(self._sources)
        }

        def one_lane(seed: int, step: int) -> np.ndarray:
            update, part = divmod(step, parts)
            whole = [orders[seed, i].at(update) + source.first_row for i, source in enumerate(self._sources)]
            return np.concatenate([rows.reshape(parts, -1)[part] for rows in whole])

        return lambda step: np.array([one_lane(seed, step) for seed in seeds], np.int32)

    def _read(self, rows: Rows) -> Shaped[np.ndarray, "lanes batch height width channels"]:
        store = self._train.store
        images = np.empty((*rows.shape, *store.shape[1:]), store.dtype)
        for source in self._sources:
            inside = (rows >= source.first_row) & (rows < source.first_row + len(source.split))
            images[inside] = source.split.images(rows[inside] - source.first_row)
        return images

    def batches(self, seeds: Sequence[int], steps: range) -> Generator[Batch, None, None]:
        """Yields the batch of each step. `seeds` has one entry for each lane."""
        seeds = [seeds[lane] for lane in self._share.lanes]
        rows_at = self._row_chooser(seeds)
        with closing(self._images_and_labels(seeds, steps, rows_at)) as batches:
            if not self._batching.alternate_flips:
                yield from batches
                return
            flips = [alternating_flips(len(self._labels), seed) for seed in seeds]
            parts = self._batching.accumulate
            steps_per_epoch = len(self._train) // (parts * self._batching.batch_size) * parts
            for step, batch in zip(steps, batches, strict=True):
                rows, epoch = rows_at(step)[:, self._share.positions], step // steps_per_epoch
                mirrored = np.array([flip(lane, epoch) for flip, lane in zip(flips, rows, strict=True)])
                yield {**batch, "mirrored": self._share.assemble(mirrored)}

    def _stream(self, seeds: Sequence[int], steps: range) -> Generator[np.ndarray, None, None]:
        batching, parts = self._batching, self._batching.accumulate
        positions = np.concatenate(
            [part * batching.batch_size + self._share.positions for part in range(parts)]
        )
        updates = range(steps.start // parts, math.ceil(steps.stop / parts))
        how = batching.random_resized_crop, batching.stream_processes
        with closing(
            stream_images(self._train, seeds, parts * batching.batch_size, positions, updates, *how)
        ) as stream:
            for update, images in zip(updates, stream, strict=True):
                for step, part in enumerate(np.split(images, parts, axis=1), update * parts):
                    if step in steps:
                        yield part

    def _images_and_labels(
        self, seeds: Sequence[int], steps: range, rows_at: Callable[[int], Rows]
    ) -> Generator[Batch, None, None]:
        share, batching = self._share, self._batching
        if self._resident is not None:
            gather = _gatherer(self._layout, self._train.store.shape[1:])
            for step in steps:
                yield gather(self._resident, rows_at(step))
            return
        if batching.stream:
            pixels = self._stream(seeds, steps)
        else:
            pixels = (self._read(rows_at(step)[:, share.positions]) for step in steps)
        with closing(pixels):
            for step, images in zip(steps, pixels, strict=True):
                labels = self._labels[rows_at(step)[:, share.positions]]
                yield {"image": share.assemble(images), "label": share.assemble(labels)}


class DataWait:
    """Sums the time spent waiting for batches, and gives `advice` once if it is a large share."""

    def __init__(self, advice: str | None) -> None:
        self._advice = advice
        self._waited_in_stretch = 0.0
        self._waited = 0.0
        self._trained = 0.0

    def next_batch(self, batches: Iterator[Batch], latest_result: jax.Array) -> Batch:
        """Takes a batch. The wait counts only if the step before, which gave `latest_result`, has ended."""
        started = time.perf_counter()
        batch = next(batches)
        if latest_result.is_ready():  # type: ignore[attr-defined]
            self._waited_in_stretch += time.perf_counter() - started
        return batch

    def end_stretch(self, seconds: float | None) -> None:
        """Closes some steps that took `seconds` in all. With None they do not count, as when one compiled."""
        waited, self._waited_in_stretch = self._waited_in_stretch, 0.0
        if seconds is None or self._advice is None:
            return
        self._waited += waited
        self._trained += seconds
        share = self._waited / self._trained
        if self._trained >= _SECONDS_BEFORE_JUDGING_WAITS and share >= _WAIT_WORTH_A_WARNING:
            # A step that ends during a wait makes the whole wait count, so this is an upper bound.
            log.warning(f"Warning: the device waits for data, up to {share:.0%} of the time. {self._advice}")
            self._advice = None
