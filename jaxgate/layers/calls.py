"""Finds the layers inside any Flax model, by watching it run."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaxgate.layers.gate import GATE_PARAMETERS, InstanceGate

Path = tuple[str, ...]


def called_modules(run: Callable[[], Any]) -> dict[Path, nn.Module]:
    """The modules that `run` calls, by path and in order. It is traced, so nothing is computed."""
    found: dict[Path, nn.Module] = {}

    def record(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__" and context.module.scope is not None:
            found.setdefault(context.module.path, context.module)
        return method(*args, **kwargs)

    with nn.intercept_methods(record):
        jax.eval_shape(lambda: run())  # a new function, so that a cached trace cannot stand in
    return found


def frozen_gate_paths(run: Callable[[], Any]) -> list[Path]:
    """The paths, within `params`, of the frozen gates' parameters."""
    return [
        (*path, name)
        for path, module in called_modules(run).items()
        if isinstance(module, InstanceGate) and module.frozen_gate
        for name in GATE_PARAMETERS
    ]
