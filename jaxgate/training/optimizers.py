"""The optimizer's slot: from a config to an optax optimizer that is handed its rate."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from jaxgate._types import PyTree
from jaxgate.config import OptimizerConfig
from jaxgate.config.components import Component, Settings, Slot, accepts
from jaxgate.errors import InputError
from jaxgate.layers.calls import Path
from jaxgate.training import update_rules
from jaxgate.training.schedules import ScaledSchedule, ScheduleShape, make_schedule

__all__ = [
    "OPTIMIZER",
    "Optimizer",
    "OptimizerRecipe",
    "RatedOptimizer",
    "at_rate",
    "make_optimizer",
    "make_schedule",
]

OPTIMIZER: Slot[optax.GradientTransformation] = Slot(
    "name",
    "options",
    {
        "sgd": update_rules.sgd,
        "adam": update_rules.adam,
        "adamw": partial(update_rules.adam, decoupled=True),
        "muon": update_rules.muon,
    },
    supplied=("learning_rate", "spared"),
)
BUNDLED_KEYS = ("momentum", "nesterov", "weight_decay", "decay_on")  # no other optimizer is given these
_SHORTHANDS = {key: key for key in BUNDLED_KEYS}
_KEEP_NESTED_STATE = ("sgd", "adam", "adamw")  # as stored checkpoints have it


class RatedOptimizer(Protocol):
    """An optimizer for any learning rate. The step hands it the rate of its own state."""

    def __call__(self, rate: ArrayLike, /) -> optax.GradientTransformation:
        """The optimizer at this peak rate, which may be a traced value."""


Optimizer: TypeAlias = optax.GradientTransformation | RatedOptimizer


def at_rate(optimizer: Optimizer, rate: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """A `RatedOptimizer` is handed `rate`. A plain optax optimizer has its updates multiplied by it."""
    if hasattr(optimizer, "update"):
        return optax.with_extra_args_support(update_rules.scale_updates(optimizer, rate))
    return optax.with_extra_args_support(optimizer(rate))


def _with_flat_state(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """The same optimizer, with its state as a list of plain arrays, which any checkpoint can hold."""
    inner = optax.with_extra_args_support(optimizer)

    def is_key(leaf: Array) -> bool:
        return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)

    def to_plain(state: PyTree) -> list[Array]:
        leaves = map(jnp.asarray, jax.tree.leaves(state))
        return [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in leaves]

    def update(grads: PyTree, plain: list[Array], params: PyTree, **extras: object) -> tuple[PyTree, PyTree]:
        shapes, structure = jax.tree.flatten(jax.eval_shape(inner.init, params))
        leaves = [
            jax.random.wrap_key_data(leaf) if is_key(shape) else leaf
            for leaf, shape in zip(plain, shapes, strict=True)
        ]
        updates, state = inner.update(grads, jax.tree.unflatten(structure, leaves), params, **extras)
        return updates, [new.astype(old.dtype) for new, old in zip(to_plain(state), plain, strict=True)]

    return optax.GradientTransformationExtraArgs(lambda params: to_plain(inner.init(params)), update)


def _try_one_update(optimizer: RatedOptimizer, params: PyTree) -> None:
    def update(params: PyTree, rate: Array) -> PyTree:
        made = at_rate(optimizer, rate)
        extras = {"value": rate, "grad": params, "value_fn": optax.tree.norm}
        return optax.apply_updates(params, made.update(params, made.init(params), params, **extras)[0])

    jax.eval_shape(update, params, 1.0)


@dataclass(frozen=True)
class OptimizerRecipe:
    """An optimizer and its schedule, for a run of any length and at any rate."""

    name: str
    factory: Callable[..., optax.GradientTransformation]
    shape: ScheduleShape

    @classmethod
    def from_settings(
        cls, settings: Settings
    ) -> tuple["OptimizerRecipe", Component[optax.GradientTransformation]]:
        """The recipe that the `optimizer` section asks for, and the component behind it."""
        part = OPTIMIZER.fill(settings)
        if part.bundled:
            part = part.with_shorthands(settings, _SHORTHANDS)
        if accepts(part.factory, "learning_rate"):  # a few, such as polyak_sgd, find their own
            settings.take("learning_rate")
        return cls(part.name, part.bind(), ScheduleShape.from_settings(settings)), part

    def make(
        self, rate: optax.ScalarOrSchedule, spared: Collection[Path] = ()
    ) -> optax.GradientTransformation:
        """The optimizer at `rate`. A bundled one does not decay the parameters in `spared`."""
        given: dict[str, object] = {"learning_rate": rate} if accepts(self.factory, "learning_rate") else {}
        if self.name in OPTIMIZER.bundled and accepts(self.factory, "spared"):
            given["spared"] = spared
        return self.factory(**given)

    def for_any_rate(self, unit: optax.Schedule, params: PyTree, spared: Collection[Path]) -> RatedOptimizer:
        """Fits the recipe to one run, and checks that it can take a step. Nothing is compiled.

        Args:
          unit: the run's schedule at a peak rate of 1.
          params: the shapes of the model's parameters.
          spared: parameters that must not decay.

        Raises:
          InputError: if the factory does not give an optimizer that works.
        """
        if self.name in _KEEP_NESTED_STATE:
            return lambda rate: self.make(ScaledSchedule(rate, unit), spared)

        def given_the_schedule(rate: ArrayLike) -> optax.GradientTransformation:
            return _with_flat_state(self.make(ScaledSchedule(rate, unit)))

        def given_each_steps_rate(rate: ArrayLike) -> optax.GradientTransformation:
            at_one_rate = optax.inject_hyperparams(lambda learning_rate: self.make(learning_rate))
            return _with_flat_state(at_one_rate(ScaledSchedule(rate, unit)))

        errors = []
        for optimizer in (given_the_schedule, given_each_steps_rate):  # optax:sm3 takes only a number
            try:
                _try_one_update(optimizer, params)
                return optimizer
            except (TypeError, ValueError, AttributeError) as error:
                errors.append(error)
        raise InputError(f"the optimizer {self.name!r} cannot take a step: {errors[0]}") from errors[0]


def make_optimizer(
    config: OptimizerConfig,
    steps_per_epoch: int = 1,
    epochs: int = 1,
    no_decay: Collection[tuple[str, ...]] = (),
) -> optax.GradientTransformation:
    """Builds the optimizer of a config, with its schedule, for a training loop of your own.

    Args:
      config: the `optimizer` section.
      steps_per_epoch: the number of batches in an epoch.
      epochs: the length of the run.
      no_decay: paths of parameters that `sgd`, `adam` and `adamw` spare, beyond what `decay_on` spares.

    Returns:
      An optax optimizer.

    >>> optimizer = make_optimizer(OptimizerConfig(name="optax:lion", learning_rate=0.01))
    >>> params = {"kernel": jnp.zeros(2)}
    >>> updates, _ = optimizer.update({"kernel": jnp.ones(2)}, optimizer.init(params), params)
    >>> round(float(updates["kernel"][0]), 4)
    -0.01
    """
    recipe, _ = OptimizerRecipe.from_settings(Settings(config, "optimizer"))
    unit = recipe.shape.schedule(1.0, steps_per_epoch, epochs)
    return recipe.make(ScaledSchedule(config.learning_rate, unit), no_decay)
