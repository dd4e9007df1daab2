"""From a study's stored records to its results."""

from typing import cast

import numpy as np
from etils import epath

from jaxgate._io.storage import RESULTS_FORMAT, Location, as_path
from jaxgate._types import Json
from jaxgate.errors import InputError
from jaxgate.report.comparisons import compare_arms
from jaxgate.report.notes import find_warnings
from jaxgate.report.protocol import first_verdicts, protocol_changes
from jaxgate.report.scores import ArmScores, count_scores, read_scores
from jaxgate.report.shapes import ArmResult, SeedResult, StudyResults
from jaxgate.report.training import default_target, summarise_cost, summarise_probes
from jaxgate.runs.studies import StudyRecord, read_study
from jaxgate.stats import mean_interval

Record = dict[str, Json]  # a released name; `StudyResults` and its parts now say what each record holds


def _seed_results(arm: ArmScores, counted: np.ndarray) -> list[SeedResult]:
    metrics_by_seed = {entry["seed"]: entry["metrics"] for entry in arm.record.get("scores", [])}
    results = []
    for seed, own_score, counted_score in zip(arm.seeds, arm.scores, counted, strict=True):
        details: Record
        if arm.run:
            details = {key: value for key, value in arm.run.seeds[seed].summary.items() if key != "noise"}
        else:
            status = "diverged" if own_score is None else "finished"
            details = {"seed": seed, "status": status, "metrics": metrics_by_seed[seed]}
        details["score"] = None if np.isnan(counted_score) else float(counted_score)
        details["replaced"] = own_score is None or details["status"] == "diverged"
        results.append(cast(SeedResult, details))
    return results


def _arm_result(arm: ArmScores, counted: np.ndarray, metric: str, target: float | None) -> ArmResult:
    seeds = _seed_results(arm, counted)
    mean, spread = None, None
    if np.isfinite(counted).any():
        mean, spread, _ = mean_interval(counted)
    return ArmResult(
        name=arm.record["name"],
        role=arm.record["role"],
        against=arm.record["against"],
        run=arm.record["run"],
        trials=arm.record["trials"],
        chosen=arm.record["chosen"],
        seeds_run=len(seeds),
        seeds=seeds,
        mean=mean,
        spread=spread,
        diverged=[seed["seed"] for seed in seeds if seed["status"] == "diverged"],
        **summarise_cost(arm, target),
        **summarise_probes(arm, metric),
    )


def analyse_record(folder: Location, record: StudyRecord) -> StudyResults:
    """Works out a study's results, and writes nothing.

    Args:
      folder: the study's folder, which holds the runs that the record names.
      record: the study so far. It need not have been stored.

    Returns:
      What results.json would hold.

    Raises:
      InputError: if no arm has finished, or a seed that the record counts has no result.
    """
    root = as_path(folder)
    if not record["arms"]:
        raise InputError(f"no arm of {root} has finished yet; repeat the study's command")
    arms = read_scores(root, record)
    counted = count_scores(record, arms)
    protocol = record["protocol"]
    changes = protocol_changes(record)
    target = record["target_accuracy"]
    if target is None:
        target = default_target(list(arms.values()))

    return StudyResults(
        format=RESULTS_FORMAT,
        name=record["name"],
        description=record["description"],
        scored_by=record["scored_by"],
        seeds=record["seeds"],
        margin=protocol["margin"],
        target_accuracy=target,
        tuning_seeds=record["tuning_seeds"],
        command=record["command"],
        config=record["config"],
        complete=record["complete"],
        protocol=protocol,
        registrations=record["registrations"],
        exploratory=bool(changes),
        protocol_changes=changes,
        first_verdicts=first_verdicts(record),
        arms=[_arm_result(arm, counted[name], protocol["metric"], target) for name, arm in arms.items()],
        comparisons=compare_arms(root, record, arms, counted),
        warnings=find_warnings(record, list(arms.values())),
    )


def analyse(root: epath.Path) -> StudyResults:
    """Works out a stored study's results, and writes nothing.

    Args:
      root: the study's folder.

    Returns:
      What results.json would hold.

    Raises:
      InputError: if the folder is not a study, or its records are incomplete.
    """
    return analyse_record(root, read_study(root))
