"""What a study's results.json holds. Every score is in the metric's own units."""

from typing import Literal, NotRequired, TypedDict

from jaxgate._types import Json
from jaxgate.report.record import (
    LoggedVerdict,
    Protocol,
    Registration,
    RivalRecord,
    Role,
    Seed,
    Setup,
    TuningTrial,
)


class Summary(TypedDict):
    """A mean over seeds with its 95% interval, at one epoch, layer or batch size."""

    metric: str
    epoch: NotRequired[int]
    layer: NotRequired[str]
    batch_size: NotRequired[int]
    mean: float
    low: float | None
    high: float | None


class SeedResult(TypedDict):
    """One seed of one arm. The trainer's seeds also have the keys of their run's results.json."""

    seed: Seed
    status: Literal["finished", "diverged"]  # "diverged" stands for any run that failed
    score: float | None  # None where it failed
    replaced: bool  # whether it failed, so that it counts as a loss and not as a score
    metrics: dict[str, float | None]  # all that the trial gave
    error: NotRequired[str]


class ArmResult(TypedDict):
    """One arm, over all the seeds that it ran. What its trials did not measure is None, or empty."""

    name: str
    role: Role
    against: str | None
    run: str | None
    trials: list[TuningTrial]
    chosen: dict[str, Json]
    rivals: list[RivalRecord]
    setup: Setup
    seeds_run: int
    seeds: list[SeedResult]
    mean: float | None  # this and the next are over the runs that finished
    spread: float | None
    diverged: list[Seed]
    parameters: int | None
    images_per_second: float | None
    seeds_reaching_target: int | None
    seconds_to_target: float | None
    environment: dict[str, Json] | None
    examples: dict[str, int]  # by split
    curves: list[Summary]
    gates: list[Summary]
    gates_by_layer: list[Summary]
    noise: list[Summary]
    noise_by_layer: list[Summary]


class LookResult(TypedDict):
    """A comparison's interval at one look."""

    seeds: int
    mean: float | None
    low: float | None
    high: float | None


class ClassResult(TypedDict):
    """A comparison's difference in accuracy on one class, with its plain 95% interval over seeds."""

    name: str
    examples: int  # the class's test images
    seeds: int  # those in which both arms kept predictions
    mean: float
    low: float | None
    high: float | None
    p_holm: float | None  # corrected over the classes of this comparison alone
    differs: bool  # whether that is below 0.05


class GuardResult(LookResult):
    """A guarded metric's difference: candidate minus baseline, at their chosen settings."""

    metric: str
    limit: float  # how far it may rise, or if negative fall
    verdict: Literal["holds", "broken", "inconclusive"]
    finished: bool
    sentence: str


class ComparisonResult(LoggedVerdict):
    """Candidate minus reference. `low` and `high` allow for the looks, the other comparisons and tuning."""

    level: float | None  # the interval's chance of missing the truth
    spread: float | None
    wins: int  # the seeds in which the candidate did better, in the study's direction
    losses: int
    p_value: float | None  # of the plain t test, which allows for nothing else
    p_holm: float | None  # this and the next exist only with one look, where tuning left no doubt
    equivalence_p_holm: float | None
    within_margin: bool
    stopped_early: bool  # settled before the last look, so `mean` is biased away from zero
    finished: bool  # settled, or past the last look
    intervals: list[LookResult]
    correlation: float | None  # between the two arms' scores, over seeds
    images_low: float | None  # the interval over seeds and test images, where predictions were kept
    images_high: float | None
    classes: list[ClassResult]  # empty where no predictions were kept
    guards: list[GuardResult]
    seeds_needed: int | None  # for an 80% chance that a new study settles it
    note: str
    sentence: str
    advice: str  # what to do about an inconclusive result, or ""


class StudyResults(TypedDict):
    """A study's results.json: its record, and all that follows from it."""

    format: int
    name: str
    description: str
    scored_by: str  # "trainer", "objective" or "file"
    seeds: list[Seed]
    margin: float | None  # with None, nothing is equivalent
    shares: bool  # whether every score lies between 0 and 1
    target_accuracy: float | None
    tuning_seeds: list[int]
    command: str | None
    config: dict[str, Json]
    complete: bool
    protocol: Protocol
    registrations: list[Registration]
    exploratory: bool  # whether the protocol differs from the first one recorded
    protocol_changes: list[str]
    first_verdicts: list[LoggedVerdict]  # where it is exploratory, the first protocol's last look
    arms: list[ArmResult]
    comparisons: list[ComparisonResult]
    warnings: list[str]
