"""The built-in trainer as a study's objective. A task is a run, so its seeds train side by side."""

import logging
import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from etils import epath

from jaxgate._io import signals
from jaxgate._io.locking import when_free
from jaxgate._io.storage import digest
from jaxgate._types import Json
from jaxgate.config import Config, DataConfig, ProbeConfig
from jaxgate.config.code import Code, refuse_edits_since_the_start
from jaxgate.config.components import no_effect
from jaxgate.data import Dataset, load_dataset, notes
from jaxgate.data.summary import summarise, validation_warnings
from jaxgate.devices import hosts, runtime
from jaxgate.errors import InputError
from jaxgate.runs.claims import check_claim
from jaxgate.runs.reading import read_ended_seeds
from jaxgate.runs.records import EndedSeed
from jaxgate.runs.studies import TuningTrial
from jaxgate.study.arms import Arm
from jaxgate.study.grids import Point
from jaxgate.study.objective import Result, Split, Task, TrialJob, first_tasks, same_arms
from jaxgate.study.own_objective import CALLS_FILE
from jaxgate.study.plan import Plan
from jaxgate.training import pretrained, sizes
from jaxgate.training.preparing import PreparedRun, prepare_run
from jaxgate.training.progress import Unwatched, Watcher
from jaxgate.training.run import train_prepared

log = logging.getLogger(__name__)

_NO_AUGMENTATION: dict[str, object] = {
    "crop_padding": 0,
    "flip": False,
    "alternate_flips": False,
    "augment": None,
    "augment_options": {},
}


class _Datasets:
    """Loads each distinct data config once. What the readers say is kept, so that it too is said once."""

    def __init__(self) -> None:
        self.guesses: list[str] = []
        self.warnings: list[str] = []
        self._loaded: dict[DataConfig, Dataset] = {}

    def prepare(self, config: Config, split: Split) -> PreparedRun:
        data = config.data
        key = data.model_copy(update={**_NO_AUGMENTATION, "mix_ratio": float(data.mix_ratio > 0)})
        if key not in self._loaded:
            with notes.held_back() as said:
                self._loaded[key] = load_dataset(data)
            self.guesses += said.guesses
            self.warnings += said.warnings
        dataset = self._loaded[key]
        # Tuning is handed data that has no test split, so it cannot read one.
        run = prepare_run(config, dataset if split == "test" else dataset.without_test())
        sizes.check_length(run)
        return run

    def announce(self) -> None:
        """Logs the readers' guesses, a summary of each dataset that differs, and any very small split."""
        summaries = [summarise(dataset, config.source) for config, dataset in self._loaded.items()]
        for text in dict.fromkeys([*self.guesses, *summaries]):
            log.info("%s", text)
        small = [warning for dataset in self._loaded.values() for warning in validation_warnings(dataset)]
        for warning in dict.fromkeys(small):
            log.warning("Warning: %s", warning)


@dataclass(frozen=True)
class _RunHere:
    """A task's run, as a job for the study's own process."""

    label: str
    trials: int
    run: PreparedRun
    folder: epath.Path
    watcher: Watcher
    accept_code_change: bool

    def __call__(self) -> None:
        train_prepared(self.run, self.folder, self.watcher, self.accept_code_change)


@dataclass(frozen=True)
class _RunElsewhere:
    """A task's run, as a job for a worker, which loads the data and builds the program for itself."""

    label: str
    trials: int
    config: Config
    split: Split
    code: Code
    folder: epath.Path
    accept_code_change: bool

    def __call__(self) -> None:
        if os.environ.get("JAXGATE_WORKER"):  # the process is jaxgate's own, so it may be tuned
            runtime.keep_freed_memory()
            runtime.cache_compilations()
        run = _Datasets().prepare(self.config, self.split)
        sizes.check_memory(run)
        refuse_edits_since_the_start(self.code, run.identity.code)
        run = replace(run, identity=replace(run.identity, code=self.code))
        # A worker of a killed study may still be busy with this very run.
        with when_free(self.folder / "locks"):
            train_prepared(run, self.folder, Unwatched(), self.accept_code_change)


def _is_within(key: str, others: tuple[str, ...]) -> bool:
    """Whether `key` is one of `others`, or the table that holds one."""
    return any(other == key or other.startswith(f"{key}.") for other in others)


