"""Reads a study file into arms, and refuses one that would not be a fair trial."""

import itertools
import json
import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from jaxgate.config import Config, Count, Fraction, Section, Seeds
from jaxgate.config.files import (
    Overrides,
    flatten,
    known_keys,
    load_document,
    merge,
    parse_override,
    validate,
)
from jaxgate.errors import InputError, suggestion

FIRST_TUNING_SEED = 1_000_000
MAX_RUNS = 10_000
_SECTIONS = tuple(name for name in Config.model_fields if name not in ("description", "seeds"))
_DEFINE_THE_TEST_SPLIT = ("source", "test_fraction", "test_limit", "split_seed")
_DEFINE_THE_SPLITS = (*_DEFINE_THE_TEST_SPLIT, "validation_fraction", "train_limit")

Settings = dict[str, Any]
StudySource = str | Path | Mapping[str, Any]


class TuningFile(Section):
    grid: Settings | None = None
    seeds: Annotated[Count, Field(le=100)] = 1


class ArmFile(Section):
    role: Literal["baseline", "candidate", "control"] | None = None
    control_of: str | None = None
    baseline: str | None = None
    grid: Settings | None = None


class StudyFile(Section):
    name: str | None = None
    description: str = ""
    seeds: Seeds = tuple(range(5))
    margin: Annotated[Fraction, Field(gt=0)] = 0.005
    target_accuracy: Fraction | None = None
    tuning: TuningFile | None = None
    sweep: Settings | None = None
    only: list[str] | None = None
    arms: Annotated[dict[str, Settings], Field(min_length=1)]


@dataclass(frozen=True)
class Arm:
    name: str
    role: str
    against: str | None  # a candidate's baseline, or the candidate that a control belongs to
    settings: Settings
    grid: dict[str, list[Any]]

    @property
    def trials(self) -> list[Settings]:
        """The grid's points. An arm with no grid has one, which is empty."""
        return _points(self.grid)

    def config(self, values: Settings, seeds: tuple[int, ...]) -> Config:
        try:
            return validate(Config, merge(self.settings, values) | {"seeds": seeds})
        except InputError as error:
            raise InputError(f"arm {self.name!r}: {error}") from None


@dataclass(frozen=True)
class Plan:
    name: str
    file: StudyFile
    arms: list[Arm]
    document: Settings
    command: str | None

    @property
    def tuning_seeds(self) -> tuple[int, ...]:
        return tuple(range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + (self.file.tuning or TuningFile()).seeds))


def _points(grid: dict[str, list[Any]]) -> list[Settings]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _grid(table: Settings | None, where: str) -> dict[str, list[Any]]:
    grid = {key: values for key, values in flatten(table or {}).items() if values is not None}
    for key, values in grid.items():
        if not isinstance(values, list | tuple) or not values or len(set(map(repr, values))) < len(values):
            raise InputError(f"{where}: {key} must be a list of different values; got {values!r}")
        if key.partition(".")[0] not in _SECTIONS:
            raise InputError(f"{where}: {key!r} cannot be varied. {suggestion(key, known_keys(Config))}")
    if math.prod(map(len, grid.values())) > MAX_RUNS:
        raise InputError(f"{where} has more than the limit of {MAX_RUNS:,} points")
    return {key: list(values) for key, values in grid.items()}


def _split(table: Settings) -> tuple[Settings, Settings]:
    """A table's run settings, and the rest."""
    return {k: v for k, v in table.items() if k in _SECTIONS}, {
        k: v for k, v in table.items() if k not in _SECTIONS
    }


def _roles(entries: dict[str, ArmFile]) -> dict[str, tuple[str, str | None]]:
    roles: dict[str, str] = {
        n: e.role or ("control" if e.control_of else "candidate") for n, e in entries.items()
    }
    first = next(iter(entries))
    if "baseline" not in roles.values() and entries[first].role is None and roles[first] == "candidate":
        roles[first] = "baseline"
    baselines = [name for name, role in roles.items() if role == "baseline"]
    if not baselines:
        raise InputError('a study needs an arm with role = "baseline"')
    resolved: dict[str, tuple[str, str | None]] = {}
    for name, entry in entries.items():
        role = roles[name]
        if (entry.control_of and role != "control") or (entry.baseline and role != "candidate"):
            raise InputError(
                f"arm {name!r} is a {role}: control_of is for controls, and baseline for candidates"
            )
        key, kind = ("control_of", "candidate") if role == "control" else ("baseline", "baseline")
        options = [other for other in entries if roles[other] == kind]
        against = getattr(entry, key) or (options[0] if len(options) == 1 else "")
        if role != "baseline" and against not in options:
            hint = suggestion(against, options) if options else "The study has none."
            raise InputError(f"arm {name!r}: {key} must name a {kind}; got {against!r}. {hint}")
        resolved[name] = role, None if role == "baseline" else against
    return resolved


