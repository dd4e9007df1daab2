"""Optional TensorBoard logs, one folder for each seed."""

import os

from etils import epath

from jaxgate.errors import require
from jaxgate.runs.records import SeedRecord


class TensorBoardLog:
    def __init__(self, folder: epath.Path) -> None:
        self._library = require("tensorboardX", "tensorboard", "log.tensorboard")
        self._folder = folder / "tensorboard"
        self._written: dict[int, int] = {}

    def write(self, records: list[SeedRecord]) -> None:
        for record in records:
            folder = self._folder / f"seed_{record.seed}"
            if record.seed not in self._written and folder.exists():
                folder.rmtree()  # it may hold epochs from after the checkpoint
            done = self._written.get(record.seed, 0)
            self._written[record.seed] = len(record.epochs)
            if done == len(record.epochs):
                continue
            with self._library.SummaryWriter(os.fspath(folder), filename_suffix=f".{done:06d}") as writer:
                for epoch in record.epochs[done:]:
                    for name, value in epoch.items():
                        if isinstance(value, float):
                            writer.add_scalar(name, value, epoch["step"])
