"""Reads a study into a plan, and refuses one that would not be a fair trial."""

import difflib
import json
import shlex
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from jaxgate._types import Json
from jaxgate.config import Config
from jaxgate.config.files import ConfigSource, load_document
from jaxgate.config.references import as_option, resolve
from jaxgate.config.tables import Overrides, Table, flatten, merge, parse_override
from jaxgate.config.validation import known_keys, validate
from jaxgate.errors import InputError, suggestion
from jaxgate.report.metrics import DEFAULT_MARGIN, direction_of, is_accuracy
from jaxgate.report.record import Pair, Protocol, Role
from jaxgate.stats import StoppingRule
from jaxgate.study.grids import Grid, Point, describe, points_of, read_grid, sample_points, spread_points
from jaxgate.study.schema import MAX_ARMS, MAX_RUNS, ArmFile, RangeFile, StudyFile, TuningFile

FIRST_TUNING_SEED = 1_000_000
_DEFAULT_WIDENINGS = 4
_KEYS_ONLY_AS_TABLES = ("tasks", "guards", "trial", "range")  # an objective may well have settings so named


class Kind(NamedTuple):
    """What scores a study. Its code is found by name, so the trial imports nothing of the trainer.

    Attributes:
      name: as the record has it.
      objective: its `Objective`.
      check: a function that refuses a `Plan` which cannot work, and that loads no data.
      settings: the schema of its settings, or None if they may have any name.
    """

    name: str
    objective: str
    check: str
    settings: type[Config] | None


_TRAINER = Kind(
    "trainer", "jaxgate.training.objective:TrainerObjective", "jaxgate.runs.trials:check_plan", Config
)
_CALLS = Kind("objective", "jaxgate.study.calls:Calls", "jaxgate.study.commands:check_plan", None)


@dataclass(frozen=True)
class Arm:
    """One of the things that a study compares.

    Attributes:
      name: its name in the file, followed by its point of the sweep, and by its task.
      role: "baseline", "candidate" or "control".
      faces: a candidate's baselines, or the candidate that a control belongs to.
      settings: nested tables: the study's shared settings, then its own, then those of the sweep and the
        task.
      grid: the lists of values that tuning tries.
      ranges: the ranges that it tries.
      trials: the points that tuning starts with. An arm that is not tuned has one.
      own_keys: the dotted keys that its own table or its tuning sets.
      swept: its point of the sweep, as text.
      task: its task's values by key, or {}.
    """

    name: str
    role: Role
    faces: tuple[str, ...]
    settings: Table
    grid: Grid
    ranges: Mapping[str, RangeFile]
    trials: list[Point]
    own_keys: tuple[str, ...]
    swept: str
    task: Point

    @property
    def against(self) -> str | None:
        """The first arm that it faces."""
        return self.faces[0] if self.faces else None

    def config(self, values: Point, seeds: tuple[int, ...]) -> Config:
        """Its settings at one point, as the config of a run."""
        try:
            return validate(Config, merge(self.settings, values) | {"seeds": seeds})
        except InputError as error:
            raise InputError(f"arm {self.name!r}: {error}") from None


