"""The training and evaluation steps for one seed, as pure functions."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Int, Key

from jaxgate._kernels.dispatch import call_with_fast_forms
from jaxgate._types import PyTree, Variables
from jaxgate.data.augment import BatchAugment, Targets
from jaxgate.layers.moments import at_least_float32
from jaxgate.models.backbone import Backbone, Logits
from jaxgate.runs.scoring import Batch
from jaxgate.training.losses import Loss, cross_entropy
from jaxgate.training.optimizers import Optimizer, at_rate
from jaxgate.training.state import TrainState, seed_key

if TYPE_CHECKING:
    from flax.linen.module import Interceptor, InterceptorContext

Metrics = dict[str, Array]
TrainStep = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]

# The images' keys are folded with their positions in the batch, which never reach this number.
_BATCH_AUGMENT_STREAM = 2**31 - 1


def _sums(
    logits: Logits, targets: Targets, counted: Bool[Array, " batch"], loss: Loss, smoothing: float
) -> Metrics:
    chex.assert_equal_shape([logits, targets])
    logits = at_least_float32(logits)
    losses = loss(logits, optax.smooth_labels(targets, smoothing))
    chex.assert_shape(losses, counted.shape)
    right = counted & (logits.argmax(-1) == targets.argmax(-1)) & jnp.isfinite(logits).all(-1)
    return {
        "loss": jnp.where(counted, losses, 0).sum(),
        "correct": right.sum(dtype=jnp.float32),
        "examples": counted.sum(dtype=jnp.float32),
    }


def score(logits: Logits, labels: Int[Array, " batch"], label_smoothing: float = 0.0) -> Metrics:
    """Sums over the examples that have a label: "loss", "correct" and "examples". A label of -1 is none."""
    chex.assert_rank(labels, 1)
    targets = jax.nn.one_hot(labels, logits.shape[-1])
    return _sums(logits, targets, labels >= 0, cross_entropy, label_smoothing)


def make_eval_step(
    model: nn.Module, normalise: Callable[[Array], Array], fast_paths: bool = True
) -> Callable[[Variables, Batch], Metrics]:
    """Builds an evaluation step, for a loop of your own.

    Args:
      model: any module with `__call__(x, *, train)` that returns logits.
      normalise: maps a batch's images to the network's input.
      fast_paths: as for `make_train_step`.

    Returns:
      `evaluate(variables, batch)`, which gives the sums of `score`.
    """

    def evaluate(variables: Variables, batch: Batch) -> Metrics:
        classify: Callable[[Array], PyTree] = partial(model.apply, variables, train=False)
        return score(call_with_fast_forms(classify, normalise(batch["image"]), fast_paths), batch["label"])

    return evaluate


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
) -> TrainStep:
    """Builds one seed's training step, for you to `jit`, `vmap` or `pmap`.

    Args:
      model: any module with `__call__(x, *, train)` that returns logits.
      optimizer: an optax optimizer, whose updates are multiplied by the state's `rate_scale`. Or a function
        from a rate to an optimizer, such as `optax.lion`, which is handed the `rate_scale`.
      augment: maps images, and one random key for each, to the network's input.
      label_smoothing: the share of each target that is spread over all the classes.
      objective: replaces the loss and the accuracy. It maps the model's outputs, and the batch as the model
        saw it, to batch means, of which "loss" is minimised.
      axis_name: the batch axis of your `pmap` or `shard_map`. Leave it None under `jit`, shardings or not.
      fast_paths: use the faster reverse-mode kernels. Turn them off to differentiate through the step,
        to serialise it for a CPU with `jax.export`, or where `jit` shards the batch over CPU devices.
      loss: maps logits and targets to one loss for each example.
      batch_augment: follows `augment`, and may change the targets too, as `mixup` does.
      num_classes: the width of the targets. Only `batch_augment` needs it.
      for_cpu: promises that the step will run on a CPU, which saves tracing it for other devices too.

    Returns:
      `step(state, batch)`, which returns the next state and the metrics "loss" and "accuracy". The batch is
        a dict with an "image" and a "label" array. An example whose label is -1 counts for nothing.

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
            positions = device * len(images) + jnp.arange(len(images))
            images = augment(images, jax.vmap(jax.random.fold_in, (None, 0))(key, positions))
        if batch_augment is None or num_classes is None:
            return {**batch, "image": images}
        batch_key = jax.random.fold_in(key, _BATCH_AUGMENT_STREAM - device)
        images, targets = batch_augment(batch_key, images, jax.nn.one_hot(batch["label"], num_classes))
        return {**batch, "image": images, "target": targets}

    def measure(outputs: PyTree, batch: Batch) -> Metrics:
        if objective is not None:
            return device_mean(objective(outputs, batch))
        labels = batch["label"]
        chex.assert_rank(labels, 1)
        targets = jax.nn.one_hot(labels, outputs.shape[-1]) if batch_augment is None else batch["target"]
        sums = device_mean(_sums(outputs, targets, labels >= 0, loss, label_smoothing))
        return {"loss": sums["loss"] / sums["examples"], "accuracy": sums["correct"] / sums["examples"]}

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        device = 0 if axis_name is None else lax.axis_index(axis_name)
        augment_key, model_key = jax.random.split(jax.random.fold_in(seed_key(state.seed), state.step))
        batch = augmented(batch, augment_key, device)
        other_key, dropout_key = jax.random.split(jax.random.fold_in(model_key, device))
        rngs = {"dropout": dropout_key, "params": other_key}  # Flax serves any other stream from "params"
        mutable = [name for name in state.variables if name != "params"]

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
        grads = device_mean(
            grads
        )  # shard_map has already combined them, and this changes nothing; pmap has not

        # Line searches and Polyak's step size need the loss as well as its gradient.
        extras = {"value": metrics["loss"], "grad": grads, "value_fn": lambda params: forward(params)[0]}
        update = at_rate(optimizer, state.rate_scale).update
        updates, opt_state = update(grads, state.opt_state, state.params, **extras)
        params = optax.apply_updates(state.params, updates)
        state = state.replace(step=state.step + 1, opt_state=opt_state)
        return state.with_variables(updated | {"params": params}), metrics

    return step
