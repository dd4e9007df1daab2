"""Streams batches from files through Grain."""

import os
from collections.abc import Generator, Sequence

import numpy as np

from jaxgate.data import images as pictures
from jaxgate.data.dataset import Split
from jaxgate.data.decoding import LazyImages
from jaxgate.data.order import BatchOrder
from jaxgate.errors import require

_MAX_PREFETCHED_IMAGES = 512


def stream_images(
    split: Split,
    seeds: Sequence[int],
    batch_size: int,
    positions: np.ndarray,
    steps: range,
    random_crop: bool,
) -> Generator[np.ndarray, None, None]:
    """For each step, the images at `positions` of each seed's batch, as [seeds, positions, H, W, C].

    An image and its crop are a function of (seed, step, position). So there is no iterator state to
    save, and a run resumes exactly on any number of hosts.
    """
    grain = require("grain", "stream", "data.stream")
    store = split.store
    assert isinstance(store, LazyImages)
    orders = [BatchOrder(len(split), batch_size, seed) for seed in seeds]
    per_step = len(seeds) * len(positions)

    def load(item: int) -> np.ndarray:
        step, slot = divmod(item, per_step)
        lane, position = slot // len(positions), int(positions[slot % len(positions)])
        row = int(split.rows[orders[lane].at(step)[position]])
        if not random_crop:
            return store.fitted(row)
        random = np.random.RandomState([seeds[lane], step, position, 0])
        return pictures.random_resized_crop(store.decode(row), store.image_shape, random)

    prefetched = min(2 * per_step, _MAX_PREFETCHED_IMAGES)
    options = grain.ReadOptions(min(os.cpu_count() or 1, 32, prefetched), prefetched)
    items = grain.MapDataset.range(steps.start * per_step, steps.stop * per_step).map(load)
    batches = iter(items.to_iter_dataset(options).batch(per_step))
    try:
        for batch in batches:
            yield np.asarray(batch).reshape(len(seeds), len(positions), *store.image_shape)
    finally:
        batches.close()
