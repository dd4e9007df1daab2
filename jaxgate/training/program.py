"""The compiled functions of one recipe. All its seeds and learning rates share them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxgate.devices import sweep
from jaxgate.devices.mesh import Layout
from jaxgate.errors import InputError
from jaxgate.layers.calls import frozen_gate_paths
from jaxgate.models import check_model, count_parameters
from jaxgate.models.cost import Cost, estimate_cost
from jaxgate.runs.scoring import Batch, Scorer
from jaxgate.training.optimizers import RatedOptimizer
from jaxgate.training.recipe import Recipe, ResolvedConfig
from jaxgate.training.step import TrainState, init_state, make_train_step

# A study comes back to each of its arms in every round, and should not compile them again.
_PROGRAMS_KEPT = 32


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


class Program:
    """Building one checks the recipe against the data, and compiles nothing.

    Args:
      recipe: the model, the optimizer and the rest.
      train_examples: the size of the training split.

    Raises:
      InputError: if the model cannot run, or a batch is larger than the training split.
    """

    def __init__(self, recipe: Recipe, train_examples: int) -> None:
        self.recipe = recipe
        self.model = recipe.model
        self.steps_per_epoch = train_examples // recipe.batch_size
        if not self.steps_per_epoch:
            raise InputError(
                f"a batch of {recipe.batch_size} is more than the {train_examples} training images; "
                "lower train.batch_size"
            )
        self.total_steps = self.steps_per_epoch * recipe.epochs
        self._image_shape = recipe.preprocessing.image_shape
        self._classes = len(recipe.preprocessing.class_names)
        self.variable_shapes = check_model(self.model, self._image_shape, self._classes)
        if not self.variable_shapes.get("params"):
            raise InputError("the model has no parameters to train")
        self.parameters = count_parameters(self.variable_shapes["params"])
        self.optimizer = self._fit_optimizer()
        self.scorer = Scorer(
            self.model,
            recipe.preprocessing,
            recipe.eval_batch_size,
            recipe.fast_paths,
            recipe.score_with_mirror,
            recipe.arithmetic,
        )
        self.compiled_layouts: set[Layout] = set()
        self._steps: dict[Layout, jax.stages.Wrapped] = {}

    def _fit_optimizer(self) -> RatedOptimizer:
        params, optimizer = self.variable_shapes["params"], self.recipe.optimizer
        has_gates = any(path[-1].key == "gate_bias" for path, _ in jax.tree.leaves_with_path(params))
        frozen = frozen_gate_paths(lambda: self._initial_variables()) if has_gates else []
        unit = optimizer.shape.schedule(1.0, self.steps_per_epoch, self.recipe.epochs)
        return optimizer.for_any_rate(unit, params, frozen)

    def _initial_variables(self) -> object:
        return self.model.init(jax.random.key(0), jnp.zeros((2, *self._image_shape)), train=False)

    @cached_property
    def cost(self) -> Cost:
        """The work and the memory of one seed, roughly."""
        return estimate_cost(self.model, self.variable_shapes, self._image_shape)

    @cached_property
    def state_shapes(self) -> TrainState:
        """A state with a shape in place of each array."""
        return jax.eval_shape(lambda v: TrainState.create(v, self.optimizer), self.variable_shapes)

    @cached_property
    def _initialise(self) -> jax.stages.Wrapped:
        def initialise(seed: Array, rate: Array) -> TrainState:
            return init_state(self.model, self.optimizer, self._image_shape, seed, rate, unbox=True)

        # This runs once for each seed. LLVM's full optimisation would take ten times as long to compile it,
        # for the same bits. Level 0 would round differently.
        options = {"xla_backend_optimization_level": 1} if jax.default_backend() == "cpu" else None
        return jax.jit(jax.vmap(initialise, (0, None)), compiler_options=options)

    def initial_states(
        self, seeds: Sequence[int], learning_rate: float, layout: Layout | None = None
    ) -> list[TrainState]:
        """One host state for each seed. Each process makes the same ones on its own device.

        They are made one at a time, or as many at once as `layout` has on a device.
        """
        states, width = [], layout.seeds_per_device if layout else 1
        for start in range(0, len(seeds), width):
            group = seeds[start : start + width]
            padded = np.resize(np.array(group, np.uint32), width)
            stacked = jax.device_get(self._initialise(padded, np.float32(learning_rate)))
            states += [jax.tree.map(lambda x, i=i: np.array(x[i]), stacked) for i in range(len(group))]
        return states

    def step(self, layout: Layout) -> jax.stages.Wrapped:
        """`step(carry, batch) -> carry`, over the layout's lanes."""
        if layout not in self._steps:
            self._steps[layout] = self._lift_step(layout)
        return self._steps[layout]

    def _lift_step(self, layout: Layout) -> jax.stages.Wrapped:
        recipe = self.recipe
        train_step = make_train_step(
            self.model,
            self.optimizer,
            augment=recipe.augment,
            batch_augment=recipe.batch_augment,
            num_classes=self._classes,
            loss=recipe.loss,
            label_smoothing=recipe.label_smoothing,
            fast_paths=recipe.fast_paths and layout.keeps_batch_whole,
            for_cpu=layout.on_cpu,
        )

        def accumulate(carry: Carry, batch: Batch) -> Carry:
            state, totals = carry
            if "mirrored" in batch:  # the feed marks these images under data.alternate_flips
                mirrored, images = batch["mirrored"][:, None, None, None], batch["image"]
                batch = {**batch, "image": jnp.where(mirrored, images[:, :, ::-1], images)}
            state, metrics = train_step(state, batch)
            loss = totals["loss"] + metrics["loss"]
            return state, Totals(
                loss=loss,
                accuracy=totals["accuracy"] + metrics["accuracy"],
                finite_steps=totals["finite_steps"] + jnp.isfinite(loss),
            )

        return sweep.lift(accumulate, layout, donate=True, arithmetic=recipe.arithmetic)


@dataclass(frozen=True)
class _ProgramKey:
    identity: str
    train_examples: int
    own_objects: tuple[int, ...]  # a class that was defined again may differ in ways that no hash shows
    recipe: Recipe = field(compare=False)  # also keeps those objects alive


@lru_cache(maxsize=_PROGRAMS_KEPT)
def _cached_program(key: _ProgramKey) -> Program:
    return Program(key.recipe, key.train_examples)


def program_for(resolved: ResolvedConfig, train_examples: int) -> Program:
    """A program for the recipe. A recent one is used again if it was made for the same recipe."""
    own_objects = []
    for part in resolved.components:
        own_objects += [
            id(value) for value in (part.factory, *part.table_options.values()) if callable(value)
        ]
    recipe = resolved.recipe
    return _cached_program(_ProgramKey(recipe.identity, train_examples, tuple(own_objects), recipe))
