"""Everything that one seed carries from step to step."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import struct


class TrainState(struct.PyTreeNode):
    """One seed's state, as a pytree.

    Attributes:
      seed: with `step`, the source of all randomness in a step.
      rate_scale: multiplies the optimizer's updates, so one compilation serves every learning rate.
      batch_stats: empty for a model that has none.
      collections: any other variable collections.
    """

    step: jax.Array
    seed: jax.Array
    rate_scale: jax.Array
    params: Any
    batch_stats: Any
    collections: dict[str, Any]
    opt_state: optax.OptState

    @classmethod
    def create(
        cls,
        variables: Mapping[str, Any],
        optimizer: optax.GradientTransformation,
        seed: int | jax.Array = 0,
        rate_scale: float | jax.Array = 1.0,
    ) -> "TrainState":
        return cls(
            step=jnp.zeros((), jnp.int32),
            seed=jnp.asarray(seed, jnp.uint32),
            rate_scale=jnp.asarray(rate_scale, jnp.float32),
            params={},
            batch_stats={},
            collections={},
            opt_state=optimizer.init(variables["params"]),
        ).with_variables(variables)

    @property
    def variables(self) -> dict[str, Any]:
        """What `model.apply` takes."""
        statistics = {"batch_stats": self.batch_stats} if self.batch_stats else {}
        return {"params": self.params, **statistics, **self.collections}

    def with_variables(self, variables: Mapping[str, Any]) -> "TrainState":
        others = {name: value for name, value in variables.items() if name not in ("params", "batch_stats")}
        return self.replace(
            params=variables["params"], batch_stats=variables.get("batch_stats", {}), collections=others
        )


def seed_key(seed: int | jax.Array) -> jax.Array:
    # Threefry gives the same numbers under vmap and sharding; the TPU's own generators do not.
    return jax.random.key(seed, impl="threefry2x32")


def init_state(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    image_shape: tuple[int, ...],
    seed: int | jax.Array = 0,
    rate_scale: float | jax.Array = 1.0,
) -> TrainState:
    """A fresh state. `jax.vmap` over `seed` gives a sweep's."""
    variables = model.init(seed_key(seed), jnp.zeros((2, *image_shape), jnp.float32), train=False)
    return TrainState.create(variables, optimizer, seed, rate_scale)
