"""What a study needs from whatever scores its arms: a function, a command, or the built-in trainer."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, TypeVar

from etils import epath

from jaxgate._io.locking import sole_writer
from jaxgate._io.storage import digest, file_name
from jaxgate._types import Json
from jaxgate.config.references import resolve
from jaxgate.report.record import Setup, TrialResult
from jaxgate.study.grids import Point, describe
from jaxgate.study.jobs import Job
from jaxgate.study.plan import Arm, Plan
from jaxgate.study.progress import StudyProgress

Split = Literal["validation", "test"]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Batch:
    """Some seeds of one arm at one point, scored on one split. Each of those seeds is a *trial*."""

    arm: Arm
    values: Point
    seeds: tuple[int, ...]
    split: Split

    @cached_property
    def run(self) -> str:
        """The folder of its records, relative to the study's."""
        home, point = f"arms/{file_name(self.arm.name)}", digest(self.values)[:8]
        if self.split == "validation":
            return f"{home}/tuning/{point}"
        return f"{home}/final-{point}" if self.values else f"{home}/final"

    def label(self, seeds: Sequence[int]) -> str:
        """Such as "iebn: tuning learning_rate=0.1, seed 3"."""
        stage = ": tuning" * (self.split == "validation")
        more = f" to {seeds[-1]}" * (len(seeds) > 1)
        return f"{self.arm.name}{stage}{describe(self.values)}, seed {seeds[0]}{more}"


class Place(NamedTuple):
    """Where the jobs run. See `open_engine`."""

    executor: str | Executor
    workers: int | None
    alone_here: bool = False


class Needs(NamedTuple):
    """What a dry run measured: by arm, its parameters, seconds and bytes on a device; and of the whole."""

    arms: list[tuple[int, float, float]]
    flops_per_second: float = 0.0
    seconds: float = 0.0
    compiling_share: float = 0.0


def in_blocks(batches: Sequence[Batch]) -> Iterator[tuple[Batch, int]]:
    """One seed of every batch, in a shuffled order, before the next. So drift reaches all arms."""
    for place in range(max((len(batch.seeds) for batch in batches), default=0)):
        block = [(batch, batch.seeds[place]) for batch in batches if place < len(batch.seeds)]
        random.Random(block[0][1]).shuffle(block)
        yield from block


class Objective(ABC):
    """Runs trials, keeps their results in the study's folder, and reads them back.

    Args:
      plan: the study.
      folder: its folder.
      keeps: False if the folder is about to be thrown away.
      accept_code_change: whether to go on although what scores the arms has changed.
      progress: the display.
    """

    may_drift = True  # False where jaxgate knows all that a score depends on, so that jobs need no blocks

    def __init__(
        self, plan: Plan, folder: epath.Path, keeps: bool, accept_code_change: bool, progress: StudyProgress
    ) -> None:
        self.plan, self.folder, self.keeps = plan, folder, keeps
        self.accept_code_change, self.progress = accept_code_change, progress

    @abstractmethod
    def check(self) -> list[str]:
        """Refuses whatever would fail later, and changes no file. Returns warnings about the settings."""

    @abstractmethod
    def place(self) -> Place:
        """Where its jobs should run, once it has been checked."""

    @abstractmethod
    def jobs(self, batch: Batch) -> dict[tuple[int, ...], Job]:
        """By their seeds, the jobs for those of the trials that have no result yet."""

    @abstractmethod
    def results(self, batch: Batch, returned: dict[int, Json]) -> list[TrialResult]:
        """Of trials that have ended. `returned` has, by seed, what their jobs have just returned."""

    @abstractmethod
    def setup(self, batch: Batch) -> Setup:
        """How an arm's test scores were made."""

    @abstractmethod
    def changes(self, batch: Batch) -> list[str]:
        """A sentence for each change of code that was accepted in the batch's folder."""

    def allows(self, arm: Arm, values: Point) -> bool:
        """Whether a point that widening proposes is a valid setting."""
        return True

    def measure(self) -> Needs:
        """What the study takes up to its first look, as far as that can be known without running it."""
        return Needs([(0, 0, 0)] * len(self.plan.arms))

    def holding_the_folder(self) -> AbstractContextManager[None]:
        """Keeps other studies out of the folder."""
        return sole_writer(self.folder)

    @staticmethod
    def on_primary(action: Callable[[], Result]) -> Result:
        """Where several processes train together, runs `action` in one and gives all its JSON result."""
        return action()

    def first_batches(self) -> Iterator[Batch]:
        """Those that the study may start with: each point's tuning, and its first round should it win."""
        for arm in self.plan.arms:
            for values in arm.trials:
                if self.plan.is_tuned:
                    yield Batch(arm, values, self.plan.tuning_seeds[: self.plan.tuning.seeds], "validation")
                yield Batch(arm, values, self.plan.file.seeds, "test")

    def same_arms(self, identity: Callable[[Arm], str]) -> Iterator[str]:
        """A warning for each arm that comes to the same thing as an earlier one of its sweep and task."""
        first_with: dict[tuple[str, str], str] = {}
        for arm in self.plan.arms:
            first = first_with.setdefault((arm.swept + describe(arm.task), identity(arm)), arm.name)
            if first != arm.name:
                yield (
                    f"The arms {first!r} and {arm.name!r} are the same: no setting that has an effect "
                    "differs."
                )


def objective_of(plan: Plan) -> type[Objective]:
    """The class that scores a plan."""
    return resolve(plan.kind.objective)  # type: ignore[return-value]
