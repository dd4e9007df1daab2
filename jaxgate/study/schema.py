"""The keys of a study file that are about the study, and not settings of its arms."""

from typing import Annotated, Literal

from pydantic import Field

from jaxgate.config import MAX_SEEDS, Count, Fraction, Integer, OptionalCount, Positive, Section, Seeds
from jaxgate.config.tables import Table
from jaxgate.config.values import Options, PartName

MAX_RUNS = 10_000


class TuningFile(Section):
    """How each arm's settings are chosen, on validation data.

    Attributes:
      grid: lists of values by dotted key. Every combination is a point.
      seeds: the seeds that each point is scored on.
      trials: the points that each arm tries. By default all of them, and the grids must be of one size.
      widen: how many times a grid may grow past an edge that wins.
    """

    grid: Table | None = None
    seeds: Annotated[Count, Field(le=100)] = 1
    trials: OptionalCount = None
    widen: Annotated[Integer, Field(ge=0, le=20)] = 0


class ArmFile(Section):
    """An arm's place in the study.

    Attributes:
      role: by default a candidate, or a control if `control_of` is set.
      control_of: the candidate that a control belongs to.
      baseline: the baseline, or the baselines, that a candidate faces.
      grid: its own tuning grid.
    """

    role: Literal["baseline", "candidate", "control"] | None = None
    control_of: str | None = None
    baseline: str | list[str] | None = None
    grid: Table | None = None


class StudyFile(Section):
    """A study's own keys. `docs/studies.md` explains each."""

    name: str | None = None
    description: str = ""
    objective: PartName | None = None
    metric: Annotated[str, Field(min_length=1)] = "accuracy"
    direction: Literal["maximize", "minimize"] | None = None
    seeds: Seeds = tuple(range(5))
    max_seeds: Annotated[Count, Field(le=MAX_SEEDS)] | None = None
    margin: Positive = 0.005
    target_accuracy: Fraction | None = None
    tuning: TuningFile | None = None
    sweep: Table | None = None
    only: list[str] | None = None
    workers: Annotated[Count, Field(le=1024)] | Literal["auto"] | None = None
    executor: Literal["local", "slurm"] = "local"
    slurm: Options = Field(default_factory=dict)
    arms: Annotated[dict[str, Table], Field(min_length=1)]