@dataclass(frozen=True)
class Plan:
    """A study that has been read and checked.

    Attributes:
      name: for the report.
      kind: what scores it.
      file: the study's own keys.
      arms: what it compares.
      document: the whole study as tables, with its overrides.
      command: the command line that runs it, if it came from a file.
      executor: "local", "slurm", or one that was given from Python.
      first_protocol: that of the study which this one goes on with. Its rule and its defaults still hold.
    """

    name: str
    kind: Kind
    file: StudyFile
    arms: list[Arm]
    document: Table
    command: str | None
    executor: str | Executor
    first_protocol: Protocol | None = None

    @property
    def _defaults(self) -> Table:
        return self.first_protocol.get("defaults", {}) if self.first_protocol else {}

    @cached_property
    def tuning(self) -> TuningFile:
        """The keys under `tuning`, or their defaults."""
        given = self.file.tuning or TuningFile()
        defaults = self._defaults.get("tuning", {}).items()
        return given.model_copy(
            update={key: value for key, value in defaults if key not in given.model_fields_set}
        )

    def may_widen(self, values: list[Json]) -> bool:
        """Whether a list of the grid may grow."""
        kinds = set(map(type, values))
        return len(values) > 1 and kinds <= {int, float} and (float in kinds or self.tuning.widen is not None)

    @cached_property
    def widenings(self) -> int:
        """How many times the grids may grow."""
        if self.tuning.widen is not None or any(arm.ranges for arm in self.arms):
            return self.tuning.widen or 0
        return _DEFAULT_WIDENINGS * any(
            self.may_widen(values) for arm in self.arms for values in arm.grid.values()
        )

    @property
    def tuning_seeds(self) -> tuple[int, ...]:
        """Those that tuning may use. No test run has any of them."""
        return tuple(range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + self.tuning.seeds + self.tuning.race))

    @property
    def is_tuned(self) -> bool:
        """Whether the arms have more than one point to choose from."""
        return len(self.arms[0].trials) > 1

    @cached_property
    def rule(self) -> StoppingRule:
        """When the study looks at its test scores, and how it judges them."""
        file = self.file
        direction = file.direction or direction_of(file.metric)
        if direction is None:
            raise InputError(f'is a higher {file.metric!r} better? Set direction to "maximize" or "minimize"')
        margin = file.margin or self._defaults.get(
            "margin", DEFAULT_MARGIN if is_accuracy(file.metric) else None
        )
        step_down = self.first_protocol["step_down"] if self.first_protocol else True
        return StoppingRule(len(file.seeds), file.max_seeds, margin, direction, step_down=step_down)

    @cached_property
    def final_seeds(self) -> tuple[int, ...]:
        """Every test seed that the study may run: `seeds`, and then the numbers after the largest of them."""
        first_round, after = self.file.seeds, max(self.file.seeds) + 1
        return (*first_round, *range(after, after + self.rule.looks[-1] - len(first_round)))

    @cached_property
    def comparisons(self) -> list[Pair]:
        """Each candidate against each of its baselines, and then against each of its controls."""
        by_task: list[tuple[Pair, Point]] = []
        for arm in (arm for arm in self.arms if arm.role == "candidate"):
            controls = [other.name for other in self.arms if other.against == arm.name]
            for name in (*arm.faces, *controls):
                kind: Json = "baseline" if name in arm.faces else "control"
                by_task.append((Pair(candidate=arm.name, reference=name, kind=kind, task=None), arm.task))
        return with_overall(by_task)

    @cached_property
    def protocol(self) -> Protocol:
        """All that decides the verdicts, apart from the scores."""
        tuning: Table = {}
        if any(arm.grid or arm.ranges for arm in self.arms):
            tuning = self.tuning.model_dump(include={"seeds", "race", "trials"}) | {"widen": self.widenings}
            tuning["grids"] = {arm.name: arm.grid for arm in self.arms}
        if any(arm.ranges for arm in self.arms):
            tuning["ranges"] = {
                arm.name: {key: dict(each) for key, each in arm.ranges.items()} for arm in self.arms
            }
        protocol = Protocol(
            metric=self.file.metric,
            direction=self.rule.direction,
            margin=self.rule.margin,
            seeds=list(self.final_seeds),
            looks=list(self.rule.looks),
            comparisons=self.comparisons,
            tuning=json.loads(json.dumps(tuning)),  # as it will read once it is stored
            guards=self.file.guards,
            paired=True,
            step_down=self.rule.step_down,
        )
        if self._defaults:
            protocol["defaults"] = self._defaults
        elif self.file.margin is None:
            protocol["margin_is_default"] = True
        return protocol


def with_overall(by_task: list[tuple[Pair, Point]]) -> list[Pair]:
    """From comparisons of arms whose names end in their task: the overall ones, and then each task's."""
    overall: dict[tuple[str, str], Pair] = {}
    own = []
    for pair, task in by_task:
        arms = [pair["candidate"], pair["reference"]]
        ours, theirs = (name.removesuffix(describe(task)) for name in arms)
        whole = overall.setdefault((ours, theirs), pair | {"candidate": ours, "reference": theirs})
        if task:
            whole.setdefault("arms", []).append(arms)
            own.append(whole | {"task": ", ".join(map(str, task.values())), "arms": [arms]})
    return [*overall.values(), *own]


