"""Assertions for the tests of a model that uses jaxgate's layers."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import errors
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Shaped

from jaxgate._types import PyTree, Variables
from jaxgate.layers.calls import Path, frozen_gate_paths
from jaxgate.layers.common import mode_arguments

__all__ = ["assert_causal", "assert_frozen_gates_hold", "assert_frozen_gradients_zero", "assert_gates_learn"]

Sequences = Shaped[Array | np.ndarray, "batch length ..."]

_PARAMETER_NOISE = 0.1
_MISSING_VARIABLES = (
    errors.ApplyScopeInvalidVariablesTypeError,
    errors.ScopeCollectionNotFound,
    errors.ScopeParamNotFoundError,
)


def assert_frozen_gradients_zero(
    model: nn.Module, variables: Variables, x: Float[Array, "batch ..."], **call: object
) -> None:
    """Checks that the parameters of a model's frozen gates have gradients of exactly zero.

    Args:
      model: A model or a single layer, which returns one array.
      variables: The model's variables.
      x: An input.
      **call: The model's other call arguments. If there are none, it is called with `train=True`.

    Raises:
      AssertionError: The model has no frozen gate, or a gradient reaches one.
    """
    subject = _Subject(model, variables, x, call)
    gradients = subject.gradients_by_path()
    frozen = {"/".join(path): gradients[path] for path in subject.frozen_paths(required=True)}
    chex.assert_trees_all_equal(frozen, jax.tree.map(jnp.zeros_like, frozen))


def assert_frozen_gates_hold(
    model: nn.Module,
    variables: Variables,
    x: Float[Array, "batch ..."],
    optimizer: optax.GradientTransformation,
    steps: int = 5,
    **call: object,
) -> None:
    """Checks that training does not move a model's frozen gates, even through weight decay.

    It trains the model briefly, and then puts the gates' parameters back to where they started. That must
    leave the output exactly as it was.

    Args:
      model: A model or a single layer, which returns one array.
      variables: The model's variables.
      x: An input.
      optimizer: The optimizer to train with.
      steps: How many steps to take.
      **call: The model's other call arguments. If there are none, it is called with `train=True`.

    Raises:
      AssertionError: The model has no frozen gate, its output is not finite, or a frozen gate moved.

    Examples:
      >>> import jaxgate
      >>> layer = jaxgate.IEBN(frozen_gate=True)
      >>> x = jax.random.normal(jax.random.key(0), (4, 2, 2, 3))
      >>> variables = layer.init(jax.random.key(1), x, use_running_average=False)
      >>> assert_frozen_gates_hold(layer, variables, x, optax.adamw(0.1), use_running_average=False)
    """
    subject = _Subject(model, variables, x, call)
    frozen_paths = subject.frozen_paths(required=True)

    @jax.jit
    def step(params: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
        updates, state = optimizer.update(jax.grad(subject.loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    trained, state = variables["params"], optimizer.init(variables["params"])
    for _ in range(steps):
        trained, state = step(trained, state)

    initial = flatten_dict(variables["params"])
    initial_gates = {path: initial[path] for path in frozen_paths}
    with_initial_gates = unflatten_dict(flatten_dict(trained) | initial_gates)

    output = jax.jit(subject.output)
    trained_output = output(trained)
    chex.assert_tree_all_finite(trained_output)
    chex.assert_trees_all_equal(trained_output, output(with_initial_gates))


def assert_gates_learn(
    model: nn.Module, variables: Variables, x: Float[Array, "batch ..."], **call: object
) -> None:
    """Checks that a finite, non-zero gradient reaches each gate that is not frozen.

    Args:
      model: A model or a single layer, which returns one array.
      variables: The model's variables.
      x: An input.
      **call: The model's other call arguments. If there are none, it is called with `train=True`.

    Raises:
      AssertionError: The model has no gate that learns, or the gradient of one is zero or not finite.
    """
    subject = _Subject(model, variables, x, call)
    frozen_paths = subject.frozen_paths()
    learning = {}
    for path, gradient in subject.gradients_by_path().items():
        if path[-1] == "gate_bias" and path not in frozen_paths:
            learning["/".join(path)] = gradient
    if not learning:
        raise AssertionError("the model has no gate that learns")
    chex.assert_tree_all_finite(learning)
    unreached = [name for name, gradient in learning.items() if not gradient.any()]
    if unreached:
        raise AssertionError(f"no gradient reaches {', '.join(unreached)}")


@dataclass(eq=False)
class _Subject:
    """The model under test, with all that is needed to call it."""

    model: nn.Module
    variables: Variables
    x: Array
    call: Mapping[str, PyTree]

    def output(self, params: PyTree) -> Array:
        variables = {**self.variables, "params": params}
        arguments = self.call or {"train": True}
        output, _ = self.model.apply(variables, self.x, mutable=True, rngs=jax.random.key(0), **arguments)
        return output

    def loss(self, params: PyTree) -> Array:
        output = self.output(params).astype(jnp.float32)
        # A plain sum of batch-normalised outputs is constant, and would make any gradient look frozen.
        target = jax.random.normal(jax.random.key(1), output.shape)
        return jnp.square(output - target).mean()

    def gradients_by_path(self) -> dict[Path, Array]:
        gradients = jax.jit(jax.grad(self.loss))(self.variables["params"])
        return flatten_dict(nn.unbox(gradients))

    def frozen_paths(self, required: bool = False) -> list[Path]:
        paths = frozen_gate_paths(lambda: self.output(self.variables["params"]))
        if required and not paths:
            raise AssertionError("the model calls no layer with frozen_gate=True")
        return paths


def assert_causal(
    model: nn.Module | Callable[..., Array],
    variables: Variables | Sequences | None = None,
    x: Sequences | None = None,
    *,
    axis: int | tuple[int, ...] = 1,
    tolerance: float = 1e-6,
    **call: PyTree,
) -> None:
    """Checks that changing a model's later inputs leaves its earlier outputs as they were.

    Call it as `assert_causal(linen_model, variables, x)`, `assert_causal(nnx_model, x)`,
    `assert_causal(function, variables, x)` or `assert_causal(function, x)`. It runs the model once for each
    position, so keep `x` short.

    A new gate or attention layer has weights of 0, which hide a leak until training moves them. So noise is
    first added to a copy of the parameters. Those that a function hides in its closure get no noise, so pass
    them as `variables`.

    Args:
      model: Maps `x` to one array that is as long as `x` along `axis`.
      variables: A linen model's variables, or the first argument of a function such as `model.apply`.
      x: An input, of floats or of tokens.
      axis: The axis of time, in both the input and the output. Several axes, such as (1, 2) for images, are
        read row by row.
      tolerance: The largest change allowed, as a share of the largest output or of 1, whichever is more.
      **call: The model's other call arguments. A linen model that is given no mode is checked in training,
        where batch statistics leak. An NNX model is checked in the mode that it is in.

    Raises:
      AssertionError: An output depends on a later input, or is not finite.
      ValueError: The input is too short to tell, or the output is of another length.
      TypeError: The arguments fit none of the forms above, or the output is not one array.

    Examples:
      >>> import jaxgate
      >>> x = jax.random.normal(jax.random.key(0), (2, 5, 8))
      >>> variables = jaxgate.GatedLayerNorm().init(jax.random.key(1), x)
      >>> assert_causal(jaxgate.GatedLayerNorm(causal=True), variables, x)
      >>> assert_causal(jaxgate.GatedLayerNorm(), variables, x)  # doctest: +ELLIPSIS
      Traceback (most recent call last):
      AssertionError: the model is not causal: ...
    """
    run, inputs = _runnable(model, variables, x, call)
    axes = (axis,) if isinstance(axis, int) else tuple(axis)
    if not all(-inputs.ndim <= each < inputs.ndim for each in axes):
        raise ValueError(f"x has shape {inputs.shape}, which lacks the axis of time; set axis")
    sizes = [inputs.shape[each] for each in axes] + [1] * (inputs.ndim - len(axes))
    length = math.prod(sizes)
    # Apart and untyped, since mypy spends minutes on the overloads of nested NumPy calls.
    numbered: PyTree = np.arange(length)
    order: PyTree = np.moveaxis(numbered.reshape(sizes), range(len(axes)), axes)  # of positions, row by row
    if length < 2:
        raise ValueError(f"axis {axis} of x needs at least 2 positions; got shape {inputs.shape}")

    def outputs_by_position(given: PyTree) -> PyTree:
        output = run(jnp.asarray(given))
        if not isinstance(output, jax.Array | np.ndarray):
            raise TypeError(f"the model must return one array; got a {type(output).__name__}")
        exact: PyTree = np.asarray(output, np.float64)
        positions_first: PyTree = np.moveaxis(exact, axes, range(len(axes)))
        return positions_first.reshape(-1, *positions_first.shape[len(axes) :])

    expected = outputs_by_position(inputs)
    if len(expected) != length:
        raise ValueError(f"along axis {axis}, x has {length} positions and the output has {len(expected)}")
    if not np.isfinite(expected).all():
        raise AssertionError("the model's output is not finite")
    allowed = tolerance * max(1, np.abs(expected).max())

    others = _other_values(inputs)
    for cut in range(1, length):
        found = outputs_by_position(np.where(order < cut, inputs, others))
        change = np.abs(found[:cut] - expected[:cut]).max()
        if not change <= allowed:  # NaN fails too
            raise AssertionError(
                f"the model is not causal: changing the inputs from position {cut} on moved an earlier "
                f"output by {change:.3g}"
            )


def _runnable(
    model: nn.Module | Callable[..., Array], variables: PyTree, x: PyTree, call: Mapping[str, PyTree]
) -> tuple[Callable[[Array], Array], np.ndarray]:
    """The model as a function of its input alone, and that input, from any of the forms of call."""
    if variables is None or x is None:
        if isinstance(model, nn.Module):
            raise TypeError("a linen model is checked as assert_causal(model, variables, x)")
        run = _nnx_function(model, call) if _is_nnx(model) else partial(model, **call)
        return run, np.asarray(variables if x is None else x)
    if _is_nnx(model):
        raise TypeError("an NNX model is checked as assert_causal(model, x)")
    if isinstance(model, nn.Module):
        return _linen_function(model, variables, call), np.asarray(x)
    return partial(model, _with_noisy_params(variables), **call), np.asarray(x)


def _other_values(x: np.ndarray) -> np.ndarray:
    """An input that differs from `x` in every entry. Tokens stay within the range that `x` uses."""
    random = np.random.default_rng(0)
    if jnp.issubdtype(x.dtype, jnp.floating):
        spread = max(1, x.astype(np.float64).std())
        return (x + spread * random.normal(1, 1, x.shape)).astype(x.dtype)
    count = max(2, int(x.max()) + 1)
    return ((x + random.integers(1, count, x.shape)) % count).astype(x.dtype)


def _with_noise(params: PyTree) -> PyTree:
    random = np.random.default_rng(0)

    def add_noise(leaf: PyTree) -> PyTree:
        if not (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)):
            return leaf
        return jnp.asarray(np.asarray(leaf) + random.normal(0, _PARAMETER_NOISE, leaf.shape), leaf.dtype)

    return jax.tree.map(add_noise, params)


def _with_noisy_params(variables: PyTree) -> PyTree:
    """Spares the other collections of linen's variables, since a variance must stay positive."""
    if isinstance(variables, Mapping) and "params" in variables:
        return {**variables, "params": _with_noise(variables["params"])}
    return _with_noise(variables)


