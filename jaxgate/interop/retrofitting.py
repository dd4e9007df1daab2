"""Adds gates to a trained network without changing what it computes.

A layer's path is its names from the model down. A variable's path is (collection, *layer's path, name).
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Shaped

from jaxgate._types import PyTree, Variables
from jaxgate.errors import InputError
from jaxgate.layers.attention_base import AttentionBase
from jaxgate.layers.calls import Path, called_modules
from jaxgate.layers.gate import GATE_PARAMETERS, InstanceGate

_AUTOMATIC_NAME = re.compile(r"(IEBN|BatchNorm|(?:Gated)?(?:Group|Layer)Norm)_\d+")
_DEFAULT_CALL: Mapping[str, PyTree] = {"train": False}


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


def _undo_gate(module: InstanceGate, layer: Path, name: str, value: np.ndarray) -> np.ndarray:
    """Divides a norm's scale or bias by its new gate, if the gate will multiply it."""
    gate = 0.0
    if module.gate_scale_init == 0 and module.gate_operator != "identity":  # so it ignores its input
        gate = float(module.activate_gate(jnp.full(value.size, module.gate_bias_init), (0,))[0])
    if not gate:
        raise InputError(
            f"the gate of {'/'.join(layer)} does not start as a non-zero constant, so it cannot be undone"
        )
    if not module.use_scale and module.gate_position != "bias":
        raise InputError(f"{'/'.join(layer)} needs use_scale=True to make up for its gate")
    return (value / gate).astype(value.dtype) if module.gate_position in (name, "both") else value


def _carry_over(
    trained: Mapping[Path, PyTree], shapes: Mapping[Path, tuple[int, ...]], modules: Mapping[Path, nn.Module]
) -> dict[Path, np.ndarray]:
    """Gives each trained value its path in the new model. All of them must find a place."""
    trained_layers = {path[1:-1] for path in trained}
    trained_gates = {path[1:-1] for path in trained if path[-1] == "gate_bias"}
    new_gates = {
        layer: module
        for layer, module in modules.items()
        if isinstance(module, InstanceGate) and layer not in trained_gates
    }
    # Weighted attention starts with a weight of 0, so whatever is inside it changes no output.
    new_attention = [
        layer
        for layer, module in modules.items()
        if isinstance(module, AttentionBase) and module.residual == "weighted" and layer not in trained_layers
    ]
    former_names, unused, kept = _former_names(modules), dict(trained), {}
    for path, shape in shapes.items():
        collection, layer, name = path[0], path[1:-1], path[-1]
        if layer in new_gates and name in GATE_PARAMETERS:
            continue
        source = path
        # Former names count as if nothing was gated. Once something was, only a new gate needs one.
        if layer in former_names and (layer in new_gates or not trained_gates):
            source = (*path[:-2], former_names[layer], name)
        if source not in unused:
            if any(layer[: len(attention)] == attention for attention in new_attention):
                continue
            raise InputError(
                f"the trained network has no {'/'.join(path)}. Only gates, attention with a weighted "
                "residual and the layers named as fresh can be added without changing its outputs"
            )
        value = np.asarray(unused.pop(source))
        if value.shape != shape:
            raise InputError(f"{'/'.join(path)} has shape {shape}, but {value.shape} in the trained network")
        is_gated = layer in new_gates and collection == "params"
        kept[path] = _undo_gate(new_gates[layer], layer, name, value) if is_gated else value
    if unused:
        raise InputError(f"the model has no place for the trained {'/'.join(next(iter(unused)))}")
    return kept


def transplant(
    model: nn.Module,
    trained: Mapping[str, PyTree],
    example: Shaped[Array, "batch ..."] | jax.ShapeDtypeStruct,
    fresh: Collection[str] = (),
    **call: PyTree,
) -> Callable[[Mapping[str, PyTree]], Variables]:
    """`retrofit` for many seeds: a function that lays the trained variables over a seed's initial ones."""
    shapes: dict[Path, tuple[int, ...]] = {}

    def not_fresh(variables: Mapping[str, PyTree]) -> dict[Path, PyTree]:
        leaves, prefixes = flatten_dict(dict(variables)), tuple(f"{layer}/" for layer in fresh)
        return {path: leaf for path, leaf in leaves.items() if not "/".join(path[1:]).startswith(prefixes)}

    def initialise() -> None:
        x = jnp.zeros(example.shape, example.dtype)
        initial = not_fresh(model.init(jax.random.key(0), x, **(call or _DEFAULT_CALL)))
        shapes.update({path: leaf.shape for path, leaf in initial.items()})

    modules = called_modules(initialise)  # which only traces it
    kept = _carry_over(not_fresh(trained), shapes, modules)
    return lambda initial: unflatten_dict(flatten_dict(dict(initial)) | kept)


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
    initialise = jax.jit(lambda key, x: model.init(key, x, **(call or _DEFAULT_CALL)))
    return jax.tree.map(jnp.asarray, lay_over(initialise(jax.random.key(seed), example)))
