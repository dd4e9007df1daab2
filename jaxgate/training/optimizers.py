"""Optimizers and schedules, composed from optax."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxgate.config import OptimizerConfig


def make_schedule(config: OptimizerConfig, steps_per_epoch: int, epochs: int) -> optax.Schedule:
    """The learning rate by step. A milestone below 1 is a share of the run; any other is an epoch."""
    total, peak = steps_per_epoch * epochs, config.learning_rate
    warmup = min(round(config.warmup_epochs * steps_per_epoch), total - 1)
    cosine = optax.cosine_decay_schedule(peak, total - warmup)
    drops = [round(m * (total if m < 1 else steps_per_epoch)) for m in config.milestones]

    def schedule(step: Any) -> Any:
        if config.schedule == "cosine":
            rate = cosine(jnp.maximum(step - warmup, 0))
        elif config.schedule == "step":
            rate = peak * config.step_factor ** sum(jnp.asarray(step >= drop, jnp.float32) for drop in drops)
        else:
            rate = peak
        return rate * jnp.minimum((step + 1) / (warmup + 1), 1)

    return schedule


def make_optimizer(
    config: OptimizerConfig,
    steps_per_epoch: int = 1,
    epochs: int = 1,
    no_decay: Collection[tuple[str, ...]] = (),
) -> optax.GradientTransformation:
    """SGD and Adam add the decay to the gradient, as PyTorch does. AdamW adds it to the update.

    `no_decay` lists parameter paths to spare, beyond what `config.decay_on` spares.
    """

    def decays(path: Any, leaf: jax.Array) -> bool:
        names = tuple(entry.key for entry in path)
        return names not in no_decay and (config.decay_on == "all" or leaf.ndim > 1)

    decay = optax.add_decayed_weights(
        config.weight_decay, lambda params: jax.tree.map_with_path(decays, params)
    )
    rate = optax.scale_by_learning_rate(make_schedule(config, steps_per_epoch, epochs))
    if config.name == "sgd":
        return optax.chain(decay, optax.trace(config.momentum, config.nesterov), rate)
    adam = optax.scale_by_adam(b1=config.momentum, nesterov=config.nesterov)
    return optax.chain(decay, adam, rate) if config.name == "adam" else optax.chain(adam, decay, rate)
