"""Runs the probes that a config switches on. They see training and validation images only."""

from typing import Any

import flax.linen as nn
import numpy as np

from jaxgate.config import Config
from jaxgate.data import Dataset, Split
from jaxgate.models import build_model
from jaxgate.probes import batch_noise, gate_statistics

_GATE_IMAGES = 128
_NOISE_POOL = 1024


class RunProbes:
    def __init__(self, config: Config, model: nn.Module, dataset: Dataset) -> None:
        self._config, self._model, self._dataset = config.probes, model, dataset
        if config.model.stats_group_size:  # the noise probe sets the size of the statistics' batch itself
            ungrouped = config.model.model_copy(update={"stats_group_size": None})
            self._model = build_model(ungrouped, dataset.num_classes)

    def _sample(self, split: Split, count: int) -> tuple[np.ndarray, np.ndarray]:
        indices = np.random.RandomState(0).permutation(len(split))[:count]
        return self._dataset.preprocessing.normalise(split.images(indices)), split.labels[indices]

    def each_epoch(self, variables: Any) -> dict[str, Any]:
        if not self._config.gates:
            return {}
        images, _ = self._sample(self._dataset.validation or self._dataset.train, _GATE_IMAGES)
        return {"gates": gate_statistics(self._model, variables, images)}

    def at_end(self, variables: Any) -> list[dict[str, Any]] | None:
        config = self._config
        if not config.noise:
            return None
        images, labels = self._sample(
            self._dataset.train, max(_NOISE_POOL, 4 * max(config.noise_batch_sizes))
        )
        return batch_noise(
            self._model,
            variables,
            images,
            labels,
            batch_sizes=config.noise_batch_sizes,
            draws=config.noise_draws,
            examples=config.noise_examples,
        )
