"""results.json and metrics.jsonl: the two files that sum a run up for people and their scripts."""

import json
from collections import defaultdict
from collections.abc import Iterable

from etils import epath

from jaxgate._io.storage import Damaged, read_record
from jaxgate.runs.shapes import Epoch, RunResults, SeedSummary

_IN_EVERY_SUMMARY = {"seed", "status", "test_accuracy", "validation_accuracy", "images_per_second"}


def metric_lines(seed: int, epochs: Iterable[Epoch]) -> str:
    """The lines of metrics.jsonl for these epochs."""
    return "".join(json.dumps({"seed": seed, **epoch}, allow_nan=False) + "\n" for epoch in epochs)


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


def read_results(folder: epath.Path) -> RunResults | None:
    """results.json, or None if it is missing or damaged."""
    try:
        stored = read_record(folder / "results.json")
        seeds: list[SeedSummary] = [seed for seed in stored["seeds"] if seed.keys() >= _IN_EVERY_SUMMARY]
        return RunResults(format=stored["format"], parameters=stored["parameters"], seeds=seeds)
    except (FileNotFoundError, Damaged, KeyError, TypeError, AttributeError):
        return None
