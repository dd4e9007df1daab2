"""Reads a run's results from whichever of its records are intact. It changes no file, and needs no JAX."""

import json
from dataclasses import dataclass

import numpy as np
from etils import epath

from jaxgate._io.storage import read_record
from jaxgate.runs.shapes import Epoch, RunDescription, SeedSummary


@dataclass(frozen=True)
class EndedSeed:
    """A seed that has finished or diverged."""

    summary: SeedSummary
    epochs: list[Epoch]


@dataclass(frozen=True)
class RunOutcome:
    """What a run has found so far."""

    description: RunDescription
    parameters: int
    seeds: dict[int, EndedSeed]


@dataclass(frozen=True)
class Predictions:
    """One seed's answer to each test example, in the order of the test split."""

    labels: np.ndarray
    predicted: np.ndarray  # the class with the largest logit, or -1 where a logit is not finite
    in_top5: np.ndarray  # whether the label is among the five largest logits
    losses: np.ndarray  # cross-entropy


def read_outcome(folder: epath.Path) -> RunOutcome:
    """The run's description, and each seed that has ended."""
    description: RunDescription = read_record(folder / "run.json")  # type: ignore[assignment]
    results = read_record(folder / "results.json")
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    seeds = {
        summary["seed"]: EndedSeed(summary, [line for line in lines if line["seed"] == summary["seed"]])
        for summary in results["seeds"]
    }
    return RunOutcome(description, results["parameters"], seeds)


def read_predictions(folder: epath.Path, seed: int) -> Predictions | None:
    """None where the seed diverged, or was stored before predictions were kept."""
    path = folder / "records" / f"{seed}.predictions.npz"
    if not path.exists():
        return None
    with path.open("rb") as file, np.load(file) as arrays:
        return Predictions(**arrays)
