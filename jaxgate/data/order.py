"""Which examples make each batch. It depends on the seed and the step, and on nothing else."""

import numpy as np


class BatchOrder:
    """A fresh shuffle for each epoch. Examples that do not fill a last batch sit that epoch out."""

    def __init__(self, examples: int, batch_size: int, seed: int, stream: int = 0) -> None:
        self._examples, self._batch_size, self._key = examples, batch_size, (seed, stream)
        self._shuffles: dict[int, np.ndarray] = {}

    def at(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self._examples // self._batch_size)
        shuffle = self._shuffles.get(epoch)
        if shuffle is None:
            shuffle = np.random.RandomState([*self._key, epoch]).permutation(self._examples).astype(np.int32)
            # Prefetching threads straddle the end of an epoch, so the one before is kept.
            self._shuffles = {epoch: shuffle} | {e: s for e, s in self._shuffles.items() if e == epoch - 1}
        return shuffle[index * self._batch_size : (index + 1) * self._batch_size]
