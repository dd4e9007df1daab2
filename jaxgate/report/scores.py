"""Reads each arm's test scores, wherever the study keeps them."""

from dataclasses import dataclass

import numpy as np
from etils import epath

from jaxgate.errors import InputError, suggestion
from jaxgate.report.units import ACCURACIES
from jaxgate.runs.reading import EndedSeed, RunOutcome, read_outcome
from jaxgate.runs.studies import ArmRecord, Protocol, StudyRecord
from jaxgate.stats import counted_scores
from jaxgate.stats.scores import is_finite_number

_TRAINER_METRICS = (*ACCURACIES, "loss")


@dataclass(frozen=True)
class ArmScores:
    """One arm's scores on the study's metric.

    Attributes:
      record: the arm in study.json.
      seeds: the seeds that it has run, in the protocol's order.
      scores: one for each of them. None where it is not finite; chance for a diverged seed's accuracy.
      run: its final run, if the built-in trainer scored it.
    """

    record: ArmRecord
    seeds: list[int]
    scores: list[float | None]
    run: RunOutcome | None = None

    @property
    def trained(self) -> list[EndedSeed]:
        """The trainer's record of each of its seeds. It is empty without a run."""
        return [self.run.seeds[seed] for seed in self.seeds] if self.run else []


def _incomplete(where: object, fault: str) -> InputError:
    return InputError(f"{where} is incomplete ({fault}); repeat the study's command to mend it")


def _trainer_score(folder: epath.Path, run: RunOutcome, seed: int, metric: str) -> float | None:
    if seed not in run.seeds:
        raise _incomplete(folder, f"seed {seed} has no result")
    summary = run.seeds[seed].summary
    if summary["status"] == "diverged":  # leaving it out would reward an arm for being unstable
        if metric == "loss":
            return None
        guesses = 5 if metric == "top5_accuracy" else 1
        return min(1.0, guesses / len(run.description["preprocessing"]["class_names"]))

    score = summary.get(f"test_{metric}")
    if isinstance(score, int | float):
        return score
    if metric == "loss":
        return None
    raise InputError(
        f"seed {seed} of {folder} was stored without its {metric}; "
        "choose another metric, or run the study into a new folder"
    )


def _read_trained(folder: epath.Path, arm: ArmRecord, seeds: list[int], metric: str) -> ArmScores:
    if metric not in _TRAINER_METRICS:
        raise InputError(f"the trainer has no metric {metric!r}. {suggestion(metric, _TRAINER_METRICS)}")
    run_folder = folder / str(arm["run"])
    try:
        run = read_outcome(run_folder)
    except InputError:
        raise
    except (OSError, KeyError, ValueError) as error:
        raise _incomplete(run_folder, repr(error)) from error
    return ArmScores(arm, seeds, [_trainer_score(run_folder, run, seed, metric) for seed in seeds], run)


def _read_inline(folder: epath.Path, arm: ArmRecord, seeds: list[int], metric: str) -> ArmScores:
    metrics_by_seed = {entry["seed"]: entry["metrics"] for entry in arm.get("scores", [])}
    scores = []
    for seed in seeds:
        if metric not in metrics_by_seed.get(seed, {}):
            raise _incomplete(folder, f"seed {seed} of {arm['name']!r} has no {metric!r}")
        score = metrics_by_seed[seed][metric]
        scores.append(score if is_finite_number(score) else None)
    return ArmScores(arm, seeds, scores)


def read_scores(folder: epath.Path, record: StudyRecord) -> dict[str, ArmScores]:
    """Reads the scores of every arm that the record lists.

    Args:
      folder: the study's folder.
      record: its study.json.

    Returns:
      Each arm's scores, by name.

    Raises:
      InputError: if a seed that the record counts has no result.
    """
    protocol = record["protocol"]
    read = _read_trained if record["scored_by"] == "trainer" else _read_inline
    arms = {}
    for arm in record["arms"]:
        seeds = protocol["seeds"][: arm["seeds_run"]]
        arms[arm["name"]] = read(folder, arm, seeds, protocol["metric"])
    return arms


def own_scores(protocol: Protocol, arms: dict[str, ArmScores]) -> dict[str, list[float | None]]:
    """The scores of every arm that has run or is to be compared, with None for one that is not finite."""
    scores = {name: arm.scores for name, arm in arms.items()}
    for pair in protocol["comparisons"]:
        scores.setdefault(pair["candidate"], [])
        scores.setdefault(pair["reference"], [])
    return scores


def count_scores(record: StudyRecord, arms: dict[str, ArmScores]) -> dict[str, np.ndarray]:
    """The numbers that are compared: the worst score seen stands in for one that is not finite.

    Args:
      record: the study's record.
      arms: from `read_scores`.

    Returns:
      Scores for every arm that has run or is to be compared. One that has not run has none.
    """
    protocol = record["protocol"]
    return counted_scores(own_scores(protocol, arms), protocol["looks"], protocol["direction"])
