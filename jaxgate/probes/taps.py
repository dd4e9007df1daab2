"""Reads and perturbs layers' outputs by intercepting their calls. A layer's name is its path: "a/b"."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from flax.linen.module import InterceptorContext
from jaxtyping import Array, Float

from jaxgate._types import PyTree, Variables
from jaxgate.errors import InputError, suggestion
from jaxgate.layers.calls import is_layer_call

Images: TypeAlias = Float[Array | np.ndarray, "images height width channels"]
"""A batch of images, normalised as the model expects them."""

LayerFilter: TypeAlias = Callable[[str, nn.Module], bool]
"""Says, from a layer's name and the layer itself, whether a probe wants it."""


def run_tapped(
    model: nn.Module,
    variables: Variables,
    images: Images,
    wanted: LayerFilter,
    nudges: Mapping[str, Array] | None = None,
    train: bool = False,
) -> tuple[Float[Array, "images classes"], dict[str, Array]]:
    """Runs a model, and keeps the outputs of some of its layers. It works under `jit` and `grad`.

    A layer that is called more than once counts at its first call. A layer whose output is not a single
    array is passed over. So is a module that the model runs with an `apply` of its own, as NNX layers do,
    since the paths inside it do not start at the model.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The normalised images.
      wanted: Chooses the layers.
      nudges: An array to add to the output of each wanted layer, by name. The gradient with respect to a
        nudge of zeros is the gradient with respect to that output.
      train: Whether to run in training mode. Updates to the variables are dropped.

    Returns:
      The logits, and the wanted layers' outputs before any nudge, in the order that the layers finish.
    """
    outputs: dict[str, Array] = {}
    applied_apart: list[nn.Module] = []

    def tap(
        method: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        context: InterceptorContext,
    ) -> object:
        layer = context.module
        if is_layer_call(context) and not layer.path and type(layer) is not type(model):
            applied_apart.append(layer)
            output = method(*args, **kwargs)
            applied_apart.pop()
            return output
        output = method(*args, **kwargs)
        if applied_apart or not is_layer_call(context) or not isinstance(output, jax.Array):
            return output
        name = "/".join(layer.path)
        is_whole_model = not name
        if is_whole_model or name in outputs or not wanted(name, layer):
            return output
        outputs[name] = output
        if nudges:
            return output + nudges[name].astype(output.dtype)
        return output

    mutable = [collection for collection in variables if collection != "params"] if train else []
    with nn.intercept_methods(tap):
        # The key is fixed, so dropout is not mistaken for batch noise.
        logits, _ = model.apply(variables, images, train=train, mutable=mutable, rngs=jax.random.key(0))
    return logits, outputs


def layer_shapes(
    model: nn.Module,
    variables: Variables,
    images: Images,
    wanted: LayerFilter = lambda name, layer: True,
) -> dict[str, tuple[int, ...]]:
    """Lists the layers that a probe can read. The model is only traced, so nothing is computed.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The normalised images. Only their shape and type matter.
      wanted: Chooses the layers. By default all are listed.

    Returns:
      The shape of each layer's output by name, in the order that the layers finish.
    """
    shapes: dict[str, tuple[int, ...]] = {}

    # The shapes leave through the closure, because JAX would sort a returned dict by name.
    def trace(variables: Variables, images: Images) -> None:
        _, outputs = run_tapped(model, variables, images, wanted)
        for name, output in outputs.items():
            shapes[name] = output.shape

    jax.eval_shape(trace, variables, images)
    return shapes


def check_layers(names: Collection[str], known: Collection[str]) -> None:
    """Refuses the name of a layer that the model does not have."""
    for name in names:
        if name not in known:
            raise InputError(f"the model has no layer {name!r}. {suggestion(name, known)}")


def layer_outputs(
    model: nn.Module, variables: Variables, images: Images, layers: Collection[str]
) -> dict[str, Array]:
    """Computes the outputs of some layers, in evaluation mode.

    Args:
      model: A model whose `__call__(x, *, train)` returns logits.
      variables: The model's variables.
      images: The normalised images.
      layers: The layers' names, as `layer_shapes` lists them.

    Returns:
      Each layer's output by name, in the order of `layers`.

    Raises:
      InputError: The model has no layer of one of these names.

    Examples:
      >>> import jaxgate
      >>> model = jaxgate.create_model("resnet8", num_classes=10, width=4)
      >>> images = jnp.ones((2, 8, 8, 3))
      >>> variables = jax.jit(lambda: model.init(jax.random.key(0), images, train=False))()
      >>> layer_outputs(model, variables, images, ["stage2"])["stage2"].shape
      (2, 4, 4, 8)
    """
    check_layers(layers, layer_shapes(model, variables, images))

    @jax.jit
    def run(variables: Variables, images: Images) -> dict[str, Array]:
        _, outputs = run_tapped(model, variables, images, lambda name, _: name in layers)
        return outputs

    outputs = run(variables, images)
    return {name: outputs[name] for name in layers}


def sown(
    model: nn.Module, variables: Variables, images: Images, kinds: Collection[str]
) -> dict[tuple[str, str], PyTree]:
    """What layers record in "intermediates" at their first call, in float32, by layer and kind."""
    _, state = model.apply(variables, images, train=False, mutable=["intermediates"])
    return {
        ("/".join(layer), kind): jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), by_call[0])
        for (*layer, kind), by_call in traverse_util.flatten_dict(state.get("intermediates", {})).items()
        if kind in kinds
    }
