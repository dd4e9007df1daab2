"""The Flax baseline: stock layers and one jitted step. Its variables have jaxgate's names."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks.networks import ALPHA, LEARNING_RATE, MOMENTUM, NETWORKS, WEIGHT_DECAY, Network


def quotient(x: jax.Array) -> jax.Array:
    return ALPHA * nn.sigmoid(x - math.log(ALPHA - 1))


class IEBN(nn.Module):
    use_running_average: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        names = ("scale", "bias", "gate_scale", "gate_bias")
        scale, bias, gate_scale, gate_bias = (
            self.param(n, nn.initializers.ones, x.shape[-1:]) for n in names
        )
        norm = nn.BatchNorm(self.use_running_average, momentum=0.9, use_scale=False, use_bias=False)
        nn.share_scope(self, norm)
        return norm(x) * (scale * nn.sigmoid(gate_scale * x.mean((1, 2), keepdims=True) + gate_bias)) + bias


def conv_norm(
    x: jax.Array, features: int, strides: int, iebn: bool, train: bool, names: tuple[str, str]
) -> jax.Array:
    x = nn.Conv(features, (3, 3), strides, padding=1, use_bias=False, name=names[0])(x)
    return (IEBN(not train, name=names[1]) if iebn else nn.BatchNorm(not train, momentum=0.9, name=names[1]))(
        x
    )


class Block(nn.Module):
    network: Network
    features: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        network, extra = self.network, self.features - x.shape[-1]
        y = nn.relu(conv_norm(x, self.features, 2 if extra else 1, network.iebn, train, ("conv1", "norm1")))
        y = conv_norm(y, self.features, 1, network.iebn, train, ("conv2", "norm2"))
        if extra and network.projection:
            x = conv_norm(x, self.features, 2, False, train, ("shortcut_conv", "shortcut_norm"))
            x = quotient(x) if network.quotient else x
        elif extra:
            x = jnp.pad(x[:, ::2, ::2], ((0, 0), (0, 0), (0, 0), (extra // 2, extra // 2)))
        return x * quotient(y) if network.quotient else nn.relu(x + y)


class Attention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, height, width, channels = x.shape
        query, key, value = (
            nn.Dense(channels, name=name)(x).reshape(batch, height * width, self.heads, -1)
            for name in ("query", "key", "value")
        )
        y = jax.nn.dot_product_attention(query, key, value, scale=1.0 if self.heads == 1 else None).reshape(
            x.shape
        )
        y = y if self.heads == 1 else nn.Dense(channels, name="output")(y)
        return x + self.param("residual_weight", nn.initializers.zeros, ()) * y


class ResNet20(nn.Module):
    network: Network = NETWORKS["bn"]

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = True) -> jax.Array:
        x = conv_norm(x, 16, 1, self.network.iebn, train, ("stem_conv", "stem_norm"))
        x = quotient(x) if self.network.quotient else nn.relu(x)
        for stage, width in enumerate((16, 32, 64), 1):
            for index in (1, 2, 3):
                x = Block(self.network, width, name=f"stage{stage}_block{index}")(x, train)
            x = Attention(self.network.heads, name=f"attention{stage}")(x) if self.network.heads else x
        return nn.Dense(10, name="head")(x.mean((1, 2)))


def make_step(
    network: Network, weights: dict[str, Any], images: Any, labels: Any, fast_paths: bool = False
) -> Callable[[], Any]:
    import jaxgate
    from jaxgate.interop import from_torch

    if fast_paths:
        jaxgate.devices.keep_freed_memory()
    model, variables = ResNet20(network), from_torch(weights)[1]
    optimizer = optax.chain(optax.add_decayed_weights(WEIGHT_DECAY), optax.sgd(LEARNING_RATE, MOMENTUM))

    @jaxgate.fast_paths(fast_paths)
    def update(state: Any, images: jax.Array, labels: jax.Array) -> Any:
        params, stats, opt_state = state

        def objective(params: Any) -> Any:
            logits, new = model.apply(
                {"params": params, "batch_stats": stats}, images, mutable=["batch_stats"]
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new["batch_stats"]

        (loss, stats), grads = jax.value_and_grad(objective, has_aux=True)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), stats, opt_state), loss

    arguments = (
        (variables["params"], variables["batch_stats"], optimizer.init(variables["params"])),
        images,
        labels,
    )
    if network.seeds > 1:
        arguments = jax.tree.map(lambda x: jnp.stack([x] * network.seeds), arguments)
    compiled = jax.jit(jax.vmap(update) if network.seeds > 1 else update, donate_argnums=0)
    state, *batch = jax.device_put(arguments)

    def step() -> Any:
        nonlocal state
        state, loss = compiled(state, *batch)
        return loss

    return step
