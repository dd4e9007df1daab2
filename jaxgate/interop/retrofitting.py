"""Adds gates to a trained network without changing what it computes."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxgate.errors import InputError
from jaxgate.layers.attention_base import AttentionBase
from jaxgate.layers.calls import Path, called_modules
from jaxgate.layers.gate import GATE_PARAMETERS, InstanceGate

_AUTOMATIC_NAME = re.compile(r"(IEBN|BatchNorm|(?:Gated)?(?:Group|Layer)Norm)_\d+")


def _former_names(modules: Mapping[Path, nn.Module]) -> dict[Path, str]:
    """Flax numbers unnamed layers by class, so a BatchNorm_2 may now be called IEBN_1."""
    counts: Counter[tuple[Path, str]] = Counter()
    names = {}
    for path in modules:
        if path and (match := _AUTOMATIC_NAME.fullmatch(path[-1])):
            kind = match[1].replace("IEBN", "BatchNorm").removeprefix("Gated")
            names[path] = f"{kind}_{counts[path[:-1], kind]}"
            counts[path[:-1], kind] += 1
    return names


def _initial_gate(layer: Any, path: Path, channels: int) -> float:
    constant = layer.gate_scale_init == 0 and layer.gate_operator != "identity"
    gate = float(layer.activate_gate(jnp.full(channels, layer.gate_bias_init), (0,))[0]) if constant else 0
    if not gate:
        raise InputError(
            f"the gate of {'/'.join(path)} does not start as a non-zero constant, so it cannot be undone"
        )
    if not layer.use_scale and layer.gate_position != "bias":
        raise InputError(f"{'/'.join(path)} needs use_scale=True to make up for its gate")
    return gate


def transplant(
    model: nn.Module, trained: Mapping[str, Any], example: Any, fresh: Collection[str] = (), **call: Any
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Checks that `trained` fits `model`, and returns a function that lays it over initial variables."""
    shapes: dict[Path, Any] = {}

    def initialise() -> None:
        x = jnp.zeros(example.shape, example.dtype)
        variables = model.init(jax.random.key(0), x, **(call or {"train": False}))
        shapes.update({path: leaf.shape for path, leaf in traverse_util.flatten_dict(variables).items()})

    modules = called_modules(initialise)
    former = _former_names(modules)

    def is_fresh(path: Path) -> bool:
        return any("/".join(path[1:]).startswith(f"{name}/") for name in fresh)

    unused = {
        path: leaf for path, leaf in traverse_util.flatten_dict(dict(trained)).items() if not is_fresh(path)
    }
    owners = {path[1:-1] for path in unused}
    gated_already = {path[1:-1] for path in unused if path[-1] == "gate_bias"}
    kept = {}
    for path, shape in shapes.items():
        collection, owner, leaf = path[0], path[1:-1], path[-1]
        layer: Any = modules.get(owner)
        new_gate = isinstance(layer, InstanceGate) and owner not in gated_already
        if is_fresh(path) or (new_gate and leaf in GATE_PARAMETERS):
            continue
        renamed = owner in former and (new_gate or not gated_already)
        source = (collection, *owner[:-1], former[owner], leaf) if renamed else path
        if source not in unused:
            enclosing = [
                modules.get(owner[:end]) for end in range(len(owner) + 1) if owner[:end] not in owners
            ]
            if any(isinstance(m, AttentionBase) and m.residual == "weighted" for m in enclosing):
                continue  # its weight starts at 0
            raise InputError(
                f"the trained network has no {'/'.join(path)}. Only gates, attention with a weighted "
                "residual and the layers named as fresh can be added without changing its outputs"
            )
        value = np.asarray(unused.pop(source))
        if value.shape != shape:
            raise InputError(f"{'/'.join(path)} has shape {shape}, but {value.shape} in the trained network")
        if new_gate and collection == "params":
            gate = _initial_gate(layer, owner, value.size)
            value = (value / gate).astype(value.dtype) if layer.gate_position in (leaf, "both") else value
        kept[path] = value
    if unused:
        raise InputError(f"the model has no place for the trained {'/'.join(next(iter(unused)))}")
    return lambda initial: traverse_util.unflatten_dict(traverse_util.flatten_dict(dict(initial)) | kept)


def retrofit(
    model: nn.Module,
    trained: Mapping[str, Any],
    example: jax.Array,
    *,
    fresh: Collection[str] = (),
    seed: int = 0,
    **call: Any,
) -> dict[str, Any]:
    """Variables with which `model` computes what its ungated, trained predecessor did.

    Each norm's scale is divided by its new gate's initial value, and new attention starts at weight 0.
    With `gate_bias_init=0` the gate is 1/2, and the division is exact.

    Args:
      model: the trained model, with IEBN for BatchNorm or with weighted attention layers added.
      trained: the variables of the model before that change.
      example: a batch of inputs.
      fresh: paths of layers to initialise anew, such as `["head"]`.
      call: the model's other call arguments. The default is `train=False`.
    """
    lay_over = transplant(model, trained, example, fresh, **call)
    initial = jax.jit(lambda key, x: model.init(key, x, **(call or {"train": False})))(
        jax.random.key(seed), example
    )
    return jax.tree.map(jnp.asarray, lay_over(initial))
