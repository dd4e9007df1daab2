"""A function or a command as the objective. Each call is a trial, and its result is stored at once."""

import difflib
import json
import math
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import cast

from jaxgate._io.locking import when_free
from jaxgate._io.machine import visible_gpus
from jaxgate._io.storage import Damaged, digest, is_remote, read_checked, write_checked
from jaxgate._types import Json
from jaxgate.config import code as codes
from jaxgate.config.references import resolve, resolve_option
from jaxgate.config.tables import Table, differences, flatten, merge
from jaxgate.errors import InputError, RunError, TrialError
from jaxgate.report.methods import code as as_code
from jaxgate.report.record import Setup, TrialResult
from jaxgate.study.commands import OUTPUT_FILES, Command
from jaxgate.study.jobs import Job, Packed
from jaxgate.study.objective import Batch, Objective, Place, Split
from jaxgate.study.schema import ArmFile
from jaxgate.study.workers import core_count

CALLS_FILE = "calls.json"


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


class _FleetingTrial(Trial):
    """Of a study that keeps nothing. Folders cost more than a simulated trial, so it waits to be asked."""

    def __getattribute__(self, name: str) -> object:
        value = super().__getattribute__(name)
        if name == "folder":
            value.mkdir(parents=True, exist_ok=True)
        return value


def _as_result(returned: Json, label: str) -> Table:
    """One number is stored as "score", and serves whatever the metric is called. A dict is as "metrics"."""

    def as_score(value: Json) -> float | None:
        if isinstance(value, str | bytes):
            raise TypeError("text is not a score")
        return float(value) if math.isfinite(float(value)) else None

    if isinstance(returned, Mapping):
        metrics = {}
        for name, value in flatten(returned).items():
            with suppress(TypeError, ValueError, RuntimeError, OverflowError):  # it is no number
                metrics[name] = None if value is None else as_score(value)
        return {"metrics": metrics}
    try:
        return {"score": as_score(returned)}
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise InputError(
            f"the objective must return a number, or a dict of them; for {label} it returned {returned!r:.80}"
        ) from None


def _metrics_in(result: Table, needed: list[str], label: str, file: Path) -> dict[str, float | None]:
    """`needed` has the study's metric, and then those of its guards, which a failed run may lack."""
    metrics = result.get("metrics", {needed[0]: result.get("score")})
    for name in needed if metrics.get(needed[0]) is not None else needed[:1]:
        if name not in metrics:
            raise InputError(
                f"for {label}, the objective gave no number called {name!r}, only {sorted(metrics)}. Name "
                f"one of those as the metric or the guard, or delete {file} to call it again"
            )
    return metrics


def _result_file(run: Path, seed: int) -> Path:
    return run / "records" / f"{seed}.json"


def _read_result(run: Path, seed: int) -> Table | None:
    """None if the call has not finished. A result that is damaged is made again."""
    with suppress(FileNotFoundError, Damaged):
        return read_checked(_result_file(run, seed))
    return None


def _finished_seeds(run: Path) -> list[int]:
    return sorted(int(path.stem) for path in run.glob("records/*.json") if path.stem.isdigit())


def _last_saves(folder: Path) -> list[int]:
    with suppress(FileNotFoundError):
        return [path.stat().st_mtime_ns for path in folder.rglob("*") if path.name not in OUTPUT_FILES]
    return []


@dataclass(frozen=True)
class _Call:
    """One call of the objective, which any process can make."""

    label: str
    function: Packed[Callable[[Trial], Json]]
    trial: Trial
    needed: list[str]
    watched: codes.Watched
    stored_settings: Table | None  # None if nothing is kept

    def __call__(self) -> Table:
        if self.stored_settings is None:
            return self._call()
        run, seed = self.trial.folder.parent, self.trial.seed
        with when_free(run / "locks" / str(seed)):  # a killed study's worker may still be busy with this call
            if (result := _read_result(run, seed)) is None:
                self._check_settings()
                self.trial.folder.mkdir(exist_ok=True)
                result = self._call()
                self._check_settings()
                write_checked(_result_file(run, seed), result)
        _metrics_in(result, self.needed, self.label, _result_file(run, seed))  # a wrong name stops it at once
        return result

    def _check_settings(self) -> None:
        if read_checked(self.trial.folder.parent / CALLS_FILE)["settings"] != self.stored_settings:
            raise InputError(f"the study has gone on with other settings than those of {self.label}")

    def _call(self) -> Table:
        function = self.function.get()
        try:
            returned = function(self.trial)
        except (Exception, SystemExit) as error:
            what = (
                str(error)
                if isinstance(error, ChildProcessError)
                else f"the objective raised {type(error).__name__}: {error}"
            )
            raise TrialError(f"{what} in the trial {self.label}") from error
        finally:
            self.watched.refuse_changes()
        return _as_result(returned, self.label)


