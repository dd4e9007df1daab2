"""The arms of a study: their settings, their roles, and who faces whom."""

import difflib
from dataclasses import dataclass

from jaxgate.config import Config
from jaxgate.config.tables import Table, flatten, merge
from jaxgate.config.validation import known_keys, validate
from jaxgate.errors import InputError, suggestion
from jaxgate.runs.studies import Pair, Role
from jaxgate.study.grids import Grid, Point, describe, points_of, read_grid, sample_points
from jaxgate.study.schema import ArmFile, StudyFile, TuningFile

_SECTIONS = tuple(name for name in Config.model_fields if name not in ("description", "seeds"))


@dataclass(frozen=True)
class Arm:
    """One of the things that a study compares.

    Attributes:
      name: its name in the file, followed by its point of the sweep.
      role: "baseline", "candidate" or "control".
      against: a candidate's first baseline, or the candidate that a control belongs to.
      settings: nested tables: the study's shared settings, then its own, then those of the sweep.
      grid: the values that tuning tries.
      other_baselines: a candidate's further baselines.
      own_keys: the dotted keys that its own table or its grid sets.
      swept: its point of the sweep, as text.
      budget: how many of the grid's points it tries, if not all.
    """

    name: str
    role: Role
    against: str | None
    settings: Table
    grid: Grid
    other_baselines: tuple[str, ...] = ()
    own_keys: tuple[str, ...] = ()
    swept: str = ""
    budget: int | None = None

    @property
    def trials(self) -> list[Point]:
        """The points that tuning starts with. An arm with no grid has one, which is empty."""
        return points_of(self.grid) if self.budget is None else sample_points(self.grid, self.budget)

    def config(self, values: Point, seeds: tuple[int, ...]) -> Config:
        """The built-in trainer's config for one point of the grid."""
        try:
            return validate(Config, merge(self.settings, values) | {"seeds": seeds})
        except InputError as error:
            raise InputError(f"arm {self.name!r}: {error}") from None


def split_table(table: Table, schema: type[StudyFile | ArmFile], any_keys: bool) -> tuple[Table, Table]:
    """Separates the settings in a table from the keys that belong to `schema`.

    Args:
      table: a study's document, or one arm's table.
      schema: the study's keys, or an arm's.
      any_keys: whether settings may have any name, as an objective's may. Even then, a key beside the
        study's own that is very like one of them is taken for a slip.

    Returns:
      The settings, and the rest.
    """

    def is_setting(key: str) -> bool:
        if not any_keys:
            return key in _SECTIONS
        if schema is ArmFile:
            return key not in schema.model_fields
        return not difflib.get_close_matches(key, schema.model_fields, cutoff=0.88)

    settings = {key: value for key, value in table.items() if is_setting(key)}
    return settings, {key: value for key, value in table.items() if key not in settings}


def likely_slips(arms: list[Arm]) -> list[str]:
    """An objective's settings may have any name, so a mistyped key of the study would pass for one."""
    meant = {name: name for name in (*ArmFile.model_fields, "max_seeds", "seeds")}
    meant |= {"widen": "tuning.widen", "minimize": "direction", "maximize": "direction"}
    warnings = []
    for key in dict.fromkeys(key for arm in arms for key in arm.settings):
        for close in difflib.get_close_matches(key.lower(), meant, n=1, cutoff=0.82):
            warnings.append(
                f"{key} is handed to the objective as a setting. Did you mean the key {meant[close]}?"
            )
    return warnings


def _roles(entries: dict[str, ArmFile]) -> dict[str, Role]:
    roles: dict[str, Role] = {}
    for name, entry in entries.items():
        roles[name] = entry.role or ("control" if entry.control_of else "candidate")
    if "baseline" not in roles.values():
        first_name, first = next(iter(entries.items()))
        if first.role or first.control_of:
            raise InputError('a study needs an arm with role = "baseline"')
        roles[first_name] = "baseline"
    return roles


