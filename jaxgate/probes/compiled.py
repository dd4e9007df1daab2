"""Keeps a probe compiled while it is called again and again on one model."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import flax.linen as nn
import jax

_Result = TypeVar("_Result")


class _Compiled(NamedTuple):
    model: nn.Module
    settings: Hashable
    function: jax.stages.Wrapped


_latest_by_probe: dict[str, _Compiled] = {}


def compiled_for(
    model: nn.Module, probe: str, function: Callable[..., _Result], settings: Hashable = None
) -> Callable[..., _Result]:
    """Compiles a probe's function, unless the probe's last call was for the same model and settings.

    Args:
      model: The model that `function` runs. It is matched by identity, because a model with a list field
        has no hash.
      probe: The probe's name. One function is kept for each name.
      function: What to compile.
      settings: All else that `function` depends on, apart from its arguments.

    Returns:
      `jax.jit(function)`, or the same from the earlier call.
    """
    latest = _latest_by_probe.get(probe)
    if latest is None or latest.model is not model or latest.settings != settings:
        latest = _Compiled(model, settings, jax.jit(function))
        _latest_by_probe[probe] = latest
    return latest.function
