"""One seed's files: its small records, and the manifests that vouch for its checkpoints. It needs no JAX.

    records/<seed>.json                      the result of a seed that has ended, with all its epochs
    records/<seed>.predictions.npz           its answer to each test example
    records/<seed>.epochs/<n>.json           while it trains: the epochs from number n to the next checkpoint
    seeds/<seed>/step_<step>/arrays/         written by Orbax
    seeds/<seed>/step_<step>/manifest.json   written last: each file's SHA-256, and the seed's record

Each epoch is written once while training and once at the end, so the bytes written grow in step with the run.
Orbax restores a flipped bit silently, so nothing is restored until its manifest matches.
"""

import io
import json
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from hashlib import sha256

import numpy as np
from etils import epath
from jaxtyping import Bool, Float, Int

from jaxgate._io.storage import Damaged, digest, is_remote, read_checked, write_checked, write_file
from jaxgate._types import Json
from jaxgate.errors import InputError
from jaxgate.runs.shapes import Epoch, NoiseRecord, Score, SeedSummary, Status


@dataclass(frozen=True)
class EndedSeed:
    """A seed that has finished or diverged."""

    summary: SeedSummary
    epochs: list[Epoch]


@dataclass(frozen=True)
class Predictions:
    """One seed's answer to each example of a split, in the split's order."""

    labels: Int[np.ndarray, " examples"]
    predicted: Int[np.ndarray, " examples"]  # -1 where a logit is not finite
    in_top5: Bool[np.ndarray, " examples"]
    losses: Float[np.ndarray, " examples"]  # the cross-entropy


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


class SeedFiles:
    """One seed's files in a run's folder."""

    def __init__(self, run_folder: epath.Path, seed: int) -> None:
        records = run_folder / "records"
        self._result = records / f"{seed}.json"
        self._predictions = records / f"{seed}.predictions.npz"
        self._epochs = records / f"{seed}.epochs"
        self._checkpoints = run_folder / "seeds" / str(seed)

    def checkpoints(self) -> list[epath.Path]:
        """Their folders, oldest first, with any whose save was cut short."""
        entries = self._checkpoints.iterdir() if self._checkpoints.exists() else ()
        return sorted(entry for entry in entries if re.fullmatch(r"step_\d+", entry.name))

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


def read_metrics(folder: epath.Path) -> dict[int, list[Epoch]]:
    """By seed, the epochs on those lines of metrics.jsonl that are intact."""
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines() if path.exists() else []
    epochs = defaultdict(list)
    for line in lines:
        try:
            epoch = json.loads(line)
        except ValueError:
            continue
        if isinstance(epoch, dict) and {"seed", "epoch"} <= epoch.keys():
            epochs[epoch.pop("seed")].append(epoch)
    return epochs  # type: ignore[return-value]


def _files(folder: epath.Path, prefix: str = "") -> Iterator[tuple[str, epath.Path]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _files(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry


def has_arrays(checkpoint: epath.Path) -> bool:
    """False if the user has deleted every array file, to save space."""
    arrays = checkpoint / "arrays"
    return arrays.exists() and next(_files(arrays), None) is not None


def _checksum(path: epath.Path, flush: bool = False) -> str:
    with path.open("rb") as file:
        if flush and not is_remote(path):
            os.fsync(file.fileno())
        # Not hashlib.file_digest, which refuses the files that TensorFlow opens for gs://.
        return sha256(file.read()).hexdigest()


def write_manifest(checkpoint: epath.Path, record: SeedRecord) -> None:
    """Makes a checkpoint of a folder whose arrays have been written."""
    files = {name: _checksum(file, flush=True) for name, file in _files(checkpoint / "arrays")}
    manifest: dict[str, Json] = {"files": files, "record": dict(vars(record))}
    if record.status == "running":
        # Repeating all the epochs so far in each checkpoint would cost the square of their number.
        manifest["record"]["epochs"] = []
        manifest["history"] = {"epochs": len(record.epochs), "checksum": digest(record.epochs)}
    write_checked(checkpoint / "manifest.json", manifest)


def read_manifest(checkpoint: epath.Path) -> dict[str, Json]:
    """The manifest, if it is as it was written. The arrays are not looked at."""
    try:
        return read_checked(checkpoint / "manifest.json")
    except InputError as error:  # run.json has already vouched for the format
        raise Damaged(
            f"the checkpoint {checkpoint} is damaged: its manifest is unreadable or fails its checksum"
        ) from error


def verified_record(checkpoint: epath.Path) -> SeedRecord:
    """The seed's record. Raises Damaged unless every byte of the checkpoint is as it was written."""
    manifest = read_manifest(checkpoint)
    for name, checksum in manifest["files"].items():
        path = checkpoint / "arrays" / name
        if not path.exists() or _checksum(path) != checksum:
            raise Damaged(f"the checkpoint {checkpoint} is damaged: {name} is missing or fails its checksum")
    record = SeedRecord(**manifest["record"])
    if "history" not in manifest:
        return record
    run_folder, history = checkpoint.parent.parent.parent, manifest["history"]
    files = SeedFiles(run_folder, record.seed)
    ended = files.read_result()
    for copy in (files.read_epochs(), ended.epochs if ended else [], read_metrics(run_folder)[record.seed]):
        record.epochs = copy[: history["epochs"]]
        if digest(record.epochs) == history["checksum"]:
            return record
    raise Damaged(f"the checkpoint {checkpoint} is damaged: every record of its earlier epochs is lost")
