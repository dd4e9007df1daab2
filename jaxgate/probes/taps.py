"""Reads and perturbs layers' outputs by intercepting their calls. A layer's name is its path: "a/b"."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxgate.errors import InputError, suggestion


def run_tapped(
    model: nn.Module,
    variables: Any,
    images: jax.Array,
    wanted: Callable[[str, nn.Module], bool],
    nudges: Mapping[str, jax.Array] | None = None,
    train: bool = False,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The logits, and the wanted layers' outputs in call order. A shared layer counts at its first call.

    `nudges` are added to those outputs, so a gradient with respect to zero nudges is the outputs' own.
    """
    outputs: dict[str, jax.Array] = {}

    def tap(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result = method(*args, **kwargs)
        if (
            context.method_name != "__call__"
            or context.module.scope is None
            or not isinstance(result, jax.Array)
        ):
            return result
        name = "/".join(context.module.path)
        if not name or name in outputs or not wanted(name, context.module):
            return result
        outputs[name] = result
        return result + nudges[name].astype(result.dtype) if nudges else result

    mutable = [name for name in variables if name != "params"] if train else []
    with nn.intercept_methods(tap):
        # The key is fixed, so dropout is not mistaken for batch noise.
        logits, _ = model.apply(variables, images, train=train, mutable=mutable, rngs=jax.random.key(0))
    return logits, outputs


def layer_shapes(
    model: nn.Module,
    variables: Any,
    images: Any,
    wanted: Callable[[str, nn.Module], bool] = lambda name, layer: True,
) -> dict[str, tuple[int, ...]]:
    """The name and output shape of each layer, in the order that they finish."""
    shapes = {}

    def trace(variables: Any, images: jax.Array) -> None:
        shapes.update({name: x.shape for name, x in run_tapped(model, variables, images, wanted)[1].items()})

    jax.eval_shape(trace, variables, images)
    return shapes


def check_layers(names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"the model has no layer {name!r}. {suggestion(name, known)}")


def layer_outputs(
    model: nn.Module, variables: Any, images: Any, layers: Collection[str]
) -> dict[str, jax.Array]:
    """The named layers' outputs in evaluation mode."""
    check_layers(layers, layer_shapes(model, variables, images))
    outputs = jax.jit(lambda v, x: run_tapped(model, v, x, lambda name, _: name in layers)[1])(
        variables, images
    )
    return {name: outputs[name] for name in layers}


def sown(model: nn.Module, variables: Any, images: Any, kinds: Collection[str]) -> dict[tuple[str, str], Any]:
    """What jaxgate's layers put in "intermediates", by (layer, kind), as float32."""
    _, state = model.apply(variables, images, train=False, mutable=["intermediates"])
    return {
        ("/".join(path[:-1]), path[-1]): jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), calls[0])
        for path, calls in traverse_util.flatten_dict(state.get("intermediates", {})).items()
        if path[-1] in kinds
    }
