"""What trials may hold beyond their scores: curves, cost, and a prediction for each test example."""

import io
import statistics
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import cast

import numpy as np
from etils import epath

from jaxgate._types import Json
from jaxgate.report.record import ArmRecord, TrialResult
from jaxgate.report.results import ClassResult, Summary
from jaxgate.stats import Outcome, compare, holm, mean_interval, seeds_and_examples_interval
from jaxgate.stats.paired import ALPHA

CURVES = {
    "curves": ("metric", "epoch"),
    "gates": ("metric", "epoch"),
    "gates_by_layer": ("metric", "layer"),
    "noise": ("metric", "batch_size"),
    "noise_by_layer": ("metric", "batch_size", "layer"),
}
"""By figure, what each row of a trial's curves holds before its value. The last is the horizontal axis."""

_DEFAULT_TARGET = 0.9  # of the first baseline's validation accuracy

Predictions = dict[str, np.ndarray]  # "labels", "predicted", "in_top5" and "losses"


def summarise_curves(arm: ArmRecord, figure: str) -> list[Summary]:
    """The mean over seeds at each place."""
    samples = defaultdict(list)
    for trial in arm["scores"]:
        for *place, value in trial.get("curves", {}).get(figure, ()):
            samples[tuple(place)].append(value)
    summaries = []
    for named, values in samples.items():
        mean, _, half_width = mean_interval(values)
        low, high = (None, None) if half_width is None else (mean - half_width, mean + half_width)
        summaries.append(dict(zip(CURVES[figure], named, strict=True), mean=mean, low=low, high=high))
    return cast(list[Summary], summaries)


def default_target(arms: list[ArmRecord]) -> float | None:
    """The validation accuracy that arms are timed to, where the study names none."""
    baseline = next((arm for arm in arms if arm["role"] == "baseline"), arms[0])
    reached = [trial.get("details", {}).get("validation_accuracy") for trial in baseline["scores"]]
    return round(_DEFAULT_TARGET * statistics.mean(filter(None, reached)), 3) if any(reached) else None


def summarise_cost(arm: ArmRecord, target: float | None) -> dict[str, Json]:
    """An arm's size and speed, as medians over its seeds."""

    def median(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return statistics.median(known) if known else None

    setup, costs, arrivals = arm["setup"], [trial["cost"] for trial in arm["scores"] if "cost" in trial], []
    for cost in costs if target is not None else ():
        arrivals += [seconds for seconds, accuracy in cost["progress"] if (accuracy or 0) >= (target or 0)][
            :1
        ]
    return {
        "parameters": setup.get("parameters"),
        "images_per_second": median([cost["images_per_second"] or None for cost in costs]),
        "seeds_reaching_target": len(arrivals) if costs else None,
        "seconds_to_target": median(arrivals),
        "environment": next(reversed(setup.get("environments", [])), None),
        "examples": setup.get("examples", {}),
    }


def _read_predictions(folder: epath.Path, trial: TrialResult) -> Predictions | None:
    try:
        with np.load(io.BytesIO((folder / trial["predictions"]).read_bytes())) as arrays:
            return {name: arrays[name] for name in ("labels", "predicted", "in_top5", "losses")}
    except (FileNotFoundError, KeyError, EOFError, ValueError, zipfile.BadZipFile, zlib.error):
        return None


def _paired_predictions(
    folder: epath.Path, candidate: ArmRecord, reference: ArmRecord, seeds: int
) -> Iterator[tuple[Predictions, Predictions]]:
    """Of the seeds in which both arms kept them, for the same examples. One seed is in memory at a time."""
    labels = None
    for trials in zip(candidate["scores"][:seeds], reference["scores"][:seeds], strict=False):
        if all("predictions" in trial for trial in trials):
            ours, theirs = (_read_predictions(folder, trial) for trial in trials)
            if ours and theirs:
                labels = ours["labels"] if labels is None else labels
                if np.array_equal(ours["labels"], labels) and np.array_equal(theirs["labels"], labels):
                    yield ours, theirs


def compare_classes(
    folder: epath.Path, candidate: ArmRecord, reference: ArmRecord, seeds: int
) -> list[ClassResult]:
    """A paired t test of the accuracy on each class that has test examples, with Holm's correction."""
    accuracies = []
    for both in _paired_predictions(folder, candidate, reference, seeds):
        labels, class_of, sizes = np.unique(both[0]["labels"], return_inverse=True, return_counts=True)
        accuracies.append(
            [np.bincount(class_of, each["predicted"] == each["labels"]) / sizes for each in both]
        )
    if not accuracies:
        return []
    tests = [compare(theirs, ours) for ours, theirs in np.transpose(accuracies, (2, 1, 0))]
    return [
        ClassResult(
            name=candidate["setup"]["class_names"][label],
            examples=int(size),
            seeds=test.seeds,
            mean=test.mean,
            low=test.low,
            high=test.high,
            p_holm=p_holm,
            differs=p_holm is not None and p_holm < ALPHA,
        )
        for label, size, test, p_holm in zip(
            labels, sizes, tests, holm([t.p_value for t in tests]), strict=True
        )
    ]


def interval_over_examples(
    folder: epath.Path, candidate: ArmRecord, reference: ArmRecord, metric: str, outcome: Outcome
) -> tuple[float, float] | None:
    """Widens a comparison's interval to cover the choice of test examples. It needs every seed's."""

    def by_example(each: Predictions) -> np.ndarray:
        named = {"loss": each["losses"], "top5_accuracy": each["in_top5"]}
        return named.get(metric, each["predicted"] == each["labels"]).astype(float)

    def differences() -> Iterator[np.ndarray]:
        paired = _paired_predictions(folder, candidate, reference, outcome.seeds)
        return (by_example(ours) - by_example(theirs) for ours, theirs in paired)

    plain = outcome.comparison
    if plain is None or plain.high is None or outcome.low is None or outcome.high is None:
        return None
    if sum(np.isfinite(row).all() for row in differences()) < outcome.seeds:
        return None
    classes = next(_paired_predictions(folder, candidate, reference, outcome.seeds))[0]["labels"]
    interval = seeds_and_examples_interval(differences(), classes if metric == "balanced_accuracy" else None)
    if interval is None:
        return None
    # The verdict's interval is wider than a plain 95% one, and each end of this one is widened to match.
    low, high = (
        plain.mean + (end - plain.mean) * max(1, abs(own - plain.mean) / (plain.high - plain.mean))
        for end, own in zip(interval, (outcome.low, outcome.high), strict=True)
    )
    return low, high
