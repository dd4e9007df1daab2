"""Measures how often `run_study` and `judge_scores` are wrong, on scores whose truth is known.

python -m benchmarks.error_rates [--studies N] [--real ACCURACIES.csv] [SCENE ...]

All sizes are in points. The real accuracies are those of 2,000 runs of hiverge/cifar10-speedrun.
"""

import argparse
import csv
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from jaxgate.report import StudyResults
from jaxgate.study import Trial, judge_scores, run_study

RATES = (0.025, 0.05, 0.1, 0.2, 0.4)
GAIN, MARGIN, SD = 0.4, 0.2, 0.19
LOOKS = {"seeds": 6, "max_seeds": 30, "margin": MARGIN / 100}
Noise = Callable[[random.Random], float]  # of mean 0 and standard deviation 1


def normal(source: random.Random) -> float:
    return source.gauss()


@dataclass(frozen=True)
class Tuned:
    """A tuned study of arms that are equally good at their best rates.

    Attributes:
      lost: the points that each of the five rates loses. Past an edge, each step loses as the last one did.
      validation_sd: the noise of a tuning trial. That of a test trial is SD.
      scales: by arm, the baseline first, what its noise is multiplied by.
      candidates_lose: their own curve, if it is not the baseline's.
    """

    lost: Sequence[float]
    validation_sd: float
    scales: Sequence[float] = (1, 1)
    candidates_lose: Sequence[float] | None = None
    looks: int = 5
    is_real: bool = False

    def __call__(self, number: int, gain: float, noise: Noise) -> tuple[StudyResults, float]:
        """Runs one study. Returns its results, and the trials that an arm took."""
        calls = []

        def objective(trial: Trial) -> float:
            arm, step = trial.settings["arm"], round(math.log2(trial.settings["rate"] / RATES[0]))
            calls.append(arm)
            curve, nearest = (self.candidates_lose if arm else None) or self.lost, min(max(step, 0), 4)
            inner = 1 if step < 0 else 3
            lost = curve[nearest] + abs(step - nearest) * abs(curve[nearest] - curve[inner])
            sd = (SD if trial.split == "test" else self.validation_sd) * self.scales[arm]
            draw = (noise if self.is_real else normal)(random.Random(f"{number} {arm} {step} {trial.seed}"))
            return (88 + gain * (arm > 0) - lost + sd * draw) / 100

        arms = {f"arm{arm}": {"arm": arm} for arm in range(len(self.scales))}
        study = {"objective": objective, "arms": arms, "tuning.grid.rate": list(RATES), **LOOKS}
        study |= {"seeds": 30 // self.looks}
        return run_study(study, None), len(calls) / len(arms)


def untuned(number: int, gain: float, noise: Noise) -> tuple[StudyResults, float]:
    def objective(trial: Trial) -> float:
        arm = trial.settings["arm"]
        return (88 + gain * (arm > 0) + SD * normal(random.Random(f"{number} {arm} {trial.seed}"))) / 100

    results = run_study(
        {"objective": objective, "arms": {f"arm{arm}": {"arm": arm} for arm in range(4)}, **LOOKS}, None
    )
    return results, statistics.mean(arm["seeds_run"] for arm in results["arms"])


def unpaired(number: int, gain: float, noise: Noise, runs: tuple[int, int]) -> tuple[StudyResults, float]:
    """The candidate's noise is three times the baseline's."""
    source = random.Random(number)
    old, new = (
        [88 + mean + sd * normal(source) for _ in range(count)]
        for mean, sd, count in zip((0, gain), (SD, 3 * SD), runs, strict=True)
    )
    return judge_scores({"old": old, "new": new}, "old", MARGIN), statistics.mean(runs)


def tasks(number: int, gain: float, noise: Noise, shared: float = 0) -> tuple[StudyResults, float]:
    """Three tasks with unequal noise, on which the candidate gains 0.5, loses 0.5 and ties.

    `shared` is the correlation of a seed's luck between the tasks.
    """

    def objective(trial: Trial) -> float:
        arm, task = trial.settings["arm"], trial.settings["task"]
        draw = math.sqrt(1 - shared) * normal(random.Random(f"{number} {arm} {task} {trial.seed}"))
        draw += math.sqrt(shared) * normal(random.Random(f"{number} {arm} {trial.seed}"))
        return (88 + arm * (gain + (0.5, -0.5, 0)[task]) + (0.5, 1, 3)[task] * SD * draw) / 100

    study = {"objective": objective, "arms": {"old": {"arm": 0}, "new": {"arm": 1}}, "tasks.task": [0, 1, 2]}
    results = run_study(study | LOOKS, None)
    return results, statistics.mean(arm["seeds_run"] for arm in results["arms"])


def guards(number: int, gain: float, noise: Noise) -> tuple[StudyResults, float]:
    """Two guarded metrics lie exactly at their limits, so any verdict on either is false."""

    def objective(trial: Trial) -> dict[str, float]:
        arm = trial.settings["arm"]
        source = random.Random(f"{number} {arm} {trial.seed}")
        latency, recall = 10 + 2 * arm + normal(source), 0.9 - 0.01 * arm + 0.004 * normal(source)
        return {"accuracy": (88 + arm + SD * normal(source)) / 100, "latency": latency, "recall": recall}

    study = {"objective": objective, "arms": {"old": {"arm": 0}, "new": {"arm": 1}}}
    results = run_study(study | LOOKS | {"guards": {"latency": 2, "recall": -0.01}}, None)
    (row,) = results["comparisons"]
    row["verdict"] = (
        "inconclusive" if all(each["verdict"] == "inconclusive" for each in row["guards"]) else "better"
    )
    return results, results["arms"][0]["seeds_run"]


SKEWED, GENTLE = (2.6, 1.1, 0.3, 0, 0.8), Tuned((0.8, 0.25, 0, 0.25, 0.8), SD)
SCENES = {
    "noisy": Tuned(SKEWED, 0.63),
    "skewed": Tuned(SKEWED, 0.30),
    "gentle": GENTLE,
    "near": Tuned((0.4, 0.12, 0, 0.12, 0.4), SD),
    "flat": Tuned((0, 0, 0, 0, 0), SD),
    "steep": Tuned((6, 2, 0, 2, 6), SD),
    "three_candidates": replace(GENTLE, scales=(1, 1, 1, 1)),
    "unequal_variances": replace(GENTLE, scales=(2, 0.5)),
    "unequal_curves": Tuned(SKEWED, 0.63, candidates_lose=(6, 2, 0, 2, 6)),
    "real_noise": replace(GENTLE, is_real=True),
    "one_look": replace(GENTLE, looks=1),
    "untuned": untuned,
    "unpaired_few_noisy": partial(unpaired, runs=(20, 5)),
    "unpaired_many_noisy": partial(unpaired, runs=(5, 20)),
    "tasks": tasks,
    "correlated_tasks": partial(tasks, shared=0.5),
    "guards": guards,
}


def measure(scene: str, gain: float, studies: int, noise: Noise = normal) -> dict[str, float]:
    """The share of studies with any "better" or "worse", that of each verdict, and an arm's trials."""
    words, trials = [], []
    for number in range(studies):
        results, taken = SCENES[scene](number, gain, noise)
        words.append([row["verdict"] for row in results["comparisons"] if row["task"] is None])
        trials.append(taken)
    shares = {
        word: statistics.mean(own.count(word) / len(own) for own in words)
        for word in ("better", "equivalent")
    }
    differs = statistics.mean(bool({"better", "worse"} & set(own)) for own in words)
    return shares | {"differs": differs, "trials": statistics.mean(trials)}


def real_noise(path: str) -> Noise:
    with open(path, newline="") as file:
        scores = [float(row["accuracy"]) for row in csv.DictReader(file)]
    mean, sd = statistics.mean(scores), statistics.stdev(scores)
    return lambda source: (source.choice(scores) - mean) / sd


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", default=list(SCENES))
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument(
        "--real", help="a CSV file with a column 'accuracy'. Without it, real_noise is left out"
    )
    arguments = parser.parse_args()
    noise = real_noise(arguments.real) if arguments.real else normal
    print(
        f"| Scene | False verdicts | Equivalent | Gains of {GAIN} found | Trials an arm "
        "|\n|---|---|---|---|---|"
    )
    for name in arguments.scenes:
        if name != "real_noise" or arguments.real:
            same = measure(name, 0, arguments.studies, noise)
            row = f"| `{name}` | {same['differs']:.1%} | {same['equivalent']:.0%} |"
            if name != "guards":
                better = measure(name, GAIN, arguments.studies, noise)
                row += f" {better['better']:.1%} | {better['trials']:.1f} |"
            print(row, flush=True)
