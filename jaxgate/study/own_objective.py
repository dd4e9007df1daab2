"""A study of any function, in any framework. Each call is a trial, and its result is stored at once."""

import json
import math
import statistics
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, SupportsFloat, cast

from etils import epath

from jaxgate._io.locking import sole_writer, when_free
from jaxgate._io.storage import (
    Damaged,
    digest,
    find_files,
    is_remote,
    read_checked,
    write_checked,
    write_file,
)
from jaxgate._types import Json
from jaxgate.config.code import (
    Code,
    CodeRecord,
    describe_changes,
    fingerprint,
    record_code,
    refuse_changes,
    refuse_edits_since_the_start,
)
from jaxgate.config.references import resolve, resolve_option
from jaxgate.config.tables import Table, differences, flatten, merge
from jaxgate.errors import InputError, RunError
from jaxgate.runs.reading import is_run
from jaxgate.runs.studies import SeedScores, TuningTrial
from jaxgate.study.arms import Arm, likely_slips
from jaxgate.study.grids import Point
from jaxgate.study.objective import Result, Split, Task, TrialJob, first_tasks, same_arms
from jaxgate.study.plan import Plan

CALLS_FILE = "calls.json"
_FAILURE_FILE = "failure.txt"

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Trial:
    """What an objective is called with.

    Attributes:
      settings: the arm's settings and its tuned values, by dotted key.
      seed: decides all the randomness of this call. Arms that share a seed are compared with each other.
      split: the data to score on: "validation" during tuning, and "test" for the verdicts.
      folder: this call's own, for checkpoints or logs. A call that was cut short gets the same one again.
    """

    settings: dict[str, Json]
    seed: int
    split: Split
    folder: Path


class ObjectiveFunction(Protocol):
    """What a study's `objective` names."""

    def __call__(self, trial: Trial, /) -> SupportsFloat | Mapping[str, SupportsFloat]:
        """Trains and scores once. Returns the score, or several by name."""


def _as_score(value: object) -> float | None:
    """A plain number, or None if it is not finite. Raises TypeError for what is no number."""
    if isinstance(value, str | bytes):
        raise TypeError("text is not a score")
    score = float(value)  # type: ignore[arg-type]
    return score if math.isfinite(score) else None


def _as_result(returned: object, label: str) -> dict[str, Json]:
    """One number is stored as "score", and serves whatever the metric is called. A dict is as "metrics"."""
    if isinstance(returned, Mapping):
        metrics = {}
        for name, value in returned.items():
            with suppress(TypeError, ValueError, RuntimeError):  # entries that are no numbers are not kept
                metrics[str(name)] = None if value is None else _as_score(value)
        return {"metrics": metrics}
    try:
        return {"score": _as_score(returned)}
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"the objective must return a number, or a dict of them; for {label} it returned {returned!r:.80}"
        ) from None


def _metrics_in(result: dict[str, Json], metric: str, label: str, file: epath.Path) -> Metrics:
    metrics = result.get("metrics", {metric: result.get("score")})
    if metric not in metrics:
        raise InputError(
            f"for {label}, the objective returned no number called {metric!r}, only {sorted(metrics)}. Set "
            f"metric to one of those, or delete {file} to call it again"
        )
    return metrics


def _result_file(run_folder: epath.Path, seed: int) -> epath.Path:
    return run_folder / "records" / f"{seed}.json"


def _finished_seeds(run_folder: epath.Path) -> list[int]:
    return sorted(int(path.stem) for path in find_files(run_folder, "records/*.json") if path.stem.isdigit())


def _read_result(run_folder: epath.Path, seed: int) -> dict[str, Json] | None:
    """None if the call has not finished. A result that is damaged is made again."""
    try:
        return read_checked(_result_file(run_folder, seed))
    except (FileNotFoundError, Damaged):
        return None


@dataclass(frozen=True)
class _Call:
    """One call of the objective, as a job that any process can run."""

    label: str
    function: ObjectiveFunction
    code: Code
    trial: Trial
    metric: str
    study_folder: epath.Path
    run_folder: epath.Path
    trials: int = 1

    def __call__(self) -> None:
        # A worker of a killed study may still be busy with this very call.
        with when_free(self.run_folder / "locks" / str(self.trial.seed)):
            if _read_result(self.run_folder, self.trial.seed) is not None:
                return
            refuse_edits_since_the_start(self.code, {"objective": fingerprint(self.function, "objective")})
            try:
                self._call_and_store()
            except (InputError, RunError):
                write_file(self.study_folder / _FAILURE_FILE, f"{self.label}\n\n{traceback.format_exc()}")
                raise

    def _call_and_store(self) -> None:
        self.trial.folder.mkdir(parents=True, exist_ok=True)
        try:
            returned = self.function(self.trial)
        except (Exception, SystemExit) as error:
            raise RunError(
                f"the objective raised {type(error).__name__}: {error} in the trial {self.label}. The "
                f"traceback is in {self.study_folder / _FAILURE_FILE}. Finished trials are kept: mend the "
                "cause, and repeat the command"
            ) from error
        result, file = _as_result(returned, self.label), _result_file(self.run_folder, self.trial.seed)
        write_checked(file, result)
        _metrics_in(result, self.metric, self.label, file)  # so that a wrong name stops the study at once


