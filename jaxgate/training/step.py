"""One seed's state, and its training step as a pure function."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int, Key, UInt32

from jaxgate._kernels.dispatch import call_with_fast_forms
from jaxgate._types import PyTree, Variables
from jaxgate.data.augment import BatchAugment, Targets
from jaxgate.layers.moments import at_least_float32
from jaxgate.models.backbone import Backbone, Logits
from jaxgate.runs.scoring import Batch
from jaxgate.training.optimizers import Optimizer, at_rate, averaged_params

if TYPE_CHECKING:
    from flax.linen.module import Interceptor, InterceptorContext

Metrics = dict[str, Array]

# The images' keys are folded with their positions in the batch, which never reach this number.
_BATCH_AUGMENT_STREAM = 2**31 - 1


class TrainState(struct.PyTreeNode):
    """One seed's state, as a pytree.

    Attributes:
      step: the number of steps taken.
      seed: with `step`, the source of all randomness in a step.
      rate_scale: the peak learning rate, for an optimizer that is a function of it. A plain optax optimizer
        has its updates multiplied by it. Either way, one compilation serves every rate.
      params: the trained parameters.
      batch_stats: the norms' running statistics. Empty for a model that has none.
      collections: any other variable collections.
      opt_state: the optimizer's state.
    """

    step: Int[Array, ""]
    seed: UInt32[Array, ""]
    rate_scale: Float[Array, ""]
    params: PyTree
    batch_stats: PyTree
    collections: Variables
    opt_state: optax.OptState

    @classmethod
    def create(
        cls,
        variables: Mapping[str, PyTree],
        optimizer: Optimizer,
        seed: int | jax.Array = 0,
        rate_scale: float | jax.Array = 1.0,
    ) -> "TrainState":
        """The state at step 0, for a model's `variables`. The other arguments are as for `init_state`."""
        rate = jnp.asarray(rate_scale, jnp.float32)
        return cls(
            step=jnp.zeros((), jnp.int32),
            seed=jnp.asarray(seed, jnp.uint32),
            rate_scale=rate,
            params={},
            batch_stats={},
            collections={},
            opt_state=at_rate(optimizer, rate).init(variables["params"]),
        ).with_variables(variables)

    @property
    def variables(self) -> Variables:
        """What `model.apply` takes."""
        statistics = {"batch_stats": self.batch_stats} if self.batch_stats else {}
        return {"params": self.params, **statistics, **self.collections}

    @property
    def averaged_params(self) -> PyTree:
        """The weights to score: those of a schedule-free optimizer or a running average, or else `params`."""
        averaged = averaged_params(self.opt_state, self.params)
        return self.params if averaged is None else averaged

    def with_variables(self, variables: Mapping[str, PyTree]) -> "TrainState":
        """This state, with every collection replaced by those of `variables`."""
        others = {name: value for name, value in variables.items() if name not in ("params", "batch_stats")}
        return self.replace(
            params=variables["params"], batch_stats=variables.get("batch_stats", {}), collections=others
        )


def seed_key(seed: int | jax.Array) -> Key[Array, ""]:
    """The random key of a seed."""
    # Threefry gives the same numbers under vmap and sharding; the TPU's own generators do not.
    return jax.random.key(seed, impl="threefry2x32")


def init_state(
    model: nn.Module,
    optimizer: Optimizer,
    example: PyTree = None,
    seed: int | jax.Array = 0,
    rate_scale: float | jax.Array = 1.0,
    *,
    unbox: bool = False,
    image_shape: tuple[int, ...] | None = None,
) -> TrainState:
    """Initialises one seed. `jax.vmap` over `seed` gives a sweep's states.

    Args:
      model: a module that is called as `model(x, train=False)`.
      optimizer: the one that `make_train_step` is given.
      example: a batch of inputs of any type, such as tokens, or a whole batch as the step takes it. Or one
        float32 image's height, width and channels.
      seed: decides the initial weights, and all randomness in the steps.
      rate_scale: see `TrainState`.
      unbox: whether to drop the annotations of `with_partitioning`, as the trainer does.
      image_shape: that shape, in place of `example`.

    Returns:
      The state at step 0.
    """
    example = example if image_shape is None else image_shape
    if example is None:
        raise TypeError("init_state needs an example: a batch, or the shape of one image")
    if isinstance(example, tuple | list) and all(isinstance(side, Integral) for side in example):
        example = jax.ShapeDtypeStruct((2, *example), jnp.float32)
    elif isinstance(example, Mapping) and example.keys() >= {"image", "label"}:
        example = example["image"]

    def as_array(x: PyTree) -> Array:
        return jnp.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else jnp.asarray(x)

    variables = model.init(seed_key(seed), jax.tree.map(as_array, example), train=False)
    return TrainState.create(nn.unbox(variables) if unbox else variables, optimizer, seed, rate_scale)


class Loss(Protocol):
    """What `train.loss` names. Its `train.loss_options` reach it as further keywords."""

    def __call__(self, logits: Logits, targets: Targets, /) -> Float[Array, " batch"]:
        """One loss for each example. The targets are class probabilities, already mixed and smoothed.

        `make_train_step` says when a loss gets the labels themselves.
        """


