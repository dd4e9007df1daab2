"""Runs the probes that a config switches on. They see training and validation images only."""

from typing import cast

import flax.linen as nn
import numpy as np

from jaxgate._types import Variables
from jaxgate.config import ProbeConfig
from jaxgate.data import Dataset, Split
from jaxgate.devices.sweep import Arithmetic
from jaxgate.probes import batch_noise, gate_statistics
from jaxgate.runs.shapes import NoiseRecord

_GATE_IMAGES = 128
_NOISE_POOL = 1024


class RunProbes:
    """Measures one run's networks.

    Args:
      config: which probes are on.
      model: the network.
      dataset: the images to probe it with.
      arithmetic: the run's precision. A coarser one would add noise of its own.
    """

    def __init__(
        self, config: ProbeConfig, model: nn.Module, dataset: Dataset, arithmetic: Arithmetic
    ) -> None:
        self._config = config
        self._model = model
        self._dataset = dataset
        self._arithmetic = arithmetic

    def _sample(self, split: Split, count: int) -> tuple[np.ndarray, np.ndarray]:
        indices = np.random.RandomState(0).permutation(len(split))[:count]
        return self._dataset.preprocessing.normalise(split.images(indices)), split.labels[indices]

    def gates(self, variables: Variables) -> dict[str, dict[str, float]] | None:
        """By layer, the statistics of its gate. None if that probe is off."""
        if not self._config.gates:
            return None
        images, _ = self._sample(self._dataset.validation or self._dataset.train, _GATE_IMAGES)
        with self._arithmetic.precision():
            return cast("dict[str, dict[str, float]]", gate_statistics(self._model, variables, images))

    def noise(self, variables: Variables) -> list[NoiseRecord] | None:
        """The batch noise of each norm layer at each batch size. None if that probe is off."""
        config = self._config
        if not config.noise:
            return None
        pool_size = max(_NOISE_POOL, 4 * max(config.noise_batch_sizes))
        images, labels = self._sample(self._dataset.train, pool_size)
        with self._arithmetic.precision():
            return batch_noise(
                self._model,
                variables,
                images,
                labels,
                batch_sizes=config.noise_batch_sizes,
                draws=config.noise_draws,
                examples=config.noise_examples,
            )
