"""The built-in trainer as a study's objective. The seeds of one point and one split are one run."""

import gc
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
import psutil
from etils import epath

from jaxgate._io import signals
from jaxgate._io.locking import when_free
from jaxgate._io.storage import digest, find_files, write_json
from jaxgate._kernels import build
from jaxgate._types import Json
from jaxgate.config import Config, DataConfig, ProbeConfig
from jaxgate.config.code import CONSENT, Watched, change_warnings
from jaxgate.config.components import no_effect
from jaxgate.config.references import attach, resolve
from jaxgate.config.tables import differences
from jaxgate.data import Dataset, load_dataset, notes
from jaxgate.data.summary import summarise, validation_warnings
from jaxgate.devices import hosts, runtime
from jaxgate.errors import InputError, RunError, TrialError
from jaxgate.report.record import Setup, TrialResult
from jaxgate.runs.claims import (
    RunIdentity,
    check_claim,
    describe_environment,
    keeps_muon_off_dense,
    training_fingerprints,
    without_dense,
)
from jaxgate.runs.reading import is_run, read_description
from jaxgate.runs.shapes import Epoch
from jaxgate.runs.trials import read_setup, read_trials
from jaxgate.study.grids import Point
from jaxgate.study.jobs import WORKER_VARIABLE, Job, Packed
from jaxgate.study.objective import Batch, Needs, Objective, Place, Result, Split
from jaxgate.study.plan import Arm
from jaxgate.study.progress import StudyProgress
from jaxgate.study.workers import core_count
from jaxgate.training import pretrained, sizes
from jaxgate.training.loop import Unwatched, Watcher
from jaxgate.training.preparing import PreparedRun, prepare_run
from jaxgate.training.run import train_prepared
from jaxgate.training.study_cost import estimate_needs

log = logging.getLogger(__name__)

_AUGMENTATION = ("crop_padding", "flip", "alternate_flips", "augment", "augment_options")
# What a script may have set that changes a result. A worker takes them over.
_JAX_OPTIONS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)


@dataclass
class _Datasets:
    """Loads each distinct data config once in each process. What the readers say is kept, to be said once."""

    trained_on: list[str]  # the fingerprints of the training images that the study's stored runs have
    guesses: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    loaded: dict[DataConfig, Dataset] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return _Datasets, (self.trained_on,)

    def prepare(self, config: Config, split: Split) -> PreparedRun:
        data, plain = config.data, DataConfig()
        key = data.model_copy(
            update={key: getattr(plain, key) for key in _AUGMENTATION}
            | {"mix_ratio": float(data.mix_ratio > 0)}
        )
        if key not in self.loaded:
            with notes.held_back() as said:
                self.loaded[key] = load_dataset(data, self.trained_on)
            self.guesses += said.guesses
            self.warnings += said.warnings
        # Tuning is handed data that has no test split, so it cannot read one.
        run = prepare_run(config, self.loaded[key] if split == "test" else self.loaded[key].without_test())
        sizes.check_length(run)
        return run


