"""The compiled functions of one arm. All its seeds and learning rates share them."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgate.config import Config
from jaxgate.data import Dataset, Preprocessing, Split
from jaxgate.data.augment import Augment
from jaxgate.devices import sweep
from jaxgate.devices.mesh import Layout, choose_layout
from jaxgate.errors import InputError
from jaxgate.layers.calls import frozen_gate_paths
from jaxgate.models import build_model, check_model, count_parameters
from jaxgate.models.cost import Cost, estimate_cost
from jaxgate.models.parts import import_factory
from jaxgate.training.feeds import evaluation_batches
from jaxgate.training.optimizers import make_optimizer
from jaxgate.training.state import TrainState, init_state
from jaxgate.training.step import Batch, make_eval_step, make_train_step

_PROGRAMS_KEPT = 4
_programs: OrderedDict[Any, "Program"] = OrderedDict()


def empty_totals() -> dict[str, np.ndarray]:
    """An epoch's running sums. They live on the device, so the loop need not wait for each step."""
    return {name: np.zeros((), np.float32) for name in ("loss", "accuracy", "finite_steps")}


class Program:
    """Building one checks the config against the data and the devices, and compiles nothing."""

    def __init__(self, config: Config, preprocessing: Preprocessing, train_examples: int) -> None:
        self._config, self.preprocessing = config, preprocessing
        self.steps_per_epoch = train_examples // config.train.batch_size
        if not self.steps_per_epoch:
            raise InputError(
                f"a batch of {config.train.batch_size} is more than the {train_examples} training images; "
                "lower train.batch_size"
            )
        self.total_steps = self.steps_per_epoch * config.train.epochs
        shape, classes = preprocessing.image_shape, len(preprocessing.class_names)
        dtype = jnp.bfloat16 if config.train.dtype == "bfloat16" else None
        self.model = build_model(config.model, classes, dtype=dtype)
        self.variable_shapes = check_model(self.model, shape, classes)
        if not self.variable_shapes.get("params"):
            raise InputError("the model has no parameters to train")
        self.parameters = count_parameters(self.variable_shapes["params"])
        self.compiled_layouts: set[Layout] = set()
        self._lifted: dict[Layout, tuple[Any, Any]] = {}

    @cached_property
    def cost(self) -> Cost:
        return estimate_cost(self.model, self.variable_shapes, self.preprocessing.image_shape)

    @cached_property
    def optimizer(self) -> Any:
        """At a learning rate of 1. Each state's `rate_scale` holds the real one."""
        images = jnp.zeros((2, *self.preprocessing.image_shape))
        frozen = frozen_gate_paths(lambda: self.model.init(jax.random.key(0), images, train=False))
        unit = self._config.optimizer.model_copy(update={"learning_rate": 1.0})
        return make_optimizer(unit, self.steps_per_epoch, self._config.train.epochs, frozen)

    def layout(self, config: Config) -> Layout:
        return choose_layout(
            config.mesh,
            len(config.seeds),
            config.images_per_batch,
            lambda size: self.cost.bytes_per_seed(size),
        )

    def _init_one(self, seed: Any) -> TrainState:
        return init_state(self.model, self.optimizer, self.preprocessing.image_shape, seed)

    @cached_property
    def state_shapes(self) -> TrainState:
        return jax.eval_shape(lambda v: TrainState.create(v, self.optimizer), self.variable_shapes)

    @cached_property
    def _init(self) -> Any:
        return jax.jit(jax.vmap(self._init_one))

    def initial_states(self, seeds: Sequence[int], learning_rate: float, layout: Layout) -> list[TrainState]:
        """Host states. Each process makes the same ones on its own device."""
        states, width = [], layout.seeds_per_device
        for start in range(0, len(seeds), width):
            group = seeds[start : start + width]
            stacked = jax.device_get(self._init(np.resize(np.array(group, np.uint32), width)))
            states += [jax.tree.map(lambda x, i=i: np.array(x[i]), stacked) for i in range(len(group))]
        return [state.replace(rate_scale=np.array(learning_rate, np.float32)) for state in states]

    def lifted(self, layout: Layout) -> tuple[Any, Any]:
        """`step((state, totals), batch)` and `evaluate(variables, batch)` over the layout's lanes."""
        if layout not in self._lifted:
            config = self._config
            # The fast kernels walk along the batch, which would gather a sharded one.
            fast = config.train.fast_paths and layout.data_shards == 1
            step = make_train_step(
                self.model,
                self.optimizer,
                augment=Augment(self.preprocessing, config.data.crop_padding, config.data.flip),
                label_smoothing=config.train.label_smoothing,
                fast_paths=fast,
            )

            def accumulate(carry: Any, batch: Batch) -> Any:
                state, metrics = step(carry[0], batch)
                totals = {name: carry[1][name] + value for name, value in metrics.items()}
                return state, totals | {
                    "finite_steps": carry[1]["finite_steps"] + jnp.isfinite(totals["loss"])
                }

            evaluate = make_eval_step(self.model, self.preprocessing.normalise, fast)
            self._lifted[layout] = sweep.lift(accumulate, layout, donate=True), sweep.lift(evaluate, layout)
        return self._lifted[layout]

    def evaluate(self, variables: Sequence[Any], split: Split, layout: Layout) -> list[dict[str, Any]]:
        """Each seed's accuracy and mean loss over every example. A loss that is not finite is None."""
        placed, train = sweep.place(variables, layout), self._config.train
        batches = evaluation_batches(split, train.eval_batch_size or train.batch_size, layout)
        sums = sweep.fetch(
            [self.lifted(layout)[1](placed, batch) for batch in batches], layout, len(variables)
        )
        scores = []
        for lane in sums:
            loss, correct, count = (
                sum(float(b[key]) for b in lane) for key in ("loss", "correct", "examples")
            )
            mean_loss = loss / count if np.isfinite(loss) else None
            scores.append({"accuracy": correct / count, "loss": mean_loss, "examples": int(count)})
        return scores


def program_for(config: Config, dataset: Dataset) -> Program:
    """Reuses a recent program whose config differs only in what is not compiled in."""
    if dataset.foreign is not None and config.foreign_per_batch > len(dataset.foreign):
        raise InputError(f"data.mix_ratio asks for more than the {len(dataset.foreign)} images of mix_source")
    compiled_in: Any = {"model": True, "train": True, "optimizer": True, "data": {"crop_padding", "flip"}}
    settings = config.model_dump_json(include=compiled_in, exclude={"optimizer": {"learning_rate"}})
    names = (config.model.name, config.model.norm, config.model.attention or "", config.model.block)
    # A notebook may redefine its own layer under the same name.
    own_code = tuple(import_factory(name) for name in names if ":" in name)
    key = (settings, dataset.preprocessing, len(dataset.train), own_code)
    if key not in _programs:
        _programs[key] = Program(config, dataset.preprocessing, len(dataset.train))
    _programs.move_to_end(key)
    while len(_programs) > _PROGRAMS_KEPT:
        _programs.popitem(last=False)
    return _programs[key]
