"""The JSON that a run's files hold. `docs/formats.md` says which file holds what."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot check that of Python 3.11

from jaxgate._types import Json
from jaxgate.config.code import CodeRecord

Status = Literal["running", "finished", "diverged"]


class Score(TypedDict):
    """One network's result on one split. A loss that is not finite is None."""

    accuracy: float
    loss: float | None
    examples: int
    top5_accuracy: float
    balanced_accuracy: float


class NoiseRecord(TypedDict):
    """The batch noise of one layer at one batch size."""

    layer: str
    batch_size: int
    activation: float | None
    gradient: float | None


class Epoch(TypedDict):
    """One epoch of one seed. The validation keys are absent where there is no validation split."""

    epoch: int
    step: int
    learning_rate: float
    train_loss: float
    train_accuracy: float
    seconds: float | None
    validation_accuracy: NotRequired[float]
    validation_loss: NotRequired[float | None]
    validation_top5_accuracy: NotRequired[float]
    validation_balanced_accuracy: NotRequired[float]
    gates: NotRequired[dict[str, dict[str, float]]]


class SeedSummary(TypedDict):
    """One seed that has ended. A value that does not exist is None."""

    seed: int
    status: Status
    test_accuracy: float | None
    test_loss: float | None
    test_top5_accuracy: float | None
    test_balanced_accuracy: float | None
    test_examples: int
    best_epoch: int | None
    validation_accuracy: float | None
    validation_loss: float | None
    validation_top5_accuracy: float | None
    validation_balanced_accuracy: float | None
    diverged_at_step: int | None
    images_per_second: float | None
    noise: list[NoiseRecord] | None


class RunResults(TypedDict):
    """A run's results.json."""

    format: int
    parameters: int
    seeds: list[SeedSummary]


class Environment(TypedDict):
    """The libraries and devices that trained a run."""

    versions: dict[str, str]
    device: str
    devices: int
    processes: int


class LayoutRecord(TypedDict):
    """How a command spread a run's seeds over the devices. The first six keys say when it applies again."""

    platform: str
    device_kind: str
    devices: int
    processes: int
    seeds: int
    asked: dict[str, int | None]  # the config's [mesh] table
    mesh: dict[str, int]  # the sizes of the "seed" and "data" axes
    seeds_per_device: int
    reason: str


class RunDescription(CodeRecord):
    """A run's run.json: what it trains, on what, and with which code."""

    format: int
    config: dict[str, Json]
    preprocessing: dict[str, Json]
    inputs: dict[str, Json]  # by split, its "examples" and "fingerprint"; and a hash of any given weights
    environments: list[Environment]
    parameters: NotRequired[int]  # absent if a run in format 1 has no results.json
    layouts: NotRequired[list[LayoutRecord]]  # absent until a seed has begun
