"""Assertions for the tests of a model that uses jaxgate's layers.

Each takes the model, its variables, an input, and the model's other call arguments (`train=True` if
none are given).
"""

from collections.abc import Callable
from typing import Any

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from jaxgate.layers.calls import Path, frozen_gate_paths

__all__ = ["assert_frozen_gates_hold", "assert_frozen_gradients_zero", "assert_gates_learn"]


def _forward(model: nn.Module, variables: Any, x: jax.Array, call: dict[str, Any]) -> Callable[[Any], Any]:
    def forward(params: Any) -> Any:
        arguments: Any = call or {"train": True}
        return model.apply(
            {**variables, "params": params}, x, mutable=True, rngs=jax.random.key(0), **arguments
        )

    return forward


def _gradient(forward: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def loss(params: Any) -> jax.Array:
        output = forward(params)[0].astype(jnp.float32)
        # A plain sum of batch-normalised outputs is constant, and would make any gradient look frozen.
        return jnp.square(output - jax.random.normal(jax.random.key(1), output.shape)).mean()

    return jax.jit(jax.grad(loss))


def _frozen(forward: Callable[[Any], Any], params: Any) -> list[Path]:
    paths = frozen_gate_paths(lambda: forward(params))
    if not paths:
        raise AssertionError("the model calls no layer with frozen_gate=True")
    return paths


def assert_frozen_gradients_zero(model: nn.Module, variables: Any, x: jax.Array, **call: Any) -> None:
    """The model has frozen gates, their parameters are in the tree, and their gradients are exactly zero."""
    forward = _forward(model, variables, x, call)
    grads = traverse_util.flatten_dict(_gradient(forward)(variables["params"]))
    frozen = {"/".join(path): grads[path] for path in _frozen(forward, variables["params"])}
    chex.assert_trees_all_equal(frozen, jax.tree.map(jnp.zeros_like, frozen))


def assert_frozen_gates_hold(
    model: nn.Module,
    variables: Any,
    x: jax.Array,
    optimizer: optax.GradientTransformation,
    steps: int = 5,
    **call: Any,
) -> None:
    """After `steps` of `optimizer`, the frozen gates still compute what their initial parameters would."""
    forward = _forward(model, variables, x, call)
    params = variables["params"]
    frozen, gradient, state = _frozen(forward, params), _gradient(forward), optimizer.init(params)

    @jax.jit
    def step(params: Any, state: Any) -> Any:
        updates, state = optimizer.update(gradient(params), state, params)
        return optax.apply_updates(params, updates), state

    for _ in range(steps):
        params, state = step(params, state)
    initial, trained = traverse_util.flatten_dict(variables["params"]), traverse_util.flatten_dict(params)
    restored = traverse_util.unflatten_dict(trained | {path: initial[path] for path in frozen})
    run = jax.jit(lambda params: forward(params)[0])
    chex.assert_tree_all_finite(run(params))
    chex.assert_trees_all_equal(run(params), run(restored))


def assert_gates_learn(model: nn.Module, variables: Any, x: jax.Array, **call: Any) -> None:
    """The model has gates that are not frozen, and a finite, non-zero gradient reaches each."""
    forward = _forward(model, variables, x, call)
    frozen = frozen_gate_paths(lambda: forward(variables["params"]))
    grads = traverse_util.flatten_dict(_gradient(forward)(variables["params"]))
    live = {
        "/".join(path): grad for path, grad in grads.items() if path[-1] == "gate_bias" and path not in frozen
    }
    if not live:
        raise AssertionError("the model has no gate that learns")
    chex.assert_tree_all_finite(live)
    if dead := [name for name, grad in live.items() if not grad.any()]:
        raise AssertionError(f"no gradient reaches {', '.join(dead)}")
