"""From the `optimizer` section of a config to an optax optimizer that is handed its rate."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from jaxgate._types import PyTree
from jaxgate.config import OptimizerConfig
from jaxgate.config.components import Component, Settings, Slot, accepts
from jaxgate.errors import InputError
from jaxgate.training import update_rules
from jaxgate.training.update_rules import Roles, ScaledSchedule

OPTIMIZER: Slot[optax.GradientTransformation] = Slot(
    "name",
    "options",
    {
        "sgd": update_rules.sgd,
        "adam": update_rules.adam,
        "adamw": partial(update_rules.adam, decoupled=True),
        "muon": update_rules.muon,
    },
    supplied=("learning_rate", "roles"),
)
BUNDLED_KEYS = ("momentum", "nesterov", "weight_decay", "decay_on")  # no other optimizer is given these
_KEEP_NESTED_STATE = ("sgd", "adam", "adamw")  # as stored checkpoints have it
_FAULTS = (TypeError, ValueError, AttributeError, KeyError)  # of an optimizer that cannot take a step


class RatedOptimizer(Protocol):
    """An optimizer for any learning rate. The step hands it the rate of its own state."""

    def __call__(self, rate: ArrayLike, /) -> optax.GradientTransformation:
        """The optimizer at this peak rate, which may be a traced value."""


Optimizer: TypeAlias = optax.GradientTransformation | RatedOptimizer


class _Configured(optax.GradientTransformationExtraArgs):
    """What `make_optimizer` returns. A running average would not follow updates that were scaled later."""

    scaled: RatedOptimizer


def at_rate(optimizer: Optimizer, rate: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """A `RatedOptimizer` is handed `rate`. A plain optax optimizer has its updates multiplied by it."""
    if isinstance(optimizer, _Configured):
        optimizer = optimizer.scaled
    if hasattr(optimizer, "update"):
        return optax.with_extra_args_support(update_rules.scale_updates(optimizer, rate))
    return optax.with_extra_args_support(optimizer(rate))


@dataclass(frozen=True)
class ScheduleShape:
    """A linear warm-up and then a decay, at any peak rate and for a run of any length."""

    decay: str
    warmup_epochs: float
    milestones: tuple[float, ...] = ()  # below 1 a share of the run, and otherwise an epoch
    step_factor: float = 1.0

    @classmethod
    def from_settings(cls, settings: Settings) -> "ScheduleShape":
        """The shape that the `optimizer` section asks for."""
        more = ("milestones", "step_factor") if settings.peek("schedule") == "step" else ()
        return cls(*map(settings.take, ("schedule", "warmup_epochs", *more)))

    def schedule(self, peak: float, updates_per_epoch: float, epochs: int) -> optax.Schedule:
        """The rate as a function of the update, which counts from 0."""
        total = max(1, round(updates_per_epoch * epochs))
        warmup = min(round(self.warmup_epochs * updates_per_epoch), total - 1)
        drops = [round(each * (total if each < 1 else updates_per_epoch)) for each in self.milestones]

        def decayed(update: ArrayLike) -> ArrayLike:
            if self.decay == "cosine":
                return optax.cosine_decay_schedule(peak, total - warmup)(jnp.maximum(update - warmup, 0))
            if self.decay == "linear":
                return optax.linear_schedule(peak, 0.0, total - warmup, warmup)(update)
            return peak * self.step_factor ** sum(jnp.float32(jnp.asarray(update) >= drop) for drop in drops)

        return lambda update: decayed(update) * jnp.minimum((update + 1) / (warmup + 1), 1)


class _Average(NamedTuple):
    updates: Array
    params: PyTree


def _keep_average(decay: float) -> optax.GradientTransformation:
    """Ends a chain. It weights the parameters after each update alone, so the initial ones leave no trace."""

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, _Average]:
        count = state.updates + 1
        share = (1 - decay) / -jnp.expm1(count * math.log(decay))
        average = optax.incremental_update(optax.apply_updates(params, updates), state.params, share)
        return updates, _Average(count, optax.tree.cast_like(average, state.params))

    def init(params: PyTree) -> _Average:
        exact = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.promote_types(leaf.dtype, jnp.float32)), params)
        return _Average(jnp.zeros((), jnp.int32), exact)

    return optax.GradientTransformation(init, update)


def averaged_params(opt_state: optax.OptState, params: PyTree) -> PyTree | None:
    """The weights that `optimizer.average` or a schedule-free optimizer keeps. None if there are none."""

    def states_of(kind: type) -> list[PyTree]:
        found = jax.tree.leaves(opt_state, lambda node: isinstance(node, kind))
        return [node for node in found if isinstance(node, kind)]

    if averages := states_of(_Average):
        return optax.tree.cast_like(averages[0].params, params)
    schedule_free = states_of(optax.contrib.ScheduleFreeState)
    for state in schedule_free:  # under `optax.partition`, each holds some of the parameters

        def average(z: PyTree, y: PyTree, b1: Array = state.b1) -> PyTree:
            if isinstance(z, optax.MaskedNode):
                return y
            b1 = jnp.expand_dims(b1, range(jnp.ndim(b1), y.ndim))  # a sweep has one for each run
            return ((y - (1 - b1) * z) / b1).astype(y.dtype)

        params = jax.tree.map(average, state.z, params, is_leaf=lambda z: isinstance(z, optax.MaskedNode))
    return params if schedule_free else None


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


def _update_once(optimizer: optax.GradientTransformation, params: PyTree, state: PyTree) -> PyTree:
    """On the loss |params|^2 / 2, whose gradient is `params`."""

    def loss(params: PyTree) -> Array:
        return optax.tree.norm(params, squared=True) / 2

    extras = {"value": loss(params), "grad": params, "value_fn": loss}
    updates, state = optax.with_extra_args_support(optimizer).update(params, state, params, **extras)
    return optax.apply_updates(params, updates), state


def _climbs(factory: Callable[[], optax.GradientTransformation]) -> bool:
    """Whether the first update that moves a parameter goes the way of its gradient."""
    params = {"kernel": jnp.ones((2, 2))}
    with suppress(*_FAULTS):  # it may be made for one model's parameters alone
        optimizer = factory()
        state = optimizer.init(params)
        for _ in range(64):
            moved, state = _update_once(optimizer, params, state)
            if change := (moved["kernel"] - 1).sum():
                return bool(change > 0)
    return False


@dataclass(frozen=True)
class OptimizerRecipe:
    """An optimizer and its schedule, for a run of any length and at any rate."""

    name: str
    factory: Callable[..., optax.GradientTransformation]
    shape: ScheduleShape
    accumulate: int
    average: float | None
    clip: float | None
    weight_decay: float | None = field(compare=False)  # if it may be a traced value; else `factory` holds it
    takes_a_number: bool = False  # and no schedule, as optax:sm3 does

    @classmethod
    def from_settings(
        cls, settings: Settings
    ) -> tuple["OptimizerRecipe", Component[optax.GradientTransformation]]:
        """The recipe that the `optimizer` section asks for, and the component behind it."""
        part = OPTIMIZER.fill(settings)
        if part.bundled:
            part = part.with_shorthands(settings, {key: key for key in BUNDLED_KEYS})
        shape = ScheduleShape("constant", 0.0)
        if accepts(part.factory, "learning_rate"):  # a few, such as polyak_sgd, find their own
            settings.take("learning_rate")
            shape = ScheduleShape.from_settings(settings)
        elif _climbs(part.bind()):
            raise InputError(
                f"the optimizer {part.name!r} takes no learning_rate, and would climb the loss. Name a "
                "function that chains it with optax.scale_by_learning_rate(learning_rate)"
            )
        options, decay = dict(part.options), part.options.get("weight_decay")
        if isinstance(decay, int | float) and (part.bundled or part.factory in vars(optax).values()):
            del options["weight_decay"]
        else:
            decay = None
        accumulate, average, clip = map(settings.take, ("accumulate", "average", "clip"))
        factory = partial(part.factory, **options)
        return cls(part.name, factory, shape, accumulate, average, clip, decay), part

    def schedule(self, peak: float, steps_per_epoch: int, epochs: int) -> optax.Schedule:
        """The rate as a function of the step, which counts batches from 0."""
        by_update = self.shape.schedule(peak, steps_per_epoch / self.accumulate, epochs)
        return by_update if self.accumulate == 1 else lambda step: by_update(step // self.accumulate)

    def make(
        self,
        unit: optax.Schedule,
        roles: Roles,
        rate: ArrayLike,
        step: Array | None = None,
        weight_decay: ArrayLike | None = None,
    ) -> optax.GradientTransformationExtraArgs:
        """The optimizer at the peak `rate`, where `unit` is `self.schedule` at a peak of 1.

        With `step`, the schedule goes by that. An optimizer's own count may lag, as under `MultiSteps`.
        """
        schedule = ScaledSchedule(rate, lambda count: unit(count * self.accumulate if step is None else step))
        given: dict[str, object] = {"roles": roles} if self.name in OPTIMIZER.bundled else {}
        if self.weight_decay is not None:
            given["weight_decay"] = self.weight_decay if weight_decay is None else weight_decay
        factory = partial(self.factory, **given)
        if self.takes_a_number:
            optimizer = optax.inject_hyperparams(lambda learning_rate: factory(learning_rate=learning_rate))(
                schedule
            )
        else:
            optimizer = factory(learning_rate=schedule) if accepts(factory, "learning_rate") else factory()
        if self.clip:
            optimizer = optax.chain(optax.clip_by_global_norm(self.clip), optimizer)
        if self.average:
            optimizer = optax.chain(optimizer, _keep_average(self.average))
        if self.accumulate > 1:
            steps = optax.MultiSteps(optimizer, self.accumulate)
            optimizer = optax.GradientTransformation(steps.init, steps.update)  # no single batch's loss
        return optax.with_extra_args_support(optimizer)

    def storable(self, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
        """What `make` gave, with a state that a checkpoint can hold. Its leaves keep their order."""
        return optimizer if self.name in _KEEP_NESTED_STATE else _with_flat_state(optimizer)

    def tried_on(self, params: PyTree) -> "OptimizerRecipe":
        """This recipe, in a form that can take a step on such `params`. Nothing is compiled."""

        def take_a_step(recipe: OptimizerRecipe, params: PyTree, rate: Array) -> PyTree:
            optimizer = recipe.storable(recipe.make(lambda _: 1.0, Roles(), rate, weight_decay=rate))
            return _update_once(optimizer, params, optimizer.init(params))

        if self.name in OPTIMIZER.bundled:  # only its options can be wrong, and a large model takes long
            params = {"kernel": jax.ShapeDtypeStruct((2, 2), jnp.float32)}
        errors = []
        for recipe in (self, replace(self, takes_a_number=True)):
            try:
                jax.eval_shape(partial(take_a_step, recipe), params, 1.0)
                return recipe
            except _FAULTS as error:
                errors.append(error)
        hint = ". One that reads the loss cannot accumulate" * (self.accumulate > 1)
        raise InputError(f"the optimizer {self.name!r} cannot take a step: {errors[0]}{hint}") from errors[0]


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
      no_decay: paths of parameters that the bundled optimizers spare, beyond what `decay_on` spares.

    Returns:
      An optax optimizer, whose `update` is called once for each batch.

    >>> optimizer = make_optimizer(OptimizerConfig(name="optax:lion", learning_rate=0.01))
    >>> params = {"kernel": jnp.zeros(2)}
    >>> updates, _ = optimizer.update({"kernel": jnp.ones(2)}, optimizer.init(params), params)
    >>> round(float(updates["kernel"][0]), 4)
    -0.01
    """
    recipe, _ = OptimizerRecipe.from_settings(Settings(config, "optimizer"))
    with suppress(InputError):  # it may be made for one model's parameters alone
        recipe = recipe.tried_on({"kernel": jax.ShapeDtypeStruct((2, 2), jnp.float32)})
    make = partial(recipe.make, recipe.schedule(1.0, steps_per_epoch, epochs), Roles(no_decay))

    def scaled(factor: ArrayLike) -> optax.GradientTransformationExtraArgs:
        def init(params: PyTree) -> PyTree:
            return jnp.zeros((), jnp.int32), make(factor * config.learning_rate).init(params)

        def update(grads: PyTree, state: PyTree, params: PyTree = None, **extras: object) -> PyTree:
            step, inner = state
            updates, inner = make(factor * config.learning_rate, step).update(grads, inner, params, **extras)
            return updates, (step + 1, inner)

        return optax.GradientTransformationExtraArgs(init, update)

    optimizer = _Configured(*scaled(1.0))
    optimizer.scaled = scaled
    return optimizer
