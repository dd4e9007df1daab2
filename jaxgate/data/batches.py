"""Which examples make each batch, and streaming them from files. Only the seed and the step decide."""

import math
from collections.abc import Callable, Generator, Sequence
from itertools import islice

import loky
import numpy as np
from jaxtyping import Bool, Int32, Integer, UInt8

from jaxgate.data import images as pictures
from jaxgate.data.dataset import Split
from jaxgate.data.decoding import LazyImages
from jaxgate.errors import InputError, require

# Grain's own work for each task holds Python's lock, so a task is several images.
_IMAGES_PER_TASK = 8
_MAX_THREADS = 128  # each may hold a file open
_THREADS_PER_PROCESS = 4
_TASKS_AHEAD_PER_THREAD = 4


class BatchOrder:
    """A fresh shuffle for each epoch, without its incomplete last batch. Each `stream` has its own order."""

    def __init__(self, examples: int, batch_size: int, seed: int, stream: int = 0) -> None:
        self._examples, self._batch_size, self._key = examples, batch_size, (seed, stream)
        self._shuffles: dict[int, np.ndarray] = {}

    def at(self, step: int) -> Int32[np.ndarray, " batch"]:
        """The positions of the examples of one step, counted from the start of training."""
        epoch, batch = divmod(step, self._examples // self._batch_size)
        shuffles = self._shuffles
        if epoch not in shuffles:
            shuffle = np.random.RandomState([*self._key, epoch]).permutation(self._examples).astype(np.int32)
            # Prefetching threads straddle the end of an epoch, so the one before is kept.
            shuffles = {epoch: shuffle} | {key: kept for key, kept in shuffles.items() if key == epoch - 1}
            self._shuffles = shuffles
        return shuffles[epoch][batch * self._batch_size :][: self._batch_size]


def alternating_flips(
    examples: int, seed: int
) -> Callable[[Int32[np.ndarray, " count"], int], Bool[np.ndarray, " count"]]:
    """Mirrors each example in every other epoch (Jordan, arXiv 2404.00498).

    Any two epochs in a row then show both sides of every image, where coin flips would repeat half of them.
    """
    mirrored_at_first = np.random.RandomState([seed]).random_sample(examples) < 0.5
    return lambda indices, epoch: mirrored_at_first[indices] ^ bool(epoch % 2)


def stream_images(
    split: Split,
    seeds: Sequence[int],
    batch_size: int,
    positions: Integer[np.ndarray, " positions"],
    steps: range,
    random_crop: bool,
    processes: int = 0,
) -> Generator[UInt8[np.ndarray, "seeds positions height width channels"], None, None]:
    """Decodes the training images of each step, ahead of the trainer.

    An image and its crop are a function of (seed, step, position). So there is no iterator state to
    save, and a run resumes exactly on any number of hosts.
    """
    grain = require("grain", "stream", "data.stream")
    store = split.store
    assert isinstance(store, LazyImages)
    orders = [BatchOrder(len(split), batch_size, seed) for seed in seeds]
    per_step = len(seeds) * len(positions)
    tasks_per_step = math.ceil(per_step / _IMAGES_PER_TASK)

    def load_image(step: int, slot: int) -> pictures.Pixels:
        seed_index, position_index = divmod(slot, len(positions))
        position = int(positions[position_index])
        example = orders[seed_index].at(step)[position]
        row = int(split.rows[example])
        if not random_crop:
            return store.fitted(row)
        random = np.random.RandomState([seeds[seed_index], step, position, 0])
        return pictures.random_resized_crop(store.decode(row), store.image_shape, random)

    def run_task(task: int) -> np.ndarray | InputError:
        step, part = divmod(task, tasks_per_step)
        slots = range(per_step)[part * _IMAGES_PER_TASK :][:_IMAGES_PER_TASK]
        try:
            return np.stack([load_image(step, slot) for slot in slots])
        except InputError as error:
            return error  # raised in a process of Grain's, it would arrive as another error

    tasks = grain.MapDataset.range(steps.start * tasks_per_step, steps.stop * tasks_per_step).map(run_task)
    threads = _THREADS_PER_PROCESS if processes else min(loky.cpu_count(), _MAX_THREADS)
    # At least a step ahead, so that decoding goes on while the trainer takes a batch.
    tasks_ahead = max(_TASKS_AHEAD_PER_THREAD * threads, tasks_per_step // max(1, processes))
    prefetched = tasks.to_iter_dataset(grain.ReadOptions(threads, tasks_ahead))
    if processes:
        prefetched = prefetched.mp_prefetch(grain.MultiprocessingOptions(processes))
    results = iter(prefetched)
    try:
        for _ in steps:
            parts = list(islice(results, tasks_per_step))
            for part in parts:
                if isinstance(part, InputError):
                    raise part
            yield np.concatenate(parts).reshape(len(seeds), len(positions), *store.image_shape)
    finally:
        results.close()
