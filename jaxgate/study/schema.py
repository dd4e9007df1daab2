"""The keys of a study file that are about the study, and not settings of its arms."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxgate.config import (
    MAX_SEEDS,
    Count,
    Fraction,
    Integer,
    Number,
    OptionalCount,
    Positive,
    Section,
    Seeds,
)
from jaxgate.config.tables import Table, flatten
from jaxgate.config.values import Options, PartName

MAX_RUNS = 10_000  # points, over all the arms
MAX_ARMS = 2_000  # with their repeats for a sweep and for tasks


class RangeFile(Section):
    """The values that one tuned key may take."""

    low: Number
    """The lowest."""

    high: Number
    """The highest."""

    log: bool = False
    """Whether the points are spread evenly on a log scale."""

    integer: bool = False
    """Whether the points are rounded to whole numbers."""

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and on a log scale above 0")
        return self


def _by_dotted_key(ranges: object) -> object:
    if not isinstance(ranges, dict):
        return ranges
    grouped: dict[str, Table] = {}
    for key, value in flatten(ranges).items():
        setting, _, field = key.rpartition(".")
        if not setting:
            raise ValueError(f"write a range as {key} = {{low = 0.001, high = 1, log = true}}")
        grouped.setdefault(setting, {})[field] = value
    return grouped


Ranges = Annotated[dict[str, RangeFile] | None, BeforeValidator(_by_dotted_key)]


class TrialFile(Section):
    """Limits on each trial."""

    timeout: Positive | None = None
    """The seconds after which an objective's trial is ended, with all that it has started. It then counts as
    failed."""

    watch: list[str] = Field(default_factory=list)
    """Patterns of files, such as `"src/**/*.py"`, whose change stops the study. An objective's own modules,
    and the files that a command names, are always watched."""


class TuningFile(Section):
    """How each arm's settings are chosen, on validation data."""

    grid: Table | None = None
    """Lists of values by dotted key, for every arm that has no grid of its own. Each combination is a
    point."""

    range: Ranges = None
    """By dotted key, a range such as `{low = 1e-4, high = 1, log = true}`. It needs `trials`."""

    seeds: Annotated[Count, Field(le=100)] = 2
    """The seeds that every point is scored on."""

    race: Annotated[Integer, Field(ge=0, le=100)] = 2
    """The further seeds for each point that may still be its arm's best. With 0 there is no race, and the
    verdicts do not cover the luck of tuning."""

    trials: OptionalCount = None
    """The points that each arm tries: spread evenly over its ranges, or else drawn at random from its grid.
    If unset, it tries the whole grid, and all grids must be of one size."""

    widen: Annotated[Integer, Field(ge=0, le=20)] | None = None
    """How many times a grid may grow past an edge that wins, up to 20. If unset, a list with a real number in
    it may grow 4 times, and one of whole numbers stays as it is."""


class ArmFile(Section):
    """An arm's place in the study."""

    role: Literal["baseline", "candidate", "control"] | None = None
    """If unset, an arm is a candidate, or a control if it has `control_of`. If no arm is a baseline, the
    first becomes one."""

    control_of: str | None = None
    """The candidate that a control belongs to. It is needed if there are several."""

    baseline: str | list[str] | None = None
    """The baseline that a candidate faces, or a list of them. It is needed if there are several."""

    grid: Table | None = None
    """The arm's own tuning grid."""

    range: Ranges = None
    """The arm's own tuning ranges."""


class StudyFile(Section):
    """A study's own keys. Any other key of its file is a setting that all its arms share."""

    name: str | None = None
    """The report's title. If unset, it is the file's name."""

    description: str = ""
    """A line about the study, for the report."""

    objective: Annotated[list[str], Field(min_length=1)] | PartName | None = None
    """What trains once and gives a score: a command as a list of words, or your own function. If unset, the
    built-in trainer runs."""

    metric: Annotated[str, Field(min_length=1)] = "accuracy"
    """The score that is compared. The trainer has `accuracy`, `loss`, `top5_accuracy` and
    `balanced_accuracy`."""

    direction: Literal["maximize", "minimize"] | None = None
    """Whether a higher or a lower score is better. It is needed unless the metric's name is well known."""

    seeds: Seeds = tuple(range(5))
    """The first round's seeds, as a count or a list. Each later round has as many, and takes the next numbers
    after the highest."""

    max_seeds: Annotated[Count, Field(le=MAX_SEEDS)] | None = None
    """The most seeds that an arm runs. It stops sooner once all its comparisons are settled. If unset, there
    is one round."""

    margin: Positive | None = None
    """The largest difference that does not matter, in the metric's units. If unset, it is 0.005 for an
    accuracy between 0 and 1, and with any other metric nothing is equivalent."""

    guards: Annotated[dict[str, Number], BeforeValidator(lambda table: flatten(table or {}))] = Field(
        default_factory=dict
    )
    """By metric, how far a candidate may raise it, such as `latency_ms = 2`, or lower it, as in
    `recall = -0.01`."""

    target_accuracy: Fraction | None = None
    """The report says how long each arm took to reach this validation accuracy. If unset, it is 90% of the
    baseline's."""

    tuning: TuningFile | None = None
    """If unset, no arm is tuned."""

    sweep: Table | None = None
    """Lists of values by dotted key, such as batch sizes. Every arm is repeated for each combination of them,
    and arms are compared only within one."""

    tasks: Table | None = None
    """As `sweep`, and each comparison also gets one verdict over all the combinations."""

    trial: TrialFile = TrialFile()
    """Limits on each trial."""

    only: list[str] | None = None
    """The arms to run. If unset, all of them run."""

    workers: Annotated[Count, Field(le=1024)] | Literal["auto"] | None = None
    """How many trials run, or wait in a queue, at once. `"auto"` starts a worker for each core, or for
    each GPU. If unset, it is 100 for `slurm`, `"auto"` for the built-in trainer with no part of your own, and
    otherwise 1."""

    executor: Literal["local", "slurm"] = "local"
    """Where trials run. From Python it may also be any `concurrent.futures.Executor`."""

    slurm: Options = Field(default_factory=dict)
    """What each Slurm job asks for. The other executors ignore it."""

    arms: Annotated[dict[str, Table], Field(min_length=1)]
    """A table for each arm, with its own settings. They win over the shared settings and over the command
    line."""
