"""Runs a function with the fastest forms that its platform has."""

from collections.abc import Callable
from typing import TypeVar

from jax import lax

from jaxgate._kernels import build
from jaxgate._kernels.switch import fast_paths

Argument = TypeVar("Argument")
Result = TypeVar("Result")


def call_with_fast_forms(function: Callable[[Argument], Result], argument: Argument, enabled: bool) -> Result:
    """Returns `function(argument)`, traced with the fast forms on if `enabled`.

    Lowering keeps one branch, so a step that a CPU traces for an accelerator holds no CPU kernel.
    """
    if enabled and build.load():
        with_cpp = fast_paths(native=True)(function)
        plain = fast_paths(False)(function)
        return lax.platform_dependent(argument, cpu=with_cpp, default=plain)
    return fast_paths(enabled)(function)(argument)
