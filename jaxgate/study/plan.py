"""Reads a study into a plan, and refuses one that would not be a fair trial."""

import json
import shlex
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from jaxgate.config import Config
from jaxgate.config.files import ConfigSource, load_document
from jaxgate.config.references import as_option
from jaxgate.config.tables import Overrides, Table, flatten, parse_override
from jaxgate.config.validation import known_keys, validate
from jaxgate.errors import InputError, suggestion
from jaxgate.runs.studies import Direction, Pair, Protocol
from jaxgate.stats import StoppingRule
from jaxgate.study.arms import Arm, comparisons_of, read_arms, split_table
from jaxgate.study.engines.shares import automatic_workers
from jaxgate.study.grids import read_grid
from jaxgate.study.schema import MAX_RUNS, StudyFile, TuningFile

FIRST_TUNING_SEED = 1_000_000
TRAINER_METRICS: dict[str, Direction] = {
    "accuracy": "maximize",
    "loss": "minimize",
    "top5_accuracy": "maximize",
    "balanced_accuracy": "maximize",
}
_DEFINE_THE_TEST_SPLIT = ("source", "test_fraction", "test_limit", "split_seed")
_DEFINE_THE_SPLITS = (*_DEFINE_THE_TEST_SPLIT, "validation_fraction", "train_limit")

StudySource = ConfigSource


@dataclass(frozen=True)
class Plan:
    """A study that has been read and checked.

    Attributes:
      name: for the report.
      file: the study's own keys.
      arms: what it compares.
      document: the whole study as tables, with its overrides.
      command: the command line that runs it, if it came from a file.
      given_executor: an executor that was given from Python.
    """

    name: str
    file: StudyFile
    arms: list[Arm]
    document: Table
    command: str | None
    given_executor: Executor | None = None

    @property
    def tuning(self) -> TuningFile:
        """The keys under `tuning`, or their defaults."""
        return self.file.tuning or TuningFile()

    @property
    def tuning_seeds(self) -> tuple[int, ...]:
        """The seeds that tuning uses. No final run has any of them."""
        return tuple(range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + self.tuning.seeds))

    @property
    def scored_by(self) -> Literal["trainer", "objective"]:
        """Whether the built-in trainer runs the trials, or a function of the user's."""
        return "trainer" if self.file.objective is None else "objective"

    @property
    def is_tuned(self) -> bool:
        """Whether the arms have more than one point to choose from."""
        return len(self.arms[0].trials) > 1

    @cached_property
    def rule(self) -> StoppingRule:
        """When the study looks at its test scores, and how it judges them."""
        direction = self.file.direction or TRAINER_METRICS.get(self.file.metric, "maximize")
        return StoppingRule(len(self.file.seeds), self.file.max_seeds, self.file.margin, direction)

    @property
    def final_seeds(self) -> tuple[int, ...]:
        """Every seed that the study may run: `seeds`, and then the numbers after the largest of them."""
        first_round = self.file.seeds
        next_seed = max(first_round) + 1
        return (*first_round, *range(next_seed, next_seed + self.rule.looks[-1] - len(first_round)))

    @cached_property
    def comparisons(self) -> list[Pair]:
        """Who faces whom."""
        return comparisons_of(self.arms)

    @property
    def protocol(self) -> Protocol:
        """All that decides the verdicts, apart from the scores."""
        tuning = {}
        if any(arm.grid for arm in self.arms):
            tuning = self.tuning.model_dump(exclude={"grid"})
            tuning["grids"] = {arm.name: arm.grid for arm in self.arms}
        return Protocol(
            metric=self.file.metric,
            direction=self.rule.direction,
            margin=self.file.margin,
            seeds=list(self.final_seeds),
            looks=list(self.rule.looks),
            comparisons=self.comparisons,
            tuning=json.loads(json.dumps(tuning)),  # as it will read once it is stored
        )

    @cached_property
    def workers(self) -> int | None:
        """How many trials run at once. None leaves that to the executor."""
        if self.file.workers != "auto":
            return self.file.workers
        if self.given_executor is not None or self.file.executor != "local":
            return None
        return automatic_workers(len(self.arms))

    @property
    def runs_in_this_process(self) -> bool:
        """Whether the trials run here, one after another."""
        return self.given_executor is None and self.file.executor == "local" and (self.workers or 1) == 1