def cross_entropy(logits: Logits, targets: Targets) -> Float[Array, " batch"]:
    """-sum(targets * log softmax(logits)), for each example."""
    return optax.softmax_cross_entropy(logits, targets)


def _takes_probabilities(loss: Loss, logits: Logits) -> bool:
    try:
        return jax.eval_shape(lambda x: loss(x, x), logits).shape == logits.shape[:-1]
    except (TypeError, ValueError, IndexError, AssertionError):
        return False


def _class_sums(logits: Logits, labels: Array, targets: Targets, loss: Loss, smoothing: float) -> Metrics:
    counted, classes = ~(labels < 0), labels.astype(jnp.int32)
    takes_targets = loss is cross_entropy or smoothing or _takes_probabilities(loss, logits)
    losses = loss(logits, optax.smooth_labels(targets, smoothing) if takes_targets else labels)
    if losses.shape != labels.shape:
        raise ValueError(f"the loss must have the labels' shape, {labels.shape}; got {losses.shape}")
    right = targets.any(-1) & (logits.argmax(-1) == targets.argmax(-1)) & jnp.isfinite(logits).all(-1)
    correct, examples = (counted & right).sum(dtype=jnp.float32), counted.sum(dtype=jnp.float32)
    if not takes_targets:  # only the loss knows what a negative label means
        accuracy = correct * labels.size / jnp.maximum(examples, 1)
        return {"loss": losses.sum(), "accuracy": accuracy, "examples": jnp.float32(labels.size)}
    has_logit = (classes < logits.shape[-1]) & (labels == classes)
    return {
        "loss": jnp.where(counted, jnp.where(has_logit, losses, jnp.nan), 0).sum(),
        "accuracy": correct,
        "examples": examples,
    }


def _sums(outputs: PyTree, batch: Batch, loss: Loss, smoothing: float, are_mixed: bool) -> Metrics:
    """The metrics summed over the examples, and the number of "examples"."""
    outputs, labels = jax.tree.map(at_least_float32, outputs), batch["label"]
    shape: tuple[int, ...] = getattr(outputs, "shape", ())
    label_shape = getattr(labels, "shape", None)
    one_for_each_row = len(shape) > 1 and shape[-1] > 1 and label_shape == shape[:-1]
    needs_classes = loss is cross_entropy or smoothing or are_mixed
    if one_for_each_row and (needs_classes or jnp.issubdtype(labels.dtype, jnp.integer)):
        targets = batch["target"] if are_mixed else labels[..., None] == jnp.arange(shape[-1])
        return _class_sums(outputs, labels, targets.astype(outputs.dtype), loss, smoothing)
    if needs_classes:
        raise ValueError(
            f"the cross-entropy, label smoothing and batch_augment need two or more logits, and one class "
            f"for each row of them; got outputs of shape {shape} and labels of shape {label_shape}. For "
            "other labels, give make_train_step a loss of your own"
        )
    losses = loss(outputs, labels)
    if shape and losses.shape != shape[: losses.ndim]:  # as when [batch, 1] and [batch] have been broadcast
        raise ValueError(f"outputs of shape {shape} gave losses of shape {losses.shape}")
    return {"loss": losses.sum(), "examples": jnp.float32(losses.size)}


def _is_sown(collection: PyTree) -> bool:
    """`sow` appends to tuples, so such a collection would grow with each step."""
    leaves = jax.tree.leaves(collection, lambda node: type(node) is tuple)
    return bool(leaves) and all(type(leaf) is tuple for leaf in leaves)


def step_keys(seed: Array, step: Array) -> tuple[Key[Array, ""], Key[Array, ""]]:
    """The keys of a step's augmentation, and of its model."""
    augment_key, model_key = jax.random.split(jax.random.fold_in(seed_key(seed), step))
    return augment_key, model_key


