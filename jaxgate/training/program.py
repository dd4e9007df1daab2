"""The compiled functions of one recipe. All its seeds, learning rates and weight decays share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, TypedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float

from jaxgate._types import PyTree, Variables
from jaxgate.devices import sweep
from jaxgate.devices.mesh import Layout
from jaxgate.errors import InputError
from jaxgate.layers.calls import Path, frozen_gate_paths, is_layer_call
from jaxgate.models import check_model, count_parameters
from jaxgate.models.cost import Cost, estimate_cost
from jaxgate.runs.compiled import SharedProgram
from jaxgate.runs.scoring import Batch
from jaxgate.training.initialiser import Initialiser
from jaxgate.training.optimizers import Optimizer, averaged_params
from jaxgate.training.recipe import Recipe, ResolvedConfig
from jaxgate.training.step import TrainState, image_keys, init_state, make_train_step, step_keys
from jaxgate.training.update_rules import Roles, path_of

if TYPE_CHECKING:
    from flax.linen.module import InterceptorContext

_PROGRAMS_KEPT = 128


class RunState(TrainState):
    """A seed's state in the trainer. The decay is data, as the rate is, so one program serves every value."""

    weight_decay: Float[Array | np.ndarray, ""]


class Totals(TypedDict):
    """An epoch's running sums. They live on the device, so the loop need not wait for each step."""

    loss: Float[Array | np.ndarray, ""]
    accuracy: Float[Array | np.ndarray, ""]
    finite_steps: Float[Array | np.ndarray, ""]  # the steps before the loss stopped being finite


Carry = tuple[TrainState, Totals]
"""What one step hands to the next."""


def empty_totals() -> Totals:
    """The sums at the start of an epoch."""
    loss, accuracy, finite_steps = (np.zeros((), np.float32) for _ in range(3))
    return Totals(loss=loss, accuracy=accuracy, finite_steps=finite_steps)


def _watch_roles(initialise: Callable[[], Variables], params: PyTree) -> Roles:
    """Traces a model to find its frozen gates, its last layer, and the axes that `nn.scan` adds."""
    ranks = {path_of(keys): leaf.ndim for keys, leaf in jax.tree.leaves_with_path(params)}
    stack_axes: dict[Path, int] = {}
    with_kernels: list[Path] = []

    def watch(
        method: Callable[..., object], args: PyTree, kwargs: PyTree, context: "InterceptorContext"
    ) -> object:
        output, layer = method(*args, **kwargs), context.module
        if is_layer_call(context):
            for keys, leaf in jax.tree.leaves_with_path(layer.variables.get("params", {})):
                path = (*layer.path, *path_of(keys))
                if ranks.get(path, 0) > leaf.ndim + stack_axes.get(path, 0):
                    stack_axes[path] = ranks[path] - leaf.ndim
            if (*layer.path, "kernel") in ranks:
                with_kernels.append(layer.path)
        return output

    with nn.intercept_methods(watch):
        frozen = frozen_gate_paths(initialise)
    return Roles(frozen, with_kernels[-1] if with_kernels and "head" not in params else ("head",), stack_axes)