def _check_equal_budgets(plan: Plan) -> None:
    budgets = {arm.name: len(arm.trials) for arm in plan.arms}
    if len(set(budgets.values())) > 1:
        fewest = min(budgets.values())
        remedy = f"Set tuning.trials={fewest}" if fewest > 1 else "Give each arm a grid"
        raise InputError(f"every arm must get the same number of tuning trials; got {budgets}. {remedy}")
    if sum(budgets.values()) > MAX_RUNS or len(budgets) < len(plan.arms):
        raise InputError(f"a study needs arms with different names, and at most {MAX_RUNS:,} trials in all")
    if plan.tuning.trials == 1:
        raise InputError("tuning.trials must be at least 2, or there is nothing to choose between")
    if set(plan.final_seeds) & set(plan.tuning_seeds):
        raise InputError(f"seeds from {FIRST_TUNING_SEED} on are for tuning; final runs need fresh ones")


def _check_metric(file: StudyFile) -> None:
    if file.objective is not None:
        if file.direction is None and file.metric not in TRAINER_METRICS:
            raise InputError(f'is a higher {file.metric!r} better? Set direction to "maximize" or "minimize"')
        return
    if file.metric not in TRAINER_METRICS:
        raise InputError(
            f"the trainer has no metric {file.metric!r}. {suggestion(file.metric, TRAINER_METRICS)}"
        )
    if file.direction not in (None, TRAINER_METRICS[file.metric]):
        raise InputError(f"the trainer's {file.metric} needs direction = {TRAINER_METRICS[file.metric]!r}")
    if file.metric != "loss" and file.margin >= 1:
        raise InputError(
            f"margin is a share, so half a point is 0.005; it must be less than 1 (got {file.margin})"
        )


def _check_same_data(plan: Plan) -> None:
    """The built-in trainer's arms must be tuned on one validation split, and scored on one test split."""
    data = {}
    for arm in plan.arms:
        configs = [arm.config(values, plan.file.seeds) for values in arm.trials]
        data[arm.name] = configs[0].data
        for key in _DEFINE_THE_SPLITS:
            if f"data.{key}" in arm.grid:
                raise InputError(f"data.{key} cannot be tuned: trials must share one validation split")
        if plan.is_tuned and not data[arm.name].validation_fraction:
            raise InputError("tuning needs a validation split: set data.validation_fraction above 0")
    for pair in plan.comparisons:
        candidate, reference = pair["candidate"], pair["reference"]
        for key in _DEFINE_THE_TEST_SPLIT:
            if getattr(data[candidate], key) != getattr(data[reference], key):
                raise InputError(
                    f"arms {candidate!r} and {reference!r} differ in data.{key}, so they cannot be paired"
                )


def _check_overrides_matter(plan: Plan, typed_overrides: list[str]) -> None:
    varied = {key: "tuning.grid" for arm in plan.arms for key in arm.grid}
    varied |= dict.fromkeys(read_grid(plan.file.sweep, "sweep"), "sweep")
    for key, _ in map(parse_override, typed_overrides):
        if key in varied:
            raise InputError(
                f"the study varies {key}, so that override would do nothing; set {varied[key]}.{key}=[...]"
            )


def _as_typed(overrides: Mapping[str, object]) -> list[str]:
    return [f"{key}={json.dumps(value, default=str)}" for key, value in flatten(overrides).items()]


def load_study(source: StudySource, overrides: Overrides = ()) -> Plan:
    """Reads a study and checks that it is a fair trial. It loads no data, and imports no code of the user's.

    Args:
      source: a TOML or JSON file, a bundled name, or the study itself as a mapping.
      overrides: `["seeds=10"]` as on the command line, or `{"seeds": 10}`.

    Returns:
      The plan, which `run_study` and `dry_run` take.

    Raises:
      InputError: for an unknown key, a value out of range, or arms that are not treated alike.

    >>> [arm.name for arm in load_study("cifar10_small").arms]
    ['bn', 'iebn', 'quotient', 'cbam']
    """
    if isinstance(overrides, Mapping):
        typed_overrides = _as_typed(overrides)
    else:
        typed_overrides = overrides = list(overrides)
    document = load_document(source, overrides)
    if "arms" not in document:
        raise InputError("this config has no [arms], so it is one run: use 'jaxgate train'")
    given_executor = document.pop("executor") if isinstance(document.get("executor"), Executor) else None
    objective = document.get("objective")
    if objective is not None:  # then every setting is an option, and may be an object
        document = as_option(document) | {"objective": objective}
    shared, own_keys = split_table(document, StudyFile, any_keys=objective is not None)
    file = validate(StudyFile, own_keys, also_known=known_keys(Config) if objective is None else [])

    name, command = "study", None
    if not isinstance(source, Mapping):
        name = Path(source).stem
        command = shlex.join(["jaxgate", "study", str(source), *typed_overrides])
    plan = Plan(file.name or name, file, read_arms(file, shared), document, command, given_executor)
    _check_overrides_matter(plan, typed_overrides)
    _check_metric(file)
    _check_equal_budgets(plan)
    if objective is None:
        _check_same_data(plan)
    return plan
