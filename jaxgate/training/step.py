"""The training and evaluation steps for one seed, as pure functions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxgate._kernels import build
from jaxgate._kernels import switch as _fast
from jaxgate.layers.moments import at_least_float32
from jaxgate.models import Backbone
from jaxgate.training.state import TrainState, seed_key

Batch = Mapping[str, jax.Array]
Metrics = dict[str, jax.Array]
TrainStep = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]


def score(logits: jax.Array, labels: jax.Array, label_smoothing: float = 0.0) -> Metrics:
    """Sums over the examples that have a label. A label of -1 counts for nothing."""
    chex.assert_rank(labels, 1)
    chex.assert_shape(logits, (len(labels), None))
    logits, counted = at_least_float32(logits), labels >= 0
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), label_smoothing)
    right = (logits.argmax(-1) == labels) & jnp.isfinite(logits).all(-1)
    return {
        "loss": jnp.where(counted, optax.softmax_cross_entropy(logits, targets), 0).sum(),
        "correct": right.sum(dtype=jnp.float32),
        "examples": counted.sum(dtype=jnp.float32),
    }


def _run(function: Callable[[Any], Any], argument: Any, fast_paths: bool) -> Any:
    """Lowering keeps one branch, so a step that a CPU traces for an accelerator holds no CPU kernel."""
    if fast_paths and build.load():
        cpu, default = _fast.fast_paths(native=True)(function), _fast.fast_paths(False)(function)
        return lax.platform_dependent(argument, cpu=cpu, default=default)
    return _fast.fast_paths(fast_paths)(function)(argument)


def _statistics_guard(axis_name: str | None) -> Callable[..., Any]:
    def guard(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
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
    optimizer: optax.GradientTransformation,
    *,
    augment: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
    label_smoothing: float = 0.0,
    objective: Callable[[Any, Batch], Metrics] | None = None,
    axis_name: str | None = None,
    fast_paths: bool = True,
) -> TrainStep:
    """Returns `step(state, {"image": ..., "label": ...}) -> (state, {"loss": ..., "accuracy": ...})`.

    Args:
      model: any module with `__call__(x, *, train)` that returns logits.
      augment: maps images, and one random key for each, to the network's input.
      objective: replaces cross-entropy. It maps the model's outputs, and the batch as the model saw it,
        to batch means, of which "loss" is minimised.
      axis_name: the batch axis of your `pmap` or `shard_map`. Leave it None under `jit`, shardings or not.
      fast_paths: use the faster reverse-mode kernels. Turn them off to differentiate through the step,
        to serialise it for a CPU with `jax.export`, or where `jit` shards the batch over CPU devices.
    """
    if axis_name is not None and isinstance(model, Backbone):
        model = model.clone(axis_name=axis_name)

    def device_mean(tree: Any) -> Any:
        return tree if axis_name is None else lax.pmean(tree, axis_name)

    def measure(outputs: Any, batch: Batch) -> Metrics:
        if objective is not None:
            return device_mean(objective(outputs, batch))
        sums = device_mean(score(outputs, batch["label"], label_smoothing))
        return {"loss": sums["loss"] / sums["examples"], "accuracy": sums["correct"] / sums["examples"]}

    def step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        images = batch["image"]
        device = 0 if axis_name is None else lax.axis_index(axis_name)
        augment_key, model_key = jax.random.split(jax.random.fold_in(seed_key(state.seed), state.step))
        if augment is not None:
            positions = device * len(images) + jnp.arange(len(images))
            images = augment(images, jax.vmap(jax.random.fold_in, (None, 0))(augment_key, positions))
        other_key, dropout_key = jax.random.split(jax.random.fold_in(model_key, device))
        rngs = {"dropout": dropout_key, "params": other_key}  # Flax serves any other stream from "params"
        mutable = [name for name in state.variables if name != "params"]

        def loss(params: Any) -> tuple[jax.Array, Any]:
            with nn.intercept_methods(_statistics_guard(axis_name)):
                variables = state.variables | {"params": params}
                outputs, updated = model.apply(variables, images, train=True, mutable=mutable, rngs=rngs)
            metrics = measure(outputs, {**batch, "image": images})
            return metrics["loss"], (metrics, dict(updated))

        grads, (metrics, updated) = _run(jax.grad(loss, has_aux=True), state.params, fast_paths)
        # shard_map has already combined the gradients, and this changes nothing; pmap has not.
        updates, opt_state = optimizer.update(device_mean(grads), state.opt_state, state.params)
        params = optax.apply_updates(state.params, optax.tree.scale(state.rate_scale, updates))
        state = state.replace(step=state.step + 1, opt_state=opt_state)
        return state.with_variables(updated | {"params": params}), metrics

    return step


def make_eval_step(
    model: nn.Module, normalise: Callable[[jax.Array], jax.Array], fast_paths: bool = True
) -> Callable[[Any, Batch], Metrics]:
    def evaluate(variables: Any, batch: Batch) -> Metrics:
        logits = _run(partial(model.apply, variables, train=False), normalise(batch["image"]), fast_paths)
        return score(logits, batch["label"])

    return evaluate
