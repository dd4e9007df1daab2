"""Adds gates to a trained network without changing what it computes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Shaped

from jaxgate._types import PyTree, Variables
from jaxgate.errors import InputError
from jaxgate.layers.attention_base import AttentionBase
from jaxgate.layers.calls import Path, called_modules
from jaxgate.layers.gate import GATE_PARAMETERS, InstanceGate

_AUTOMATIC_NAME = re.compile(r"(IEBN|BatchNorm|(?:Gated)?(?:Group|Layer)Norm)_\d+")
_DEFAULT_CALL: Mapping[str, PyTree] = {"train": False}

_Value = TypeVar("_Value")

# A layer's path is its names from the model down. A variable's path is (collection, *layer's path, name).


def _former_names(modules: Mapping[Path, nn.Module]) -> dict[Path, str]:
    """Flax numbers unnamed layers by class, so a BatchNorm_2 may now be called IEBN_1."""
    counts: Counter[tuple[Path, str]] = Counter()
    names = {}
    for path in modules:
        if path and (match := _AUTOMATIC_NAME.fullmatch(path[-1])):
            kind = match[1].replace("IEBN", "BatchNorm").removeprefix("Gated")
            parent = path[:-1]
            names[path] = f"{kind}_{counts[parent, kind]}"
            counts[parent, kind] += 1
    return names


class _Changes:
    """How the layers of a model differ from those of its trained predecessor."""

    def __init__(self, modules: Mapping[Path, nn.Module], trained_variables: Collection[Path]) -> None:
        self._modules = modules
        self._former_names = _former_names(modules)
        self._trained_layers = {path[1:-1] for path in trained_variables}
        self._trained_gates = {path[1:-1] for path in trained_variables if path[-1] == "gate_bias"}

    def new_gate(self, layer: Path) -> InstanceGate | None:
        """The layer's module, if it has a gate that the trained network lacked."""
        module = self._modules.get(layer)
        if isinstance(module, InstanceGate) and layer not in self._trained_gates:
            return module
        return None

    def trained_path(self, layer: Path) -> Path:
        """The path that the layer had in the trained network."""
        if layer not in self._former_names:
            return layer
        # Former names count as if nothing was gated. Once something was, only a new gate needs one.
        if self._trained_gates and self.new_gate(layer) is None:
            return layer
        return (*layer[:-1], self._former_names[layer])

    def is_in_new_weighted_attention(self, layer: Path) -> bool:
        """Such attention starts with a weight of 0, so whatever is inside it changes no output."""
        for depth in range(len(layer) + 1):
            enclosing = layer[:depth]
            module = self._modules.get(enclosing)
            is_new = enclosing not in self._trained_layers
            if is_new and isinstance(module, AttentionBase) and module.residual == "weighted":
                return True
        return False


def _initial_gate(module: InstanceGate, layer: Path, channels: int) -> float:
    gate = 0.0
    ignores_input = module.gate_scale_init == 0 and module.gate_operator != "identity"
    if ignores_input:
        logits = jnp.full(channels, module.gate_bias_init)
        gate = float(module.activate_gate(logits, (0,))[0])
    if not gate:
        raise InputError(
            f"the gate of {'/'.join(layer)} does not start as a non-zero constant, so it cannot be undone"
        )
    if not module.use_scale and module.gate_position != "bias":
        raise InputError(f"{'/'.join(layer)} needs use_scale=True to make up for its gate")
    return gate


def _undo_gate(module: InstanceGate, layer: Path, name: str, value: np.ndarray) -> np.ndarray:
    """Divides a norm's scale or bias by the gate, if the gate will multiply it."""
    gate = _initial_gate(module, layer, value.size)
    if module.gate_position in (name, "both"):
        return (value / gate).astype(value.dtype)
    return value


def _trace(
    model: nn.Module, example: jax.Array | jax.ShapeDtypeStruct, call: Mapping[str, PyTree]
) -> tuple[dict[Path, nn.Module], dict[Path, tuple[int, ...]]]:
    """The model's layers and the shapes of its variables, found without computing anything."""
    shapes: dict[Path, tuple[int, ...]] = {}

    def initialise() -> None:
        x = jnp.zeros(example.shape, example.dtype)
        variables = model.init(jax.random.key(0), x, **call)
        for path, leaf in traverse_util.flatten_dict(variables).items():
            shapes[path] = leaf.shape

    modules = called_modules(initialise)
    return modules, shapes


def _without_fresh(variables: Mapping[Path, _Value], fresh: Collection[str]) -> dict[Path, _Value]:
    prefixes = tuple(f"{layer}/" for layer in fresh)
    return {path: value for path, value in variables.items() if not "/".join(path[1:]).startswith(prefixes)}