def _opponents(name: str, entry: ArmFile, roles: dict[str, Role]) -> list[str]:
    """A candidate's baselines, or a control's candidate. Where there is only one, it need not be named."""
    role = roles[name]
    if (entry.control_of and role != "control") or (entry.baseline and role != "candidate"):
        raise InputError(f"arm {name!r} is a {role}: control_of is for controls, and baseline for candidates")
    if role == "baseline":
        return []
    key, kind = ("control_of", "candidate") if role == "control" else ("baseline", "baseline")
    choices = [other for other in roles if roles[other] == kind]
    named = getattr(entry, key) or (choices[0] if len(choices) == 1 else "")
    opponents = [named] if isinstance(named, str) else list(dict.fromkeys(named))
    for opponent in opponents:
        if opponent not in choices:
            hint = suggestion(opponent, choices) if choices else "The study has none."
            raise InputError(f"arm {name!r}: {key} must name a {kind}; got {opponent!r}. {hint}")
    return opponents


def _within(entry: ArmFile, file: StudyFile) -> ArmFile:
    """A candidate with several baselines faces those that `only` keeps."""
    if not file.only or not isinstance(entry.baseline, list):
        return entry
    kept = [name for name in entry.baseline if name in file.only or name not in file.arms]
    return entry.model_copy(update={"baseline": kept or entry.baseline})


def _checked_grid(table: Table | None, where: str, any_keys: bool) -> Grid:
    grid = read_grid(table, where)
    for key in grid:
        if not any_keys and key.partition(".")[0] not in _SECTIONS:
            raise InputError(f"{where}: {key!r} cannot be varied. {suggestion(key, known_keys(Config))}")
    return grid


def read_arms(file: StudyFile, shared: Table) -> list[Arm]:
    """The arms that a study runs: those of `only`, once for each point of the sweep.

    Args:
      file: the study's own keys.
      shared: the settings that all arms start from.
    """
    for name in file.only or ():
        if name not in file.arms:
            raise InputError(f"only: there is no arm {name!r}. {suggestion(name, file.arms)}")
    any_keys = file.objective is not None
    own_settings, entries = {}, {}
    for name, table in file.arms.items():
        if not file.only or name in file.only:
            own_settings[name], rest = split_table(table, ArmFile, any_keys)
            entry = validate(ArmFile, rest, f"arms.{name}.", [] if any_keys else known_keys(Config))
            entries[name] = _within(entry, file)
    roles = _roles(entries)
    tuning = file.tuning or TuningFile()
    shared_grid = _checked_grid(tuning.grid, "tuning.grid", any_keys)
    sweep = _checked_grid(file.sweep, "sweep", any_keys)

    arms = []
    for point in points_of(sweep):
        suffix = describe(point)
        for name, entry in entries.items():
            grid = _checked_grid(entry.grid, f"arms.{name}.grid", any_keys) or shared_grid
            own_keys = flatten(own_settings[name]).keys()
            set_twice = (own_keys & grid.keys()) | (own_keys & sweep.keys()) | (grid.keys() & sweep.keys())
            if set_twice:
                raise InputError(
                    f"arm {name!r}: {min(set_twice)} is set in two of the arm, its grid and the sweep"
                )
            opponents = [opponent + suffix for opponent in _opponents(name, entry, roles)]
            arm = Arm(
                name=name + suffix,
                role=roles[name],
                against=opponents[0] if opponents else None,
                settings=merge(merge(shared, own_settings[name]), point),
                grid=grid,
                other_baselines=tuple(opponents[1:]),
                own_keys=(*own_keys, *grid),
                swept=suffix,
                budget=tuning.trials,
            )
            arms.append(arm)
    return arms


def comparisons_of(arms: list[Arm]) -> list[Pair]:
    """Each candidate against each of its baselines, and then against each of its controls."""
    pairs = []
    for arm in arms:
        if arm.role != "candidate" or arm.against is None:
            continue
        for baseline in (arm.against, *arm.other_baselines):
            pairs.append(Pair(candidate=arm.name, reference=baseline, kind="baseline"))
        for control in arms:
            if control.role == "control" and control.against == arm.name:
                pairs.append(Pair(candidate=arm.name, reference=control.name, kind="control"))
    return pairs