def image_keys(key: Key[Array, ""], count: int, part: int | Array) -> Key[Array, " count"]:
    """The keys of the images in one of a batch's equal parts. They do not depend on how it was divided."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, part * count + jnp.arange(count))


def _refuse_local_statistics(axis_name: str | None) -> "Interceptor":
    def guard(
        method: Callable[..., object], args: PyTree, kwargs: PyTree, context: "InterceptorContext"
    ) -> object:
        layer = context.module
        if axis_name and isinstance(layer, nn.BatchNorm) and layer.axis_name is None:
            raise ValueError(
                f"{'/'.join(layer.path)} needs axis_name={axis_name!r}, or each device would keep its own "
                "batch_stats. For per-device statistics set stats_group_size as well."
            )
        return method(*args, **kwargs)

    return guard


def make_train_step(
    model: nn.Module,
    optimizer: Optimizer,
    *,
    augment: Callable[[Array, Array], Array] | None = None,
    label_smoothing: float = 0.0,
    objective: Callable[[PyTree, Batch], Metrics] | None = None,
    axis_name: str | None = None,
    fast_paths: bool = True,
    loss: Loss = cross_entropy,
    batch_augment: BatchAugment | None = None,
    num_classes: int | None = None,
    for_cpu: bool = False,
) -> Callable[[TrainState, Batch], tuple[TrainState, Metrics]]:
    """Builds one seed's training step, for you to `jit`, `vmap` or `pmap`.

    Args:
      model: any module with `__call__(x, *, train)` that returns logits, or what `loss` takes.
      optimizer: an optax optimizer, whose updates are multiplied by the state's `rate_scale`. Or a function
        from a rate to an optimizer, such as `optax.lion`, which is handed the `rate_scale`.
      augment: maps images, and one random key for each, to the network's input.
      label_smoothing: the share of each target that is spread over all the classes.
      objective: replaces the loss and the accuracy. It maps the model's outputs, and the batch as the model
        saw it, to batch means, of which "loss" is minimised.
      axis_name: the batch axis of your `pmap` or `shard_map`. Leave it None under `jit`, shardings or not.
      fast_paths: use the faster reverse-mode kernels. Turn them off to differentiate through the step,
        to serialise it for a CPU with `jax.export`, or where `jit` shards the batch over CPU devices.
      loss: maps outputs and targets to one loss for each example. Whole numbers, one for each row of two or
        more logits, are classes, and reach it as probabilities if it can take those. Any other labels reach
        it as they are.
      batch_augment: follows `augment`, and may change the targets too, as `mixup` does.
      num_classes: the width of the targets. Only `batch_augment` needs it.
      for_cpu: promises that the step will run on a CPU, which saves tracing it for other devices too.

    Returns:
      `step(state, batch)`, which returns the next state and the metrics "loss" and, for classes,
        "accuracy". The batch is a dict with the model's input under "image", and a "label" array. For a loss
        that takes probabilities, a class of -1 counts for nothing, and one that has no logit gives NaN.

    >>> from jaxgate import create_model
    >>> from jaxgate.training import init_state
    >>> model, optimizer = create_model("resnet8", width=2), optax.sgd(0.1)
    >>> state = jax.eval_shape(lambda: init_state(model, optimizer, (8, 8, 3)))
    >>> batch = {"image": jnp.zeros((4, 8, 8, 3)), "label": jnp.arange(4)}
    >>> state, metrics = jax.eval_shape(make_train_step(model, optimizer), state, batch)
    >>> sorted(metrics)
    ['accuracy', 'loss']
    """
    if batch_augment is not None and num_classes is None:
        raise ValueError("batch_augment needs num_classes")
    if axis_name is not None and isinstance(model, Backbone):
        model = model.clone(axis_name=axis_name)

    def device_mean(tree: PyTree) -> PyTree:
        return tree if axis_name is None else lax.pmean(tree, axis_name)

    def augmented(batch: Batch, key: Key[Array, ""], device: int | Array) -> Batch:
        images = batch["image"]
        if augment is not None:
            images = augment(images, image_keys(key, len(images), device))
        if batch_augment is None or num_classes is None:
            return {**batch, "image": images}
        batch_key = jax.random.fold_in(key, _BATCH_AUGMENT_STREAM - device)
        images, targets = batch_augment(batch_key, images, jax.nn.one_hot(batch["label"], num_classes))
        return {**batch, "image": images, "target": targets}

    def measure(outputs: PyTree, batch: Batch) -> Metrics:
        if objective is not None:
            return device_mean(objective(outputs, batch))
        sums = device_mean(_sums(outputs, batch, loss, label_smoothing, batch_augment is not None))
        examples = sums.pop("examples")
        return {name: total / jnp.where(examples > 0, examples, 1) for name, total in sums.items()}

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        device = 0 if axis_name is None else lax.axis_index(axis_name)
        augment_key, model_key = step_keys(state.seed, state.step)
        batch = augmented(batch, augment_key, device)
        other_key, dropout_key = jax.random.split(jax.random.fold_in(model_key, device))
        rngs = {"dropout": dropout_key, "params": other_key}  # Flax serves any other stream from "params"
        mutable = [name for name, each in state.variables.items() if name != "params" and not _is_sown(each)]

        def forward(params: PyTree) -> tuple[Array, tuple[Metrics, Variables]]:
            variables = state.variables | {"params": params}
            with nn.intercept_methods(_refuse_local_statistics(axis_name)):
                outputs, updated = model.apply(
                    variables, batch["image"], train=True, mutable=mutable, rngs=rngs
                )
            metrics = measure(outputs, batch)
            return metrics["loss"], (metrics, dict(updated))

        gradient = jax.grad(forward, has_aux=True)
        grads, (metrics, updated) = call_with_fast_forms(gradient, state.params, fast_paths, for_cpu)
        grads = device_mean(grads)  # for pmap. shard_map has combined them already

        # Line searches and Polyak's step size need the loss as well as its gradient.
        extras = {"value": metrics["loss"], "grad": grads, "value_fn": lambda params: forward(params)[0]}
        update = at_rate(optimizer, state.rate_scale).update
        updates, opt_state = update(grads, state.opt_state, state.params, **extras)
        params = optax.apply_updates(state.params, updates)
        state = state.replace(step=state.step + 1, opt_state=opt_state)
        return state.with_variables(state.variables | updated | {"params": params}), metrics

    return step
