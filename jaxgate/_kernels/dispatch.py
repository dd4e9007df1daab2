"""Runs a function with the fastest forms that its platform has. `switch.py` says what the forms are."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from jax import lax

from jaxgate._kernels import build
from jaxgate._kernels.switch import fast_paths

Argument = TypeVar("Argument")
Result = TypeVar("Result")


def call_with_fast_forms(
    function: Callable[[Argument], Result], argument: Argument, enabled: bool, for_cpu: bool = False
) -> Result:
    """Returns `function(argument)`, traced with the fast forms on if `enabled`.

    Unless `for_cpu` promises a CPU, it is traced with and without the C++ kernels, and lowering keeps one.
    """
    if not (enabled and build.load()):
        return fast_paths(enabled)(function)(argument)
    with_cpp = fast_paths(native=True)(function)
    if for_cpu:
        return with_cpp(argument)
    # The C++ kernels load only where the default device is a CPU. The other branch serves `jax.export`.
    return lax.platform_dependent(argument, cpu=with_cpp, default=fast_paths(False)(function))


def fastest_forms_here(enabled: bool) -> AbstractContextManager[None]:
    """For a block whose programs run on this process's default device, and are never put under `jvp`."""
    return fast_paths(enabled, native=enabled and build.load())