class OwnObjective:
    """Scores a study's arms with the user's function.

    Args:
      plan: the study.
      folder: its folder.
      accept_code_change: whether to go on although the function has been edited.
    """

    def __init__(self, plan: Plan, folder: epath.Path, accept_code_change: bool) -> None:
        if is_remote(folder):
            raise InputError("a study with an objective needs a local --out, since each trial gets a folder")
        function = resolve(plan.file.objective or "")
        if not callable(function):
            raise InputError(f"objective: {plan.file.objective!r} is not callable")
        self._plan = plan
        self._folder = folder
        self._function: ObjectiveFunction = function
        self._code = {"objective": fingerprint(function, "objective")}
        self._warnings: list[str] = []
        # After an exception the user has been asked to mend the code, so an edit is no surprise.
        self._accept_code_change = accept_code_change or (folder / _FAILURE_FILE).exists()

    @staticmethod
    def _settings(arm: Arm, values: Point) -> Table:
        return flatten(merge(arm.settings, values))

    def _code_of(self, settings: Table) -> Code:
        code = dict(self._code)
        for key, value in settings.items():
            given = resolve_option(value)
            if not isinstance(given, str | int | float | None):
                code[f"setting {key}"] = fingerprint(given, key)
        return code

    def _stored(self, task: Task) -> dict[str, Json] | None:
        """What the task's folder says about the calls in it, if any of them has finished."""
        folder = self._folder / task.run
        if is_run(folder):
            raise InputError(f"{folder} holds a run of the built-in trainer; choose another --out")
        if not _finished_seeds(folder):
            return None
        try:
            return read_checked(folder / CALLS_FILE)
        except (FileNotFoundError, Damaged):
            raise InputError(
                f"{folder / CALLS_FILE} is missing or damaged, so the results beside it cannot be trusted. "
                "Restore it, or delete that folder to run its trials again"
            ) from None

    def _check_task(self, task: Task) -> None:
        stored, settings = self._stored(task), self._settings(task.arm, task.values)
        if stored is None:
            return
        folder = self._folder / task.run
        changes = differences(stored["settings"], json.loads(json.dumps(settings)))
        if changes:
            raise InputError(
                f"{folder} holds trials with other settings: {'; '.join(changes)}. Choose another --out"
            )
        if not self._accept_code_change:
            refuse_changes(folder, cast(CodeRecord, stored), self._code_of(settings))
        for seed in task.seeds:
            if _read_result(folder, seed) is not None:
                self._metrics(task, seed)

    def check(self) -> list[str]:
        for task in first_tasks(self._plan):
            self._check_task(task)

        def identity(arm: Arm) -> str:
            settings = [resolve_option(self._settings(arm, values)) for values in arm.trials]
            return digest(sorted(fingerprint(each, "settings").identity for each in settings))

        return [*likely_slips(self._plan.arms), *same_arms(self._plan.arms, identity)]

    def allows(self, arm: Arm, values: Point) -> bool:
        return True

    def holding_the_folder(self) -> AbstractContextManager[None]:
        return sole_writer(self._folder)

    def on_primary(self, action: Callable[[], Result]) -> Result:
        return action()

    def jobs(self, task: Task) -> list[TrialJob]:
        self._check_task(task)
        folder, settings = self._folder / task.run, self._settings(task.arm, task.values)
        stored = self._stored(task) or {}
        code = record_code(folder, cast(CodeRecord, stored), self._code_of(settings), _finished_seeds(folder))
        write_checked(
            folder / CALLS_FILE, {"objective": self._plan.file.objective, "settings": settings, **code}
        )
        for change in code["code_changes"]:
            what = describe_changes(change["changed"])
            self._warnings.append(f"{task.arm.name}: {what} since it ran seeds {change['seeds_before']}.")
        calls: list[TrialJob] = []
        for seed in task.seeds:
            if _read_result(folder, seed) is None:
                given = {key: resolve_option(value) for key, value in settings.items()}
                trial = Trial(given, seed, task.split, Path(folder, f"seed_{seed}"))
                label = f"{task.label}, seed {seed}"
                calls.append(
                    _Call(
                        label, self._function, self._code, trial, self._plan.file.metric, self._folder, folder
                    )
                )
        return calls

    def _metrics(self, task: Task, seed: int) -> Metrics:
        folder, metric = self._folder / task.run, self._plan.file.metric
        result = _read_result(folder, seed)
        if result is None:
            raise RunError(f"{_result_file(folder, seed)} is missing or damaged; repeat the command")
        return _metrics_in(result, metric, f"{task.label}, seed {seed}", _result_file(folder, seed))

    def tuning_result(self, task: Task) -> TuningTrial:
        scores = [self._metrics(task, seed)[self._plan.file.metric] for seed in task.seeds]
        finite = [score for score in scores if score is not None]
        diverged = len(scores) - len(finite)
        return TuningTrial(
            values=task.values, score=None if diverged else statistics.mean(finite), diverged=diverged
        )

    def test_scores(self, task: Task) -> list[SeedScores]:
        return [SeedScores(seed=seed, metrics=self._metrics(task, seed)) for seed in task.seeds]

    def finish(self) -> list[str]:
        (self._folder / _FAILURE_FILE).unlink(missing_ok=True)
        return list(dict.fromkeys(self._warnings))
