"""Finds the layers inside any Flax model, by watching it run."""

from collections.abc import Callable

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from jaxgate._types import PyTree
from jaxgate.layers.gate import GATE_PARAMETERS, InstanceGate

Path = tuple[str, ...]
"""The names that lead from a model to one of its layers or parameters."""


def is_layer_call(context: InterceptorContext) -> bool:
    """Tells a layer's forward pass from the other methods that Flax intercepts."""
    return context.method_name == "__call__" and context.module.scope is not None


def called_modules(run: Callable[[], object]) -> dict[Path, nn.Module]:
    """The modules that `run` calls, by path and in the order of their first calls. It is only traced."""
    found: dict[Path, nn.Module] = {}
    applied_apart: list[nn.Module] = []

    def record(
        method: Callable[..., object], args: PyTree, kwargs: PyTree, context: InterceptorContext
    ) -> object:
        module = context.module
        if applied_apart or not is_layer_call(context):
            return method(*args, **kwargs)
        first_at_path = found.setdefault(module.path, module)
        if module.path or type(module) is type(first_at_path):
            return method(*args, **kwargs)
        # A second root has an `apply` of its own, as an NNX layer has, so its paths are not the model's.
        applied_apart.append(module)
        output = method(*args, **kwargs)
        applied_apart.pop()
        return output

    with nn.intercept_methods(record):
        jax.eval_shape(lambda: run())  # a new function, so that a cached trace cannot stand in
    return found


def frozen_gate_paths(run: Callable[[], object]) -> list[Path]:
    """The paths, within "params", of the frozen gates that `run` calls."""
    paths: list[Path] = []
    for path, module in called_modules(run).items():
        if isinstance(module, InstanceGate) and module.frozen_gate:
            paths.extend((*path, name) for name in GATE_PARAMETERS)
        elif hasattr(module, "frozen_gate_paths"):  # the wrapper of an NNX model, whose layers have no paths
            paths.extend((*path, *inner) for inner in module.frozen_gate_paths())
    return paths
