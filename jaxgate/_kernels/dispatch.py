"""Runs code with the fastest forms that its platform has. `switch.py` says what the forms are."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import TypeVar

import flax.linen as nn
from flax.linen.module import InterceptorContext
from jax import lax

from jaxgate._kernels import build, switch
from jaxgate._kernels.conv import any_conv
from jaxgate._types import PyTree

Argument = TypeVar("Argument")
Result = TypeVar("Result")


@contextmanager
def fast_paths(enabled: bool = True) -> Iterator[None]:
    """Gives the trainer's fast forms to the code that is traced inside it, such as a step of your own.

    jaxgate's layers take them on any device. On a CPU with a C++ compiler, so does every `flax.linen.Conv`
    and `flax.nnx.Conv` over images that has a square kernel and stride, no groups and no dilation. Results
    change by rounding alone.

    Inside it, jaxgate's own layers have first derivatives in reverse mode only. What is traced there runs on
    this process's default kind of device, and cannot be serialised for a CPU by `jax.export`. On a CPU, a
    batch that `jit` shards over devices would be gathered, so use `shard_map` or `pmap` for that.

    Args:
      enabled: False gives the plain forms, even within another `fast_paths()`.

    Examples:
      >>> import flax.linen as nn, jax, jax.numpy as jnp
      >>> layer, x = nn.Conv(16, (3, 3)), jnp.ones((2, 8, 8, 3))
      >>> @jax.jit
      ... def gradient(variables, x):
      ...     with fast_paths():
      ...         return jax.grad(lambda v: layer.apply(v, x).sum())(variables)
      >>> float(gradient(layer.init(jax.random.key(0), x), x)["params"]["kernel"][1, 1, 0, 0])
      128.0
    """
    if not (enabled and build.load()):
        with switch.fast_paths(enabled):
            yield
        return
    if "flax.nnx" in sys.modules:  # it does not import under every JAX
        _serve_nnx(sys.modules["flax.nnx"].Conv)
    with switch.fast_paths(native=True), nn.intercept_methods(_serve_linen):
        yield


def _serve_linen(
    method: Callable[..., PyTree], args: PyTree, kwargs: PyTree, context: InterceptorContext
) -> PyTree:
    layer = context.module
    if not isinstance(layer, nn.Conv) or layer.conv_general_dilated is not None:
        return method(*args, **kwargs)
    object.__setattr__(layer, "conv_general_dilated", any_conv)
    try:
        return method(*args, **kwargs)
    finally:
        object.__setattr__(layer, "conv_general_dilated", None)


@cache
def _serve_nnx(conv: PyTree) -> None:
    """NNX has no interceptors, so its class is wrapped, once. Outside the fast forms the wrapper is idle."""
    original = conv.__call__

    @wraps(original)
    def call(layer: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if switch.native() and layer.conv_general_dilated is lax.conv_general_dilated:
            fields = vars(layer) | {"conv_general_dilated": any_conv}
            layer = object.__new__(type(layer))  # a twin with the same variables, as NNX compares fields
            layer.__dict__.update(fields)
        return original(layer, *args, **kwargs)

    conv.__call__ = call


def call_with_fast_forms(
    function: Callable[[Argument], Result], argument: Argument, enabled: bool, for_cpu: bool = False
) -> Result:
    """Returns `function(argument)`, traced with the fast forms on if `enabled`.

    Unless `for_cpu` promises a CPU, it is traced with and without the C++ kernels, and lowering keeps one.
    """
    fastest = fast_paths(enabled)(function)
    if for_cpu or not (enabled and build.load()):
        return fastest(argument)
    # The C++ kernels load only where the default device is a CPU. The other branch serves `jax.export`.
    return lax.platform_dependent(argument, cpu=fastest, default=fast_paths(False)(function))