class TrainerObjective:
    """Scores a study's arms by training them.

    Args:
      plan: the study.
      folder: its folder.
      accept_code_change: whether to go on although a part of the user's has been edited.
      watch: makes the watcher of a run in this process, from its trials and the steps of one.
    """

    def __init__(
        self,
        plan: Plan,
        folder: epath.Path,
        accept_code_change: bool = False,
        watch: Callable[[int, int], Watcher] = lambda trials, steps: Unwatched(),
    ) -> None:
        self._plan = plan
        self._folder = folder
        self._accept_code_change = accept_code_change
        self._watch = watch
        self._datasets = _Datasets()

    def prepare(self, task: Task) -> PreparedRun:
        """The task's run, checked against its data."""
        config = task.arm.config(task.values, task.seeds)
        if task.split == "validation":
            config = config.model_copy(update={"probes": ProbeConfig()})
        try:
            run = self._datasets.prepare(pretrained.inherit(config), task.split)
            if self._plan.runs_in_this_process:
                run.check_devices()
                sizes.check_memory(run)
        except InputError as error:
            raise InputError(f"arm {task.arm.name!r}: {error}") from error
        return run

    def _ended(self, task: Task) -> dict[int, EndedSeed]:
        batch_size = task.arm.config(task.values, task.seeds).train.batch_size
        return read_ended_seeds(self._folder / task.run, task.seeds, batch_size)

    def _check_folder(self, task: Task, run: PreparedRun) -> None:
        folder, metric = self._folder / task.run, self._plan.file.metric
        if (folder / CALLS_FILE).exists():
            raise InputError(f"{folder} holds the trials of an objective; choose another --out")
        check_claim(folder, run.identity, self._accept_code_change)
        if metric in ("top5_accuracy", "balanced_accuracy"):  # format 1 has neither
            summaries: list[Json] = [ended.summary for ended in self._ended(task).values()]
            if any(s["status"] == "finished" and s.get(f"{task.split}_{metric}") is None for s in summaries):
                raise InputError(f"{folder} was stored without its {metric}; choose another --out")

    def check(self) -> list[str]:
        for task in first_tasks(self._plan):
            self.on_primary(partial(self._check_folder, task, self.prepare(task)))
        return self.warnings()

    def warnings(self) -> list[str]:
        """Names faults in the data, settings that have no effect, and arms that come to the same thing.

        Every arm's data has then been loaded, so this also logs its summary.
        """
        unused: dict[str, set[str]] = {}  # by arm, the keys that no point of its grid uses
        used: dict[str, set[str]] = {}
        identities = {}
        for arm in self._plan.arms:
            runs = [self.prepare(Task(arm, values, self._plan.file.seeds, "test")) for values in arm.trials]
            used[arm.name] = {key for run in runs for key in run.given_keys if key not in run.unused_keys}
            unused[arm.name] = {key for run in runs for key in run.unused_keys} - used[arm.name]
            identities[arm.name] = digest(sorted(run.effect for run in runs))

        self._datasets.announce()
        warnings = list(self._datasets.warnings)
        used_by_any = set().union(*used.values())
        for arm in self._plan.arms:
            for key in sorted(unused[arm.name]):
                if _is_within(key, arm.own_keys):
                    warnings.append(f"{arm.name}: {no_effect(key)}")
                elif key not in used_by_any:  # a shared setting may be meant for some of the arms only
                    warnings.append(no_effect(key))
        return [*dict.fromkeys(warnings), *same_arms(self._plan.arms, lambda arm: identities[arm.name])]

    def allows(self, arm: Arm, values: Point) -> bool:
        try:
            self.prepare(Task(arm, values, self._plan.tuning_seeds, "validation"))
        except InputError:
            return False
        return True

    @contextmanager
    def holding_the_folder(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._plan.runs_in_this_process:
                stack.enter_context(signals.deferred())
            stack.enter_context(hosts.primary_holds(self._folder))
            yield

    def on_primary(self, action: Callable[[], Result]) -> Result:
        return hosts.on_primary(action)

    def jobs(self, task: Task) -> list[TrialJob]:
        run, folder, accept = self.prepare(task), self._folder / task.run, self._accept_code_change
        left = len(task.seeds) - self.on_primary(lambda: len(self._ended(task)))
        if not left:  # this trains nothing, but it checks the run and mends its files
            train_prepared(run, folder, Unwatched(), accept)
            return []
        if self._plan.runs_in_this_process:
            watcher = self._watch(left, run.program.total_steps)
            return [_RunHere(task.label, left, run, folder, watcher, accept)]
        identity = run.identity
        return [_RunElsewhere(task.label, left, identity.config, task.split, identity.code, folder, accept)]

    def tuning_result(self, task: Task) -> TuningTrial:
        """A diverged seed scores an accuracy of 0, and leaves the point with no loss."""
        summaries: list[Json] = [ended.summary for ended in self._ended(task).values()]
        diverged = sum(summary["status"] == "diverged" for summary in summaries)

        def mean(metric: str) -> float:
            return statistics.mean(summary.get(f"validation_{metric}") or 0.0 for summary in summaries)

        metric, loss = self._plan.file.metric, None if diverged else mean("loss")
        score = loss if metric == "loss" else mean(metric)
        return TuningTrial(
            values=task.values, score=score, diverged=diverged, accuracy=mean("accuracy"), loss=loss
        )

    def test_scores(self, task: Task) -> None:
        return None

    def finish(self) -> list[str]:
        return []
