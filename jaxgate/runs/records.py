"""One seed's progress, and the small files under records/ that keep it apart from any checkpoint.

    records/<seed>.json               the result of a seed that has ended, with all its epochs
    records/<seed>.predictions.npz    its answer to each test example
    records/<seed>.epochs/<n>.json    while it trains: the epochs from number n to the next checkpoint

Each epoch is written once while training and once at the end, so the bytes written grow in step with the run.
"""

import io
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import numpy as np
from etils import epath
from jaxtyping import Bool, Float, Int

from jaxgate._io.storage import Damaged, read_checked, write_checked, write_file
from jaxgate._types import Json
from jaxgate.runs.shapes import Epoch, NoiseRecord, Score, SeedSummary, Status


@dataclass(frozen=True)
class EndedSeed:
    """A seed that has finished or diverged."""

    summary: SeedSummary
    epochs: list[Epoch]


@dataclass(frozen=True)
class Predictions:
    """One seed's answer to each example of a split, in the split's order.

    Attributes:
      labels: the true classes.
      predicted: the class with the largest logit, or -1 where a logit is not finite.
      in_top5: whether the true class is among the five largest logits.
      losses: the cross-entropy.
    """

    labels: Int[np.ndarray, " examples"]
    predicted: Int[np.ndarray, " examples"]
    in_top5: Bool[np.ndarray, " examples"]
    losses: Float[np.ndarray, " examples"]


@dataclass
class SeedRecord:
    """One seed's progress. Each of its checkpoints holds one."""

    seed: int
    step: int = 0
    status: Status = "running"
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int | None = None
    timed_steps: int = 0  # steps that included a compilation are not timed
    timed_seconds: float = 0.0
    diverged_at_step: int | None = None
    test: Score | None = None
    noise: list[NoiseRecord] | None = None

    @property
    def seconds_per_step(self) -> float | None:
        """The mean over the timed steps, or None before the first."""
        return self.timed_seconds / self.timed_steps if self.timed_steps else None

    def summary(self, batch_size: int) -> SeedSummary:
        """The seed's entry in results.json. `batch_size` turns its pace into images per second."""
        best: Mapping[str, Json] = {}
        if self.status == "finished" and self.best_epoch is not None:
            best = self.epochs[self.best_epoch - 1]
        test: Mapping[str, Json] = self.test or {}
        pace = self.seconds_per_step
        return SeedSummary(
            seed=self.seed,
            status=self.status,
            test_accuracy=test.get("accuracy"),
            test_loss=test.get("loss"),
            test_top5_accuracy=test.get("top5_accuracy"),
            test_balanced_accuracy=test.get("balanced_accuracy"),
            test_examples=test.get("examples", 0),
            best_epoch=best.get("epoch"),
            validation_accuracy=best.get("validation_accuracy"),
            validation_loss=best.get("validation_loss"),
            validation_top5_accuracy=best.get("validation_top5_accuracy"),
            validation_balanced_accuracy=best.get("validation_balanced_accuracy"),
            diverged_at_step=self.diverged_at_step,
            images_per_second=batch_size / pace if pace else None,
            noise=self.noise,
        )

    def to_json(self) -> dict[str, Json]:
        """The fields by name. `SeedRecord(**fields)` undoes it."""
        return asdict(self)


class SeedFiles:
    """One seed's files under records/.

    Args:
      run_folder: the run.
      seed: the seed.
    """

    def __init__(self, run_folder: epath.Path, seed: int) -> None:
        records = run_folder / "records"
        self._result = records / f"{seed}.json"
        self._predictions = records / f"{seed}.predictions.npz"
        self._epochs = records / f"{seed}.epochs"

    def read_result(self) -> EndedSeed | None:
        """None if the seed has not ended, or if the file is lost or damaged."""
        try:
            stored = read_checked(self._result)
        except (FileNotFoundError, Damaged):
            return None
        return EndedSeed(stored["summary"], stored["epochs"])

    def write_result(self, ended: EndedSeed) -> None:
        """Stores the result, which then stands for the epochs that were written on the way."""
        write_checked(self._result, asdict(ended))
        if self._epochs.exists():
            self._epochs.rmtree()

    def read_predictions(self) -> Predictions | None:
        """None if the seed diverged or had no test split, or if the file is lost or damaged."""
        try:
            with np.load(io.BytesIO(self._predictions.read_bytes())) as arrays:
                return Predictions(**arrays)
        except (FileNotFoundError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error):
            return None

    def write_predictions(self, predictions: Predictions) -> None:
        """Stores the seed's answers on the test split."""
        packed = io.BytesIO()
        np.savez_compressed(packed, **asdict(predictions))
        write_file(self._predictions, packed.getvalue())

    def _epoch_files(self) -> list[epath.Path]:
        entries = self._epochs.iterdir() if self._epochs.exists() else ()
        return sorted(entry for entry in entries if entry.stem.isdigit())

    def read_epochs(self) -> list[Epoch]:
        """The epochs of a seed that is still training, from those of its files that are intact."""
        by_number: dict[int, Epoch] = {}
        for path in self._epoch_files():
            with suppress(Damaged):
                by_number |= {epoch["epoch"]: epoch for epoch in read_checked(path)["epochs"]}
        return list(by_number.values())

    def write_epochs(self, epochs: list[Epoch]) -> None:
        """Adds consecutive epochs to those of a seed that is still training."""
        if epochs:
            write_checked(self._epochs / f"{epochs[0]['epoch']:09d}.json", {"epochs": epochs})

    def forget_epochs_after(self, count: int) -> None:
        """Removes the epochs that a resumed seed is about to train again."""
        for path in self._epoch_files():
            if int(path.stem) > count:
                path.unlink()