class Program:
    """Building one checks the recipe against the data, or raises InputError. It compiles nothing."""

    def __init__(self, recipe: Recipe, train_examples: int) -> None:
        self.recipe, self.model, self.scorer = recipe, recipe.model, recipe.scorer
        accumulate = recipe.optimizer.accumulate
        self.steps_per_epoch = train_examples // (recipe.batch_size * accumulate) * accumulate
        if not self.steps_per_epoch:
            raise InputError(
                f"a batch of {recipe.batch_size * accumulate} is more than the {train_examples} training "
                f"images; lower train.batch_size{' or optimizer.accumulate' if accumulate > 1 else ''}"
            )
        self.total_steps = self.steps_per_epoch * recipe.epochs
        self.weight_decay = np.array(recipe.optimizer.weight_decay or 0, np.float32)
        self._image_shape = self.scorer.preprocessing.image_shape
        self._classes = len(self.scorer.preprocessing.class_names)
        self.variable_shapes = check_model(self.model, self._image_shape, self._classes)
        if not self.variable_shapes.get("params"):
            raise InputError("the model has no parameters to train")
        self.parameters = count_parameters(self.variable_shapes["params"])
        self._optimizer = recipe.optimizer.tried_on(self.variable_shapes["params"])
        self._steps: dict[tuple[Layout, bool], jax.stages.Wrapped] = {}

    @cached_property
    def _make_optimizer(self) -> Callable[..., optax.GradientTransformation]:
        def initialise() -> Variables:
            return dict(self.model.init(jax.random.key(0), jnp.zeros((2, *self._image_shape)), train=False))

        unit = self._optimizer.schedule(1.0, self.steps_per_epoch, self.recipe.epochs)
        return partial(self._optimizer.make, unit, _watch_roles(initialise, self.variable_shapes["params"]))

    def optimizer(
        self, rate: ArrayLike, step: Array | None = None, weight_decay: ArrayLike | None = None
    ) -> optax.GradientTransformation:
        """The run's optimizer at this peak rate. `OptimizerRecipe.make` explains the rest."""
        return self._optimizer.storable(self._make_optimizer(rate, step, weight_decay))

    @cached_property
    def cost(self) -> Cost:
        """The work and the memory of one seed, roughly."""
        return estimate_cost(self.model, self.variable_shapes, self._image_shape)

    @cached_property
    def state_shapes(self) -> RunState:
        """A state with a shape in place of each array."""
        state = jax.eval_shape(lambda v: TrainState.create(v, self.optimizer), self.variable_shapes)
        return RunState(**vars(state), weight_decay=state.rate_scale)

    @cached_property
    def _initialise(self) -> Initialiser:
        def initialise(seed: Array, rate: Array) -> TrainState:
            return init_state(self.model, self.optimizer, self._image_shape, seed, rate, unbox=True)

        return Initialiser(initialise, np.uint32(0), np.float32(0))

    def initial_states(
        self,
        seeds: Sequence[int],
        learning_rate: float,
        starter: Callable[[Variables], Variables] | None = None,
    ) -> list[TrainState]:
        """One host state for each seed, with `starter` laid over its variables."""
        states: list[TrainState] = []
        for seed in seeds:
            state = self._initialise(np.uint32(seed), np.float32(learning_rate))
            if starter is not None:
                fresh, state = state, state.with_variables(starter(state.variables))
                if not all(jax.tree.leaves(jax.tree.map(np.array_equal, fresh.params, state.params))):
                    # The optimizer may have copied the weights, as a schedule-free one does.
                    opt_state = jax.jit(self.optimizer(state.rate_scale).init)(state.params)
                    state = state.replace(opt_state=jax.device_get(opt_state))
            states.append(RunState(**vars(state), weight_decay=self.weight_decay))
        return states

    @cached_property
    def _nested_opt_state(self) -> optax.OptState:
        """The shapes of the optimizer's state, in optax's own containers."""
        return jax.eval_shape(
            lambda params: self._make_optimizer(1.0).init(params), self.variable_shapes["params"]
        )

    def averaged(self, state: TrainState) -> TrainState | None:
        """A host state with the optimizer's averaged weights, and no more. None if it keeps none."""
        opt_state = jax.tree.unflatten(
            jax.tree.structure(self._nested_opt_state), jax.tree.leaves(state.opt_state)
        )
        params = averaged_params(opt_state, state.params)
        return None if params is None else state.replace(params=jax.device_get(params), opt_state=())

    def shared_step(self, layout: Layout, learns: bool = True) -> SharedProgram:
        """`step`, compiled only if this process has not compiled the same operations."""
        return SharedProgram(self.step(layout, learns), layout, self.recipe.arithmetic)

    def step(self, layout: Layout, learns: bool = True) -> jax.stages.Wrapped:
        """`step(carry, batch) -> carry`, over the layout's lanes. Unless it `learns`, weights stay."""
        if (layout, learns) not in self._steps:
            self._steps[layout, learns] = self._lift_step(layout, learns)
        return self._steps[layout, learns]

    def _lift_step(self, layout: Layout, learns: bool) -> jax.stages.Wrapped:
        recipe = self.recipe

        def one_seed(carry: Carry, batch: Batch) -> Carry:
            (state, totals), images = carry, batch["image"]
            if "mirrored" in batch:  # the feed marks these images under data.alternate_flips
                images = jnp.where(batch["mirrored"][:, None, None, None], images[:, :, ::-1], images)
            # The batches of one update are cropped and flipped as the parts of one large batch would be.
            parts = recipe.optimizer.accumulate
            update, part = (state.step, 0) if parts == 1 else divmod(state.step, parts)
            images = recipe.augment(images, image_keys(step_keys(state.seed, update)[0], len(images), part))
            optimizer: Optimizer = optax.set_to_zero()
            if learns:
                decay = state.weight_decay if isinstance(state, RunState) else None
                optimizer = partial(self.optimizer, step=state.step, weight_decay=decay)
            train_step = make_train_step(
                self.model,
                optimizer,
                batch_augment=recipe.batch_augment,
                num_classes=self._classes,
                loss=recipe.loss,
                label_smoothing=recipe.label_smoothing,
                fast_paths=self.scorer.fast_paths and layout.keeps_batch_whole,
                for_cpu=layout.on_cpu,
            )
            state, metrics = train_step(state, {"image": images, "label": batch["label"]})
            loss = totals["loss"] + metrics["loss"]
            return state, Totals(
                loss=loss,
                accuracy=totals["accuracy"] + metrics["accuracy"],
                finite_steps=totals["finite_steps"] + jnp.isfinite(loss),
            )

        return sweep.lift(one_seed, layout, donate=True, arithmetic=recipe.arithmetic)


@dataclass(frozen=True)
class _ProgramKey:
    identity: str
    weight_decay: float | None
    train_examples: int
    recipe: Recipe = field(compare=False)


@lru_cache(maxsize=_PROGRAMS_KEPT)
def _kept_program(key: _ProgramKey) -> Program:
    return Program(key.recipe, key.train_examples)


def program_for(resolved: ResolvedConfig, train_examples: int) -> Program:
    """Only a trace shows what a part of the user's does now, so a recipe with one gets a new program."""
    recipe = resolved.recipe
    if not resolved.is_bundled:
        return Program(recipe, train_examples)
    return _kept_program(_ProgramKey(recipe.identity, recipe.optimizer.weight_decay, train_examples, recipe))