def check_guards(guards: Mapping[str, float]) -> None:
    """The sign of a limit says which way it guards."""
    for metric, limit in guards.items():
        if not 0 < abs(limit) < float("inf"):
            raise InputError(f"the guard on {metric} needs a limit above 0 for a rise, or below 0 for a fall")


def _split_table(table: Table, schema: type[StudyFile | ArmFile], kind: Kind) -> tuple[Table, Table]:
    """The settings, and the keys of `schema`. At the top, a key very like one of those is a slip."""
    fields = schema.model_fields.keys() - _KEYS_ONLY_AS_TABLES

    def is_setting(key: str) -> bool:
        if kind.settings is not None:
            return key in kind.settings.model_fields.keys() - {"description", "seeds"}
        if key in _KEYS_ONLY_AS_TABLES:
            return key not in schema.model_fields or not isinstance(table[key], Mapping | None)
        return (
            key not in fields
            if schema is ArmFile
            else not difflib.get_close_matches(key, fields, cutoff=0.88)
        )

    settings = {key: value for key, value in table.items() if is_setting(key)}
    return settings, {key: value for key, value in table.items() if key not in settings}


def _places(entries: dict[str, ArmFile], left_out: set[str]) -> dict[str, tuple[Role, list[str]]]:
    """Each arm's role, and a candidate's baselines or a control's candidate. A sole one needs no naming."""
    roles: dict[str, Role] = {
        name: entry.role or ("control" if entry.control_of else "candidate")
        for name, entry in entries.items()
    }
    if "baseline" not in roles.values():
        first_name, first = next(iter(entries.items()))
        if first.role or first.control_of:
            raise InputError('a study needs an arm with role = "baseline"')
        roles[first_name] = "baseline"
    places = {}
    for name, entry in entries.items():
        role, faces = roles[name], []
        if (entry.control_of and role != "control") or (entry.baseline and role != "candidate"):
            raise InputError(
                f"arm {name!r} is a {role}: control_of is for controls, and baseline for candidates"
            )
        key, wanted = ("control_of", "candidate") if role == "control" else ("baseline", "baseline")
        choices = [other for other in roles if roles[other] == wanted]
        if role != "baseline":
            named = getattr(entry, key) or (choices[0] if len(choices) == 1 else "")
            faces = [named] if isinstance(named, str) else list(dict.fromkeys(named))
            faces = [other for other in faces if other not in left_out] or faces
        for other in faces:
            if other not in choices:
                hint = suggestion(other, choices) if choices else "The study has none."
                raise InputError(f"arm {name!r}: {key} must name a {wanted}; got {other!r}. {hint}")
        places[name] = role, faces
    return places


def _read_arms(file: StudyFile, shared: Table, kind: Kind, beside: Path) -> list[Arm]:
    """The arms of `only`, once for each point of the sweep and each task."""
    known, tuning = known_keys(kind.settings) if kind.settings else [], file.tuning or TuningFile()
    for name in file.only or ():
        if name not in file.arms:
            raise InputError(f"only: there is no arm {name!r}. {suggestion(name, file.arms)}")
    tables = {name: table for name, table in file.arms.items() if not file.only or name in file.only}
    sweep, tasks = read_grid(file.sweep, "sweep"), read_grid(file.tasks, "tasks")
    if len(tables) * len(points_of(sweep)) * len(points_of(tasks)) > MAX_ARMS:
        raise InputError(f"with its sweep and its tasks, a study may have at most {MAX_ARMS:,} arms")
    split = {name: _split_table(table, ArmFile, kind) for name, table in tables.items()}
    entries = {name: validate(ArmFile, keys, f"arms.{name}.", known) for name, (_, keys) in split.items()}
    places = _places(entries, left_out=file.arms.keys() - tables)

    searches = {}
    for name, entry in entries.items():
        source, where = (entry, f"arms.{name}") if entry.grid or entry.range else (tuning, "tuning")
        grid, ranges = read_grid(source.grid, f"{where}.grid"), source.range or {}
        keys = [*flatten(split[name][0]), *grid, *ranges, *sweep, *tasks]
        for key in keys:
            if keys.count(key) > 1:
                raise InputError(
                    f"arm {name!r}: {key} is set in two of the arm, its tuning, the sweep and the tasks"
                )
            chooses_the_base = key == "base" and key in sweep | tasks
            if (
                known
                and not chooses_the_base
                and key.partition(".")[0] not in set(known) - {"description", "seeds"}
            ):
                raise InputError(f"arm {name!r}: {key!r} cannot be varied. {suggestion(key, known)}")
        if ranges and (not tuning.trials or tuning.widen):
            raise InputError("a range needs tuning.trials, the number of points to try, and is never widened")
        if (tuning.trials or 0) * len(tables) > MAX_RUNS:
            raise InputError(f"a study may have at most {MAX_RUNS:,} points in all")
        trials = (
            spread_points(ranges, grid, tuning.trials or 0) if ranges else sample_points(grid, tuning.trials)
        )
        searches[name] = grid, ranges, trials, (*flatten(split[name][0]), *grid, *ranges)

    arms = []
    for point in points_of(sweep):
        for task in points_of(tasks):
            suffix, varied = describe(point) + describe(task), point | task
            under: Table = {}
            if (base := varied.pop("base", None)) is not None:
                under = load_document(beside / base if (beside / base).is_file() else base)
                under = _split_table(under, StudyFile, kind)[0]
            for name, (role, faces) in places.items():
                settings = merge(merge(merge(under, shared), split[name][0]), varied)
                faced = tuple(other + suffix for other in faces)
                arms.append(Arm(name + suffix, role, faced, settings, *searches[name], describe(point), task))
    return arms


