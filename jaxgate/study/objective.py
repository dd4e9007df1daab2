"""What a study needs from whatever scores its arms: the built-in trainer, or a function of the user's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from jaxgate._io.storage import digest, file_name
from jaxgate.runs.studies import SeedScores, TuningTrial
from jaxgate.study.arms import Arm
from jaxgate.study.engines import Job
from jaxgate.study.grids import Point, describe
from jaxgate.study.plan import Plan

Split = Literal["validation", "test"]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Task:
    """Some seeds of one arm, at one point of its grid. Each of those seeds is a *trial*.

    Attributes:
      arm: the arm.
      values: the point.
      seeds: the seeds.
      split: what the trials are scored on: "validation" in tuning, and then "test".
    """

    arm: Arm
    values: Point
    seeds: tuple[int, ...]
    split: Split

    @property
    def run(self) -> str:
        """The folder of its records, relative to the study's."""
        home, point = f"arms/{file_name(self.arm.name)}", digest(self.values)[:8]
        if self.split == "validation":
            return f"{home}/tuning/{point}"
        # A wider grid may choose other values, and those must not displace the earlier run.
        return f"{home}/final-{point}" if self.values else f"{home}/final"

    @property
    def label(self) -> str:
        """Such as "iebn: tuning learning_rate=0.1"."""
        stage = ": tuning" if self.split == "validation" else ""
        return f"{self.arm.name}{stage}{describe(self.values)}"


def first_tasks(plan: Plan) -> Iterator[Task]:
    """The tasks that the study may start with: each point's tuning, and its first round should it win."""
    for arm in plan.arms:
        for values in arm.trials:
            if plan.is_tuned:
                yield Task(arm, values, plan.tuning_seeds, "validation")
            yield Task(arm, values, plan.file.seeds, "test")


def same_arms(arms: Sequence[Arm], identity: Callable[[Arm], str]) -> Iterator[str]:
    """A warning for each arm that comes to the same thing as an earlier one, at the same point of a sweep."""
    first_with: dict[tuple[str, str], str] = {}
    for arm in arms:
        first = first_with.setdefault((arm.swept, identity(arm)), arm.name)
        if first != arm.name:
            yield f"The arms {first!r} and {arm.name!r} are the same: no setting that has an effect differs."


class TrialJob(Job, Protocol):
    """A job that runs some of a task's trials."""

    @property
    def trials(self) -> int:
        """How many."""


class Objective(Protocol):
    """Runs trials, keeps their results in the study's folder, and reads them back."""

    def check(self) -> list[str]:
        """Refuses whatever would fail later, and changes no file. Returns warnings about the settings."""

    def allows(self, arm: Arm, values: Point) -> bool:
        """Whether a point that widening proposes is a valid setting."""

    def holding_the_folder(self) -> AbstractContextManager[None]:
        """Keeps other studies out of the folder."""

    def on_primary(self, action: Callable[[], Result]) -> Result:
        """Where several processes train together, runs `action` in one and gives all its JSON result."""

    def jobs(self, task: Task) -> list[TrialJob]:
        """The jobs for those of the task's trials that have no result yet."""

    def tuning_result(self, task: Task) -> TuningTrial:
        """The mean validation score of a task whose jobs have ended."""

    def test_scores(self, task: Task) -> list[SeedScores] | None:
        """The scores of a task whose jobs have ended, or None if the report reads them from its run."""

    def finish(self) -> list[str]:
        """Tidies up once every trial has ended. Returns further warnings for the report."""