class Calls(Objective):
    """Scores a study's arms with the user's function or command."""

    @cached_property
    def _function(self) -> Callable[[Trial], Json]:
        named = self.plan.file.objective
        function = Command(named, self.plan.file.metric) if isinstance(named, list) else resolve(named or "")
        if not callable(function):
            raise InputError(f"objective: {named!r} is not callable")
        return function

    @cached_property
    def _packed(self) -> Packed[Callable[[Trial], Json]]:
        return Packed(self._function, "the objective")

    @cached_property
    def _own_code(self) -> codes.Fingerprint:
        return codes.fingerprint(getattr(self._function, "words", self._function))

    @cached_property
    def _named_files(self) -> set[str]:
        """Those that are there at the start. One that an earlier trial has written is none of its inputs."""
        found, written = set(), set()
        for batch in self.first_batches() if isinstance(self._function, Command) else ():
            names = set(cast(Command, self._function).named_files(self._settings(batch)))
            found |= names
            with suppress(FileNotFoundError, Damaged):
                written |= names - read_checked(self.folder / batch.run / CALLS_FILE).get("files", {}).keys()
        return found - written

    @cached_property
    def _watched(self) -> codes.Watched:
        return codes.Watched(self.plan.file.trial.watch, self._named_files, ignore=self.folder)

    @staticmethod
    def _settings(batch: Batch) -> Table:
        return flatten(merge(batch.arm.settings, batch.values))

    def _code(self, settings: Table) -> codes.Code:
        code = {"objective": self._own_code}
        for key, value in settings.items():
            if not isinstance(given := resolve_option(value), str | int | float | None):
                code[f"setting {key}"] = codes.fingerprint(given)
        unnamed = self._named_files.copy()
        if isinstance(self._function, Command):
            unnamed -= set(self._function.named_files(settings))
        return code | self._watched.code(without=unnamed)

    def _checked(self, batch: Batch) -> Json:
        """What the batch's folder says about the calls in it, if any has finished and they may be pooled."""
        run = Path(self.folder, batch.run)
        if (run / "run.json").exists():
            raise InputError(f"{run} holds a run of the built-in trainer; choose another --out")
        if not _finished_seeds(run):
            return {}
        try:
            stored: Json = read_checked(run / CALLS_FILE)
        except (FileNotFoundError, Damaged):
            raise InputError(
                f"{run / CALLS_FILE} is missing or damaged, so the results beside it cannot be trusted. "
                "Restore it, or delete that folder to run its trials again"
            ) from None
        settings = self._settings(batch)
        if changes := differences(stored["settings"], json.loads(json.dumps(settings))):
            raise InputError(
                f"{run} holds trials with other settings: {'; '.join(changes)}. Choose another --out"
            )
        if not self.accept_code_change:
            codes.refuse_changes(self.folder / batch.run, stored, self._code(settings))
        self.results(batch, {}, only_finished=True)
        return stored

    def check(self) -> list[str]:
        if is_remote(self.folder):
            raise InputError("a study with an objective needs a local --out, since each trial gets a folder")
        warnings = self._function.check(self.plan) if isinstance(self._function, Command) else []
        self._watched.refuse_changes()  # takes the hashes, and refuses a pattern that matches nothing
        for batch in self.first_batches() if self.keeps else ():
            self._checked(batch)

        # Settings may have any name, so a mistyped key of the study would pass for one.
        meant = {
            name: name for name in (*ArmFile.model_fields.keys() - {"range"}, "max_seeds", "seeds", "guards")
        }
        meant |= {
            "widen": "tuning.widen",
            "timeout": "trial.timeout",
            "minimize": "direction",
            "maximize": "direction",
        }
        for key in dict.fromkeys(key for arm in self.plan.arms for key in arm.settings):
            for close in difflib.get_close_matches(key.lower(), meant, n=1, cutoff=0.82):
                warnings.append(
                    f"{key} is handed to the objective as a setting. Did you mean the key {meant[close]}?"
                )

        def identity(arm: Json) -> str:
            points = (resolve_option(flatten(merge(arm.settings, values))) for values in arm.trials)
            return digest(sorted(map(codes.describe, points)))

        return [*warnings, *self.same_arms(identity)]

    def place(self) -> Place:
        executor, workers = self.plan.executor, self.plan.file.workers
        if workers == "auto":
            workers = (len(visible_gpus()) or core_count()) if executor == "local" else None
        must_be_endable = self.plan.file.trial.timeout or isinstance(self._function, Command)
        return Place(
            "here" if executor == "local" and workers in (None, 1) and not must_be_endable else executor,
            workers,
        )

    def _claim(self, batch: Batch) -> Table:
        """Describes the calls in their folder. Returns their settings as they are stored."""
        run, stored = Path(self.folder, batch.run), self._checked(batch)
        settings = json.loads(json.dumps(self._settings(batch)))
        code = self._code(self._settings(batch))
        with suppress(FileNotFoundError, Damaged):
            cut_short: Json = read_checked(run / CALLS_FILE)
            edited = codes.changes_in(cut_short, code) and not self.accept_code_change
            if not stored and (cut_short["settings"] != settings or edited):
                # Its checkpoints are of another trial. They are the user's, so they are only moved.
                os.rename(run, run.with_name(f"superseded-{run.name}-{uuid.uuid4().hex[:6]}"))
        environments, finished = stored.get("environments", []), _finished_seeds(run)
        if (environment := {"versions": self._own_code.libraries()}) not in environments and set(
            batch.seeds
        ) - {*finished}:
            environments = [*environments, environment]
        described = {
            "objective": self.plan.file.objective,
            "settings": settings,
            "environments": environments,
        }
        write_checked(
            run / CALLS_FILE,
            described | dict(codes.record_code(self.folder / batch.run, stored, code, finished)),
        )
        return settings

    def jobs(self, batch: Batch) -> dict[tuple[int, ...], Job]:
        run = Path(self.folder, batch.run)
        jobs: dict[tuple[int, ...], Job] = {}
        stored_settings = self._claim(batch) if self.keeps else None
        for seed in batch.seeds:
            if not self.keeps or _read_result(run, seed) is None:
                settings = {key: resolve_option(value) for key, value in self._settings(batch).items()}
                folder, label = run / f"seed_{seed}", batch.label([seed])
                trial = (Trial if self.keeps else _FleetingTrial)(settings, seed, batch.split, folder)
                call = _Call(label, self._packed, trial, self._needed(batch), self._watched, stored_settings)
                key, saved = digest([batch.run, seed, stored_settings]), partial(_last_saves, folder)
                jobs[seed,] = Job(label, call, key, timeout=self.plan.file.trial.timeout, saved=saved)
        return jobs

    def _needed(self, batch: Batch) -> list[str]:
        return [self.plan.file.metric, *(self.plan.file.guards if batch.split == "test" else ())]

    def results(
        self, batch: Batch, returned: dict[int, Json], only_finished: bool = False
    ) -> list[TrialResult]:
        run, results = Path(self.folder, batch.run), []
        for seed in batch.seeds:
            if result := returned.get(seed) or _read_result(run, seed):
                metrics = _metrics_in(
                    result, self._needed(batch), batch.label([seed]), _result_file(run, seed)
                )
                results.append(TrialResult(seed=seed, metrics=metrics))
            elif not only_finished:
                raise RunError(f"{_result_file(run, seed)} is missing or damaged; repeat the command")
        return results

    def changes(self, batch: Batch) -> list[str]:
        return codes.change_warnings(cast(Json, read_checked(self.folder / batch.run / CALLS_FILE)))

    def setup(self, batch: Batch) -> Setup:
        named = self.plan.file.objective
        source = (
            f"one run of the command {as_code(' '.join(named))}"
            if isinstance(named, list)
            else f"one call of the function {as_code(named)}"
        )
        settings = {key: value for key, value in self._settings(batch).items() if key not in batch.values}
        stored: Json = read_checked(self.folder / batch.run / CALLS_FILE) if self.keeps else {}
        return Setup(
            settings=settings,
            facts={"Training": [f"Each score came from {source}"]},
            environments=stored.get("environments", []),
            warnings=codes.change_warnings(stored),
        )