def _check_fairness(plan: Plan, typed_overrides: list[str]) -> None:
    budgets = {arm.name: len(arm.trials) for arm in plan.arms}
    if len(set(budgets.values())) > 1:
        fewest = min(budgets.values())
        remedy = f"Set tuning.trials={fewest}" if fewest > 1 else "Give each arm a grid"
        raise InputError(f"every arm must get the same number of tuning trials; got {budgets}. {remedy}")
    if sum(budgets.values()) > MAX_RUNS or len(budgets) < len(plan.arms):
        raise InputError(f"a study needs arms with different names, and at most {MAX_RUNS:,} points in all")
    if plan.tuning.trials == 1:
        raise InputError("tuning.trials must be at least 2, or there is nothing to choose between")
    if set(plan.final_seeds) & set(plan.tuning_seeds):
        raise InputError(f"seeds from {FIRST_TUNING_SEED} on are for tuning; final runs need fresh ones")
    varied = {key: "tuning" for arm in plan.arms for key in (*arm.grid, *arm.ranges)}
    varied |= {key: name for name in ("sweep", "tasks") for key in read_grid(getattr(plan.file, name), name)}
    for key, _ in map(parse_override, typed_overrides):
        if key in varied:
            raise InputError(
                f"the study varies {key}, so that override would do nothing; change it under {varied[key]}"
            )


def load_study(source: ConfigSource, overrides: Overrides = ()) -> Plan:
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
        typed = [f"{key}={json.dumps(value, default=str)}" for key, value in flatten(overrides).items()]
    else:
        typed = overrides = list(overrides)
    document = load_document(source, overrides)
    if any(isinstance(table := document.get(key), Mapping) and "base" in table for key in ("sweep", "tasks")):
        document = load_document(
            source, {**overrides, "base": None} if isinstance(overrides, Mapping) else [*typed, "base=null"]
        )
    if "arms" not in document:
        raise InputError("this config has no [arms], so it is one run: use 'jaxgate train'")
    given_executor = document.pop("executor") if isinstance(document.get("executor"), Executor) else None
    kind, objective = _TRAINER, document.get("objective")
    if objective is not None:  # then every setting is an option, and may be an object
        if isinstance(objective, list | tuple):
            objective = [str(word) for word in objective]
        kind, document = _CALLS, as_option(document) | {"objective": objective}
    shared, own_keys = _split_table(document, StudyFile, kind)
    file = validate(StudyFile, own_keys, also_known=known_keys(kind.settings) if kind.settings else [])
    check_guards(file.guards)

    name, command, beside = "study", None, Path()
    if not isinstance(source, Mapping):
        name, beside = Path(source).stem, Path(source).parent
        command = shlex.join(["jaxgate", "study", str(source), *typed])
    arms = _read_arms(file, shared, kind, beside)
    plan = Plan(file.name or name, kind, file, arms, document, command, given_executor or file.executor)
    resolve(kind.check)(plan)  # type: ignore[operator]
    _check_fairness(plan, typed)
    return plan
