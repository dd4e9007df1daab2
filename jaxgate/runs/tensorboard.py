"""Optional TensorBoard logs, one folder for each seed."""

import os
from collections.abc import Mapping

from etils import epath

from jaxgate.errors import require
from jaxgate.runs.shapes import Epoch


class TensorBoardLog:
    """Writes each epoch's numbers under tensorboard/ in the run's `folder`."""

    def __init__(self, folder: epath.Path) -> None:
        self._library = require("tensorboardX", "tensorboard", "log.tensorboard")
        self._folder = folder / "tensorboard"
        self._written: dict[int, int] = {}

    def write(self, epochs_by_seed: Mapping[int, list[Epoch]]) -> None:
        """Adds the epochs that are new since the last call."""
        for seed, epochs in epochs_by_seed.items():
            folder = self._folder / f"seed_{seed}"
            if seed not in self._written and folder.exists():
                folder.rmtree()  # it may hold epochs from after the checkpoint
            done = self._written.get(seed, 0)
            self._written[seed] = len(epochs)
            if done == len(epochs):
                continue
            with self._library.SummaryWriter(os.fspath(folder), filename_suffix=f".{done:06d}") as writer:
                for epoch in epochs[done:]:
                    for name, value in epoch.items():
                        if isinstance(value, float):
                            writer.add_scalar(name, value, epoch["step"])
