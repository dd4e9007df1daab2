"""Keeps a run's records and summary files up to date while its seeds train."""

import json
import os
from collections.abc import Collection, Iterable, Sequence

from etils import epath

from jaxgate._io.storage import RESULTS_FORMAT, append_file, is_remote, json_text, write_if_changed
from jaxgate.errors import require
from jaxgate.runs.checkpoints import SeedCheckpoints
from jaxgate.runs.reading import read_ended_seeds
from jaxgate.runs.records import EndedSeed, SeedFiles, SeedRecord
from jaxgate.runs.shapes import Epoch, RunResults, SeedSummary

# A file that has to be written whole waits until it has grown by this factor, which keeps the total linear.
_GROWTH = 1.25


def _metric_lines(seed: int, epochs: Iterable[Epoch]) -> str:
    return "".join(json.dumps({"seed": seed, **epoch}, allow_nan=False) + "\n" for epoch in epochs)


class Ledger:
    """The writer of a run's records. Only the process that holds the run's lock uses it."""

    def __init__(
        self, folder: epath.Path, batch_size: int, parameters: int, tensorboard: bool = False
    ) -> None:
        self._epochs: dict[int, list[Epoch]] = {}  # by seed
        self._folder = folder
        self._batch_size = batch_size
        self._parameters = parameters
        self._summaries: dict[int, SeedSummary] = {}
        self._epochs_kept: dict[int, int] = {}  # by seed, how many of them are under records/
        self._tensorboard = tensorboard
        self._summaries_written = 0
        self._lines_written = 0

    def open(self, every_seed: Sequence[int], wanted: Collection[int]) -> list[SeedRecord]:
        """Rebuilds any file that is missing, damaged or behind. Returns the wanted seeds with steps left."""
        stored = read_ended_seeds(self._folder, every_seed, self._batch_size)
        pending = []
        for seed in every_seed:
            standing = self._where_it_stands(seed, stored.get(seed), seed in wanted)
            if isinstance(standing, EndedSeed):
                self._keep_result(seed, standing)
                continue
            SeedFiles(self._folder, seed).forget_epochs_after(len(standing.epochs))
            self._epochs[seed] = list(standing.epochs)
            if seed in wanted:
                pending.append(standing)
        for seed in every_seed:
            self._write_board(seed, first=0)
        self.publish()
        return pending

    def _where_it_stands(self, seed: int, result: EndedSeed | None, wanted: bool) -> EndedSeed | SeedRecord:
        """The seed's result, or else the record that its training goes on from."""
        if result is not None and not wanted:
            return result
        found = SeedCheckpoints(self._folder, seed).recover()
        checkpoints_were_deleted = found.record is None and not found.met_damage
        if result is not None and checkpoints_were_deleted:
            return result
        # After damage even a finished seed trains again, since its weights were meant to be kept.
        record = found.record or SeedRecord(seed)
        return record if record.status == "running" else self._ended(record)

    def _ended(self, record: SeedRecord) -> EndedSeed:
        return EndedSeed(record.summary(self._batch_size), list(record.epochs))

    def _keep_result(self, seed: int, ended: EndedSeed) -> None:
        files = SeedFiles(self._folder, seed)
        if files.read_result() != ended:
            files.write_result(ended)
        self._summaries[seed] = ended.summary
        self._epochs[seed] = ended.epochs

    def add_epochs(self, record: SeedRecord) -> None:
        """Adds the seed's new epochs to metrics.jsonl."""
        known = self._epochs[record.seed]
        new = record.epochs[len(known) :]
        known.extend(new)
        if new:
            self._write_board(record.seed, first=len(known) - len(new))
        if not is_remote(self._folder):
            append_file(self._folder / "metrics.jsonl", _metric_lines(record.seed, new))
        elif sum(map(len, self._epochs.values())) > _GROWTH * self._lines_written:
            self._write_metrics()  # an object store cannot append

    def before_checkpoint(self, record: SeedRecord) -> None:
        """Stores the epochs that a checkpoint of `record` will point to."""
        if record.status == "running":
            kept = self._epochs_kept.get(record.seed, 0)
            SeedFiles(self._folder, record.seed).write_epochs(record.epochs[kept:])
            self._epochs_kept[record.seed] = len(record.epochs)

    def end(self, record: SeedRecord) -> None:
        """Stores the result of a seed that has finished or diverged."""
        self._keep_result(record.seed, self._ended(record))
        if len(self._summaries) > _GROWTH * self._summaries_written:
            self._write_results()

    def publish(self) -> RunResults:
        """Brings both summary files up to date, in the order of the seeds, and returns results.json."""
        self._write_metrics()
        return self._write_results()

    def _write_board(self, seed: int, first: int) -> None:
        if not self._tensorboard:
            return
        folder, epochs = self._folder / "tensorboard" / f"seed_{seed}", self._epochs[seed][first:]
        if first == 0 and folder.exists():
            folder.rmtree()  # it may hold epochs from after the checkpoint
        if not epochs:
            return
        library = require("tensorboardX", "tensorboard", "log.tensorboard")
        with library.SummaryWriter(os.fspath(folder), filename_suffix=f".{first:06d}") as writer:
            for epoch in epochs:
                for name, value in epoch.items():
                    if isinstance(value, float):
                        writer.add_scalar(name, value, epoch["step"])

    def _write_metrics(self) -> None:
        lines = [_metric_lines(seed, epochs) for seed, epochs in sorted(self._epochs.items())]
        write_if_changed(self._folder / "metrics.jsonl", "".join(lines))
        self._lines_written = sum(map(len, self._epochs.values()))

    def _write_results(self) -> RunResults:
        seeds = [self._summaries[seed] for seed in sorted(self._summaries)]
        results = RunResults(format=RESULTS_FORMAT, parameters=self._parameters, seeds=seeds)
        if seeds:
            write_if_changed(self._folder / "results.json", json_text(results))
        else:
            (self._folder / "results.json").unlink(missing_ok=True)
        self._summaries_written = len(seeds)
        return results
