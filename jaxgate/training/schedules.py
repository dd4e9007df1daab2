"""The learning rate, step by step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
import optax
from jaxtyping import ArrayLike

from jaxgate.config import OptimizerConfig
from jaxgate.config.components import Component, Settings


@dataclass(frozen=True)
class _Length:
    steps_per_epoch: int
    total_steps: int
    warmup_steps: int


class _Decay(Protocol):
    def __call__(self, step: ArrayLike, peak: float, length: _Length, /) -> ArrayLike: ...


def _constant(step: ArrayLike, peak: float, length: _Length) -> ArrayLike:
    return peak


def _cosine(step: ArrayLike, peak: float, length: _Length) -> ArrayLike:
    decay = optax.cosine_decay_schedule(peak, length.total_steps - length.warmup_steps)
    return decay(jnp.maximum(step - length.warmup_steps, 0))


def _linear(step: ArrayLike, peak: float, length: _Length) -> ArrayLike:
    decay = optax.linear_schedule(peak, 0.0, length.total_steps - length.warmup_steps, length.warmup_steps)
    return decay(step)


def _stepwise(
    step: ArrayLike, peak: float, length: _Length, milestones: tuple[float, ...], step_factor: float
) -> ArrayLike:
    """A milestone below 1 is a share of the run. Any other is an epoch."""
    drops = [round(m * (length.total_steps if m < 1 else length.steps_per_epoch)) for m in milestones]
    drops_so_far = sum(jnp.asarray(jnp.asarray(step) >= drop, jnp.float32) for drop in drops)
    return peak * step_factor**drops_so_far


_DECAYS: dict[str, Callable[..., ArrayLike]] = {
    "constant": _constant,
    "cosine": _cosine,
    "linear": _linear,
    "step": _stepwise,
}
_SHORTHANDS = {"milestones": "milestones", "step_factor": "step_factor"}


@dataclass(frozen=True)
class ScheduleShape:
    """A linear warm-up and then a decay, at any peak rate and for a run of any length."""

    decay: _Decay
    warmup_epochs: float

    @classmethod
    def from_settings(cls, settings: Settings) -> "ScheduleShape":
        """The shape that the `optimizer` section asks for."""
        name = settings.take("schedule")
        decay = Component("optimizer.schedule", name, _DECAYS[name], {}, bundled=True)
        return cls(decay.with_shorthands(settings, _SHORTHANDS).bind(), settings.take("warmup_epochs"))

    def schedule(self, peak: float, steps_per_epoch: int, epochs: int) -> optax.Schedule:
        """The rate as a function of the step, which counts from 0."""
        total = steps_per_epoch * epochs
        warmup = min(round(self.warmup_epochs * steps_per_epoch), total - 1)
        length = _Length(steps_per_epoch, total, warmup)

        def rate(step: ArrayLike) -> ArrayLike:
            return self.decay(step, peak, length) * jnp.minimum((step + 1) / (warmup + 1), 1)

        return rate


@dataclass(frozen=True)
class ScaledSchedule:
    """`peak * unit(step)`. The peak may be a traced value, so one compilation serves every rate."""

    peak: ArrayLike
    unit: optax.Schedule

    def __call__(self, step: ArrayLike) -> ArrayLike:
        return self.peak * self.unit(step)


def make_schedule(config: OptimizerConfig, steps_per_epoch: int, epochs: int) -> optax.Schedule:
    """Builds the schedule of a config.

    Args:
      config: the `optimizer` section.
      steps_per_epoch: the number of batches in an epoch.
      epochs: the length of the run.

    Returns:
      The learning rate as a function of the step, which counts from 0.
    """
    shape = ScheduleShape.from_settings(Settings(config, "optimizer"))
    return shape.schedule(config.learning_rate, steps_per_epoch, epochs)