def _arms(file: StudyFile, base: Settings) -> list[Arm]:
    for name in file.only or ():
        if name not in file.arms:
            raise InputError(f"only: there is no arm {name!r}. {suggestion(name, file.arms)}")
    tables = {name: _split(table) for name, table in file.arms.items() if not file.only or name in file.only}
    entries = {
        n: validate(ArmFile, rest, f"arms.{n}.", known_keys(Config)) for n, (_, rest) in tables.items()
    }
    roles, swept = _roles(entries), _grid(file.sweep, "sweep")
    shared_grid = _grid(file.tuning.grid if file.tuning else None, "tuning.grid")
    arms = []
    for point, (name, (own, _)) in itertools.product(_points(swept), tables.items()):
        grid = _grid(entries[name].grid, f"arms.{name}.grid") or shared_grid
        if twice := (flatten(own).keys() & (grid | swept).keys()) | (grid.keys() & swept.keys()):
            raise InputError(f"arm {name!r}: {min(twice)} is set in two of the arm, its grid and the sweep")
        suffix = "".join(f" {key.rpartition('.')[2]}={value}" for key, value in point.items())
        role, against = roles[name]
        arms.append(
            Arm(name + suffix, role, against and against + suffix, merge(merge(base, own), point), grid)
        )
    return arms


def _check_fair(plan: Plan) -> None:
    budgets = {arm.name: len(arm.trials) for arm in plan.arms}
    if len(set(budgets.values())) > 1:
        raise InputError(f"every arm must get the same number of tuning trials; got {budgets}")
    if sum(budgets.values()) > MAX_RUNS or len(budgets) < len(plan.arms):
        raise InputError(f"a study needs arms with different names, and at most {MAX_RUNS:,} trials in all")
    if set(plan.file.seeds) & set(plan.tuning_seeds):
        raise InputError(f"seeds from {FIRST_TUNING_SEED} on are for tuning; final runs need fresh ones")
    data = {}
    for arm in plan.arms:
        data[arm.name] = [arm.config(values, plan.file.seeds) for values in arm.trials][0].data  # noqa: RUF015
        if tuned := [key for key in _DEFINE_THE_SPLITS if f"data.{key}" in arm.grid]:
            raise InputError(f"data.{tuned[0]} cannot be tuned: trials must share one validation split")
        if len(arm.trials) > 1 and not data[arm.name].validation_fraction:
            raise InputError("tuning needs a validation split: set data.validation_fraction above 0")
    for arm, key in itertools.product(plan.arms, _DEFINE_THE_TEST_SPLIT):
        if arm.against and getattr(data[arm.name], key) != getattr(data[arm.against], key):
            raise InputError(
                f"arms {arm.name!r} and {arm.against!r} differ in data.{key}, so they cannot be paired"
            )


def load_study(source: StudySource, overrides: Overrides = ()) -> Plan:
    """A study from a TOML file, a bundled name or a mapping."""
    if isinstance(overrides, Mapping):
        typed = [f"{key}={json.dumps(value, default=str)}" for key, value in flatten(overrides).items()]
    else:
        typed = overrides = list(overrides)
    document = load_document(source, overrides)
    if "arms" not in document:
        raise InputError("this config has no [arms], so it is one run: use 'jaxgate train'")
    base, rest = _split(document)
    file = validate(StudyFile, rest, also_known=known_keys(Config))
    named = not isinstance(source, Mapping)
    command = shlex.join(["jaxgate", "study", str(source), *typed]) if named else None
    plan = Plan(
        file.name or (Path(str(source)).stem if named else "study"),
        file,
        _arms(file, base),
        document,
        command,
    )
    varied = {key: "tuning.grid" for arm in plan.arms for key in arm.grid} | dict.fromkeys(
        _grid(file.sweep, ""), "sweep"
    )
    for key, _ in map(parse_override, typed):
        if key in varied:
            raise InputError(
                f"the study varies {key}, so that override would do nothing; set {varied[key]}.{key}=[...]"
            )
    _check_fair(plan)
    return plan
