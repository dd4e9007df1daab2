"""Which examples make each batch. It depends on the seed and the step, and on nothing else."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int32


class BatchOrder:
    """A fresh shuffle for each epoch. The last, incomplete batch of each epoch is dropped.

    Args:
      examples: The number of examples.
      batch_size: The number of examples in a batch.
      seed: The run's seed.
      stream: A number that gives the same seed another, independent order.
    """

    def __init__(self, examples: int, batch_size: int, seed: int, stream: int = 0) -> None:
        self._examples = examples
        self._batch_size = batch_size
        self._seed = seed
        self._stream = stream
        self._shuffles: dict[int, np.ndarray] = {}

    def _shuffle(self, epoch: int) -> Int32[np.ndarray, " examples"]:
        shuffle = self._shuffles.get(epoch)
        if shuffle is None:
            random = np.random.RandomState([self._seed, self._stream, epoch])
            shuffle = random.permutation(self._examples).astype(np.int32)
            kept = {epoch: shuffle}
            # Prefetching threads straddle the end of an epoch, so the one before is kept.
            previous = self._shuffles.get(epoch - 1)
            if previous is not None:
                kept[epoch - 1] = previous
            self._shuffles = kept
        return shuffle

    def at(self, step: int) -> Int32[np.ndarray, " batch"]:
        """Chooses the examples of one batch.

        Args:
          step: The number of steps since training began.

        Returns:
          The positions of the batch's examples.
        """
        steps_per_epoch = self._examples // self._batch_size
        epoch, batch = divmod(step, steps_per_epoch)
        start = batch * self._batch_size
        return self._shuffle(epoch)[start : start + self._batch_size]


def alternating_flips(
    examples: int, seed: int
) -> Callable[[Int32[np.ndarray, " count"], int], Bool[np.ndarray, " count"]]:
    """Mirrors each example in every other epoch (Jordan, arXiv 2404.00498).

    Any two epochs in a row then show both sides of every image, where coin flips would repeat half of them.

    Args:
      examples: how many there are.
      seed: decides which of them are mirrored in the first epoch.

    Returns:
      A function from some examples' indices and the epoch, counted from 0, to whether each is mirrored.
    """
    mirrored_at_first = np.random.RandomState([seed]).random_sample(examples) < 0.5
    return lambda indices, epoch: mirrored_at_first[indices] ^ bool(epoch % 2)
