"""Keeps a probe compiled while it is called again and again on one model."""

from collections.abc import Callable, Hashable
from typing import Any

import flax.linen as nn
import jax

_recent: dict[str, tuple[nn.Module, Hashable, Any]] = {}


def compiled_for(
    model: nn.Module, probe: str, function: Callable[..., Any], settings: Hashable = None
) -> Any:
    """`jax.jit(function)`. Models are matched by identity, because one with a list field has no hash."""
    known = _recent.get(probe)
    if known is None or known[0] is not model or known[1] != settings:
        known = _recent[probe] = model, settings, jax.jit(function)
    return known[2]