@dataclass
class _Display:
    """Tells a study's display how far a run in this process has come."""

    progress: StudyProgress
    trials: int
    steps_per_trial: int

    def laid_out(self, description: str) -> None:
        self.progress.say_once(description)

    def stepped(self, steps_left: int, seconds_per_step: float) -> None:
        self.progress.note_part(
            self.trials - steps_left / self.steps_per_trial, seconds_per_step * self.steps_per_trial
        )

    def epoch_done(self, epoch: Epoch) -> None:
        """The study's display shows no epochs."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Unwatched, ()


def _what_counts(environment: Json) -> dict[str, str]:
    return {name: version for name, version in environment["versions"].items() if name != "python"} | {
        "device": environment["device"]
    }


@dataclass(frozen=True)
class _Training:
    """Some seeds of one run, which any process can train."""

    label: str
    identity: RunIdentity  # as the study's process sees it
    split: Split
    study: epath.Path
    run: str
    accept_code_change: bool
    datasets: Packed[_Datasets]
    watched: Watched
    watcher: Watcher
    jax_options: dict[str, Json]
    earlier_environment: dict[str, str] | None

    def __call__(self) -> None:
        if os.environ.get(WORKER_VARIABLE):  # the process is jaxgate's own, so it may be tuned
            runtime.keep_freed_memory()
            runtime.cache_compilations()
            gc.set_threshold(50_000)  # tracing makes many objects, and few of them are garbage
        for name, value in self.jax_options.items():
            if getattr(jax.config, name) != value:
                jax.config.update(name, value)
        self.watched.refuse_changes()
        hosts.on_primary(self._check_environment)
        run = self.datasets.get().prepare(self.identity.config, self.split)
        if changes := differences(self.identity.inputs, run.identity.inputs):
            raise InputError(f"the data has changed while the study was running: {'; '.join(changes)}")
        run = replace(run, identity=replace(run.identity, code=self.identity.code))
        try:
            sizes.check_memory(run)
        except InputError as error:
            raise TrialError(f"{error}, in the trial {self.label}") from error
        try:
            with ExitStack() as stack:
                if isinstance(
                    self.watcher, Unwatched
                ):  # a worker of a killed study may still be busy with it
                    stack.enter_context(when_free(self.study / self.run / "locks"))
                train_prepared(run, self.study / self.run, self.watcher, self.accept_code_change)
        except Exception as error:
            if isinstance(error, InputError | RunError | OSError) or jax.process_count() > 1:
                raise
            raise TrialError(
                f"training raised {type(error).__name__}: {error} in the trial {self.label}"
            ) from error

    def _check_environment(self) -> None:
        """The first job notes its libraries and its kind of device, and every other must have the same."""
        file, own = self.study / "records" / "environment.json", _what_counts(describe_environment())
        if not file.exists():
            with when_free(self.study / "records" / "locks"):
                if not file.exists():
                    write_json(file, self.earlier_environment or own)
        if changes := differences(json.loads(file.read_text()), own):
            if not self.accept_code_change:
                raise InputError(
                    f"the study's trials would not all run alike: {'; '.join(changes)}. Choose another "
                    f"--out, or if that cannot affect the results, {CONSENT} goes on and the report warns "
                    "of it"
                )
            with when_free(self.study / "records" / "locks"):
                write_json(file, own)


def _checkpoints(run: epath.Path) -> list[str]:
    return sorted(map(str, find_files(run, "seeds/*/*/manifest.json")))


class TrainerObjective(Objective):
    """Scores a study's arms by training them."""

    may_drift = False  # until `check` finds a part of the user's

    @cached_property
    def _datasets(self) -> Packed[_Datasets]:
        trained_on = self.on_primary(
            lambda: [each for run in self._earlier_runs for each in training_fingerprints(run)]
        )
        return Packed(_Datasets(trained_on), "the data")

    @cached_property
    def _earlier_runs(self) -> list[epath.Path]:
        """One for each arm that had begun before this command."""
        files = sorted(find_files(self.folder, "arms/*/final*/run.json")) + sorted(
            find_files(self.folder, "arms/*/tuning/*/run.json")
        )
        return list(
            {file.relative_to(self.folder).parts[1]: file.parent for file in reversed(files)}.values()
        )

    @cached_property
    def _watched(self) -> Watched:
        return Watched(self.plan.file.trial.watch, (), ignore=self.folder)

    @property
    def _uses_these_devices(self) -> bool:
        return self.plan.executor == "local" and self.plan.file.workers in (None, 1, "auto")

    def _prepare(self, batch: Batch) -> PreparedRun:
        config = batch.arm.config(batch.values, batch.seeds)
        is_of_a_release = "defaults" in self.plan.protocol  # then all its arms go on under one Muon
        if is_of_a_release and self.on_primary(
            lambda: any(keeps_muon_off_dense(run, config) for run in self._earlier_runs)
        ):
            config = without_dense(config)
        if batch.split == "validation":
            config = config.model_copy(update={"probes": ProbeConfig()})
        try:
            run = self._datasets.get().prepare(pretrained.inherit(config), batch.split)
            if self._uses_these_devices:
                run.check_devices()
                if not self.plan.is_tuned:  # or else a point that does not fit ranks last
                    sizes.check_memory(run)
        except InputError as error:
            raise InputError(f"arm {batch.arm.name!r}: {error}") from error
        return replace(run, identity=replace(run.identity, code=run.identity.code | self._watched.code()))

    def _check_folder(self, batch: Batch, run: PreparedRun) -> None:
        check_claim(self.folder / batch.run, run.identity, self.accept_code_change)
        self._ended(batch)

    def _ended(self, batch: Batch) -> list[int]:
        return [result["seed"] for result in self._read(batch)] if is_run(self.folder / batch.run) else []  # type: ignore[misc]

    def _read(self, batch: Batch) -> list[TrialResult]:
        return read_trials(self.folder, batch.run, batch.seeds, batch.split, self.plan.file.metric)

    def check(self) -> list[str]:
        """Warns of faults in the data, of settings that have no effect, and of arms that are the same."""
        runs: dict[str, list[PreparedRun]] = {arm.name: [] for arm in self.plan.arms}
        for batch in self.first_batches():
            run = self._prepare(batch)
            self.on_primary(partial(self._check_folder, batch, run))
            self.may_drift |= bool(run.identity.code)
            runs[batch.arm.name] += [run] * (batch.split == "test")

        datasets = self._datasets.get()
        summaries = [summarise(dataset, config.source) for config, dataset in datasets.loaded.items()]
        for text in dict.fromkeys([*datasets.guesses, *summaries]):
            log.info("%s", text)
        for warning in dict.fromkeys(
            each for data in datasets.loaded.values() for each in validation_warnings(data)
        ):
            log.warning("Warning: %s", warning)

        warnings = list(datasets.warnings)
        used = {
            name: {key for run in own for key in run.given_keys if key not in run.unused_keys}
            for name, own in runs.items()
        }
        for arm in self.plan.arms:
            for key in sorted({key for run in runs[arm.name] for key in run.unused_keys} - used[arm.name]):
                if any(f"{own}.".startswith(f"{key}.") for own in arm.own_keys):
                    warnings.append(f"{arm.name}: {no_effect(key)}")
                elif not any(key in keys for keys in used.values()):  # it may be meant for some arms only
                    warnings.append(no_effect(key))
        same = self.same_arms(lambda arm: digest(sorted(run.effect for run in runs[arm.name])))
        return [*dict.fromkeys(warnings), *same]

    def place(self) -> Place:
        """On a CPU, one seed for each core is the fastest. Any other devices are used from this process."""
        executor, workers = self.plan.executor, self.plan.file.workers
        if not self._uses_these_devices:
            return Place(executor, None if workers == "auto" else workers)
        if (
            workers == 1
            or (workers is None and self.may_drift and self.plan.command is None)  # it may share variables
            or jax.default_backend() != "cpu"
            or jax.device_count() > 1
        ):
            return Place("here", 1)
        each_needs = psutil.Process().memory_info().rss + 2**30
        count = min(core_count(), len(self.plan.arms), psutil.virtual_memory().available // each_needs)
        return Place("local", count, alone_here=True) if count > 1 else Place("here", 1)

    def allows(self, arm: Arm, values: Point) -> bool:
        with suppress(InputError):
            return bool(self._prepare(Batch(arm, values, self.plan.tuning_seeds[:1], "validation")))
        return False

    @contextmanager
    def holding_the_folder(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.place().executor == "here":
                stack.enter_context(signals.deferred())
            stack.enter_context(hosts.primary_holds(self.folder))
            yield

    @staticmethod
    def on_primary(action: Callable[[], Result]) -> Result:
        return hosts.on_primary(action)

    @cached_property
    def _earlier_environment(self) -> dict[str, str] | None:
        runs = self._earlier_runs
        return _what_counts(read_description(runs[0])["environments"][-1]) if runs else None

    def jobs(self, batch: Batch) -> dict[tuple[int, ...], Job]:
        folder, ended = self.folder / batch.run, self.on_primary(partial(self._ended, batch))
        run = self._prepare(batch)
        if len(ended) == len(batch.seeds):  # this checks the run and mends its files
            train_prepared(run, folder, Unwatched(), self.accept_code_change)
            return {}
        self.on_primary(partial(check_claim, folder, run.identity, self.accept_code_change))
        left = tuple(seed for seed in batch.seeds if seed not in ended)
        # Seeds that would take turns anyway are jobs of their own, so that they can run in blocks.
        takes_turns = (
            self.plan.executor == "local" and jax.default_backend() == "cpu" and run.layout.lanes == 1
        )
        if takes_turns and run.identity.config.train.fast_paths:
            build.begin()
        groups: Sequence[tuple[int, ...]] = [(seed,) for seed in left] if takes_turns else [left]
        jobs = {}
        for seeds in groups:
            config = _with_its_objects(run.identity).model_copy(
                update={"seeds": seeds if takes_turns else batch.seeds}
            )
            training = _Training(
                batch.label(seeds),
                replace(run.identity, config=config),
                batch.split,
                self.folder,
                batch.run,
                self.accept_code_change,
                self._datasets,
                self._watched,
                _Display(self.progress, len(seeds), run.program.total_steps),
                {name: getattr(jax.config, name) for name in _JAX_OPTIONS},
                self.on_primary(lambda: self._earlier_environment),
            )
            key = digest([batch.run, config.model_dump(mode="json")])
            jobs[seeds] = Job(
                training.label, training, key, len(seeds), run=batch.run, saved=partial(_checkpoints, folder)
            )
        return jobs

    def results(self, batch: Batch, returned: dict[int, Json]) -> list[TrialResult]:
        if len(results := self._read(batch)) < len(batch.seeds):
            raise RunError(f"a result in {self.folder / batch.run} is missing or damaged; repeat the command")
        return results

    def setup(self, batch: Batch) -> Setup:
        return read_setup(self.folder / batch.run, batch.values)

    def changes(self, batch: Batch) -> list[str]:
        folder = self.folder / batch.run
        return change_warnings(read_description(folder)) if is_run(folder) else []

    def measure(self) -> Needs:
        runs = []
        for (
            arm
        ) in self.plan.arms:  # the first point of its grid stands in for the one that tuning will choose
            tuning = [
                batch for batch in self.first_batches() if batch.arm is arm and batch.split == "validation"
            ]
            runs.append(
                list(map(self._prepare, [*tuning, Batch(arm, arm.trials[0], self.plan.file.seeds, "test")]))
            )
        executor, workers, _ = self.place()
        return estimate_needs(runs, (workers or 1) if executor == "local" else 1)


def _with_its_objects(identity: RunIdentity) -> Config:
    """The config, in which each name of a part of the user's carries that part, as this process holds it."""
    config = identity.config
    for section, _, key in (name.partition(".") for name in identity.code):
        table: Json = getattr(config, section, None)
        if isinstance(name := getattr(table, key, None), str):
            config = config.model_copy(
                update={section: table.model_copy(update={key: attach(name, resolve(name))})}
            )
    return config