def _carry_over(
    trained: Mapping[Path, jax.Array | np.ndarray], shapes: Mapping[Path, tuple[int, ...]], changes: _Changes
) -> dict[Path, np.ndarray]:
    """Gives each trained value its path in the new model. All of them must find a place."""
    unused = dict(trained)
    kept = {}
    for path, shape in shapes.items():
        collection, layer, name = path[0], path[1:-1], path[-1]
        new_gate = changes.new_gate(layer)
        if new_gate is not None and name in GATE_PARAMETERS:
            continue
        source = (collection, *changes.trained_path(layer), name)
        if source not in unused:
            if changes.is_in_new_weighted_attention(layer):
                continue
            raise InputError(
                f"the trained network has no {'/'.join(path)}. Only gates, attention with a weighted "
                "residual and the layers named as fresh can be added without changing its outputs"
            )
        value = np.asarray(unused.pop(source))
        if value.shape != shape:
            raise InputError(f"{'/'.join(path)} has shape {shape}, but {value.shape} in the trained network")
        if new_gate is not None and collection == "params":
            value = _undo_gate(new_gate, layer, name, value)
        kept[path] = value
    if unused:
        left_over = next(iter(unused))
        raise InputError(f"the model has no place for the trained {'/'.join(left_over)}")
    return kept


def transplant(
    model: nn.Module,
    trained: Mapping[str, PyTree],
    example: Shaped[Array, "batch ..."] | jax.ShapeDtypeStruct,
    fresh: Collection[str] = (),
    **call: PyTree,
) -> Callable[[Mapping[str, PyTree]], Variables]:
    """Checks once that trained variables fit a model, so that many seeds can start from them.

    Args:
      model: The trained model, with gates or with weighted attention layers added.
      trained: The variables of the model before that change.
      example: A batch of inputs, or only its shape and type.
      fresh: The paths of layers that keep their initial variables, such as `["head"]`.
      **call: The model's other call arguments. The default is `train=False`.

    Returns:
      A function that takes the model's initial variables, and lays the trained ones over them.

    Raises:
      InputError: The variables do not fit the model, or the change would alter its outputs.
    """
    modules, shapes = _trace(model, example, call or _DEFAULT_CALL)
    trained_values = _without_fresh(traverse_util.flatten_dict(dict(trained)), fresh)
    changes = _Changes(modules, trained_values.keys())
    kept = _carry_over(trained_values, _without_fresh(shapes, fresh), changes)

    def lay_over(initial: Mapping[str, PyTree]) -> Variables:
        return traverse_util.unflatten_dict(traverse_util.flatten_dict(dict(initial)) | kept)

    return lay_over


def retrofit(
    model: nn.Module,
    trained: Mapping[str, PyTree],
    example: Shaped[Array, "batch ..."],
    *,
    fresh: Collection[str] = (),
    seed: int = 0,
    **call: PyTree,
) -> Variables:
    """Makes variables with which `model` computes what its ungated, trained predecessor did.

    Each norm's scale is divided by its new gate's initial value, and new attention starts at weight 0.
    With `gate_bias_init=0` the gate is 1/2, and the division is exact.

    Args:
      model: The trained model, with IEBN for BatchNorm or with weighted attention layers added.
      trained: The variables of the model before that change.
      example: A batch of inputs.
      fresh: The paths of layers to initialise anew, such as `["head"]`.
      seed: The seed that initialises the new and the fresh layers.
      **call: The model's other call arguments. The default is `train=False`.

    Returns:
      All the variables of `model`.

    Raises:
      InputError: The variables do not fit the model, or the change would alter its outputs.

    Example:
      >>> from jaxgate import IEBN
      >>> x = jnp.arange(24.0).reshape(2, 2, 2, 3)
      >>> plain = nn.BatchNorm()
      >>> trained = plain.init(jax.random.key(0), x, use_running_average=True)
      >>> gated = IEBN()
      >>> variables = retrofit(gated, trained, x, use_running_average=True)
      >>> before = plain.apply(trained, x, use_running_average=True)
      >>> after = gated.apply(variables, x, use_running_average=True)
      >>> bool(jnp.allclose(before, after))
      True
    """
    lay_over = transplant(model, trained, example, fresh, **call)

    @jax.jit
    def initialise(key: jax.Array, x: jax.Array) -> Mapping[str, PyTree]:
        return model.init(key, x, **(call or _DEFAULT_CALL))

    initial = initialise(jax.random.key(seed), example)
    return jax.tree.map(jnp.asarray, lay_over(initial))