def _linen_function(
    model: nn.Module, variables: Mapping[str, PyTree], call: Mapping[str, PyTree]
) -> Callable[[Array], Array]:
    training = mode_arguments(model.__call__, train=True)
    not_set = {name: value for name, value in training.items() if getattr(model, name, None) is None}
    arguments: dict[str, PyTree] = {"rngs": jax.random.key(0), **not_set, **call}
    # If the parameters were mutable, Flax would make any that are missing anew, and without noise.
    arguments["mutable"] = nn.DenyList("params")

    @jax.jit
    def run(variables: Variables, x: Array) -> Array:
        try:
            output, _ = model.apply(variables, x, **arguments)
        except _MISSING_VARIABLES as error:
            raise TypeError(f"pass all the model's variables, in their collections. {error}") from error
        return output

    return partial(run, _with_noisy_params({"params": {}, **variables}))


def _is_nnx(model: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # it does not import under every JAX
    return nnx is not None and isinstance(model, nnx.Module)


def _nnx_function(model: PyTree, call: Mapping[str, PyTree]) -> Callable[[Array], Array]:
    from flax import nnx

    structure, params, *other_state = nnx.split(model, nnx.Param, ...)

    # Each call has a copy of the model, so that statistics and dropout start alike in all.
    @jax.jit
    def run(params: PyTree, other_state: PyTree, x: Array) -> Array:
        return nnx.merge(structure, params, *other_state)(x, **call)

    return partial(run, _with_noise(params), other_state)
