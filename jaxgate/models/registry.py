"""Builds a model from its name and options: a bundled one, or the user's own for linen or NNX."""

import inspect
import logging
import math
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype

from jaxgate._types import PyTree, Variables
from jaxgate.config import ModelConfig
from jaxgate.config.components import Component, Settings, Slot, no_effect
from jaxgate.config.references import as_part
from jaxgate.config.validation import validate
from jaxgate.errors import InputError, suggestion
from jaxgate.models.families import FAMILIES, IMAGENET_STAGES, build_backbone

MAX_DEPTH = 2000
MODEL_NAMES = (
    *(f"resnet{depth}" for depth in (8, 14, 20, 32, 44, 56, 110, 164, *IMAGENET_STAGES)),
    *("preresnet20", "preresnet110", "preresnet164", "densenet100", "resnext29", "resnext50", "resnext101"),
    "screennet",
)
_BUNDLED_NAME = re.compile(f"({'|'.join(FAMILIES)})([0-9]{{1,9}})|screennet")

log = logging.getLogger(__name__)
# A bundled model's name is a family and any depth, so it is parsed and not looked up.
_OWN_MODEL: Slot[nn.Module] = Slot("name", "options", bundled={})


@dataclass(frozen=True)
class ResolvedModel:
    """What a `ModelConfig` comes to: the network, its parts, and the settings that have no effect on it."""

    module: nn.Module
    components: list[Component[nn.Module]]
    unused_keys: list[str]


def compute_type(name: str) -> Dtype | None:
    """A model's `dtype` for the setting `train.dtype`. None leaves each layer at its default, float32."""
    return jnp.bfloat16 if name == "bfloat16" else None


def resolve_model(
    config: ModelConfig, num_classes: int, dtype: Dtype | None = None, axis_name: str | None = None
) -> ResolvedModel:
    """`build_model`, with the parts that the model is made of and the settings that it does not use."""
    if num_classes < 1:
        raise InputError(f"num_classes must be at least 1; got {num_classes}")
    settings = Settings(config, "model")
    name = settings.take("name")
    if ":" in name:
        module, part = _build_own_model(settings, num_classes, dtype)
        return ResolvedModel(module, [part], [])
    match = _BUNDLED_NAME.fullmatch(name)
    if match is None:
        raise InputError(f"unknown model {name!r}. {suggestion(name, MODEL_NAMES)}")
    family, depth = match[1] or name, int(match[2] or 0)
    if depth > MAX_DEPTH:
        raise InputError(f"depth {depth} is past the limit of {MAX_DEPTH}")
    if config.options:
        raise InputError("model.options is for your own model, named as package.module:factory")
    module, components = build_backbone(family, depth, settings, num_classes, dtype, axis_name)
    return ResolvedModel(module, components, settings.unused())


def build_model(
    config: ModelConfig,
    num_classes: int,
    *,
    dtype: Dtype | None = None,
    axis_name: str | None = None,
    custom: Mapping[str, Callable[..., nn.Module]] | None = None,
) -> nn.Module:
    """Builds the model that a config describes.

    Args:
      config: the `model` section of a config.
      num_classes: the number of logits.
      dtype: the type to compute in. Parameters stay float32.
      axis_name: the `pmap` or `shard_map` axis over which batch statistics are shared.
      custom: factories that replace the config's "norm", "attention" or "block".

    Returns:
      A linen module, to be called as `model(images, train=...)`.

    Raises:
      InputError: for an unknown name, an impossible depth, or settings that contradict each other.
    """
    if custom and ":" not in config.name:
        config = config.model_copy(update={key: as_part(factory) for key, factory in custom.items()})
    return resolve_model(config, num_classes, dtype, axis_name).module


def create_model(
    name: str,
    num_classes: int = 10,
    *,
    dtype: Dtype | None = None,
    axis_name: str | None = None,
    **options: object,
) -> nn.Module:
    """Builds a model by name. An option that has no effect on it is named in a warning.

    Args:
      name: such as "resnet20", or `package.module:factory` for your own.
      num_classes: the number of logits.
      dtype: the type to compute in. Parameters stay float32.
      axis_name: the `pmap` or `shard_map` axis over which batch statistics are shared.
      **options: the `model.*` keys of a config. `norm`, `attention` and `block` may also be classes or
        functions that make a linen module.

    Returns:
      A linen module, to be called as `model(images, train=...)`.

    Raises:
      InputError: for an unknown name or option, or options that contradict each other.

    >>> model = create_model("resnet20", num_classes=10, attention="cbam")
    >>> count_parameters(check_model(model, (32, 32, 3))["params"])
    270691
    """
    given = {key: value for key, value in options.items() if value is not None}
    config = validate(ModelConfig, {"name": name, **given}, prefix="model.")
    resolved = resolve_model(config, num_classes, dtype, axis_name)
    for key in resolved.unused_keys:
        log.warning("Warning: %s", no_effect(key))
    return resolved.module


def check_model(model: nn.Module, image_shape: tuple[int, ...], num_classes: int | None = None) -> Variables:
    """Traces a model to see that it runs. Nothing is compiled or computed.

    Args:
      model: a module that is called as `model(images, train=False)`.
      image_shape: one image's height, width and channels.
      num_classes: if given, the number of logits that the model must return for each image.

    Returns:
      The model's variables, with a `jax.ShapeDtypeStruct` in place of each array. Annotations, such as those
      of `with_partitioning`, are left out.

    Raises:
      InputError: if the model cannot run on such images.
    """
    images = jax.ShapeDtypeStruct((2, *image_shape), jnp.float32)
    try:
        logits, variables = jax.eval_shape(
            lambda x: model.init_with_output(jax.random.key(0), x, train=False), images
        )
    except (ValueError, TypeError, AssertionError) as error:
        raise InputError(f"the model cannot run on images of shape {tuple(image_shape)}: {error}") from error
    shape = getattr(logits, "shape", None)
    if num_classes is not None and shape != (2, num_classes):
        raise InputError(
            f"the model must return logits of shape (batch, {num_classes}); 2 images gave {shape}"
        )
    return nn.unbox(variables)


def count_parameters(params: PyTree) -> int:
    """The number of values in `params`, a tree of arrays or of their shapes."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))


def _build_own_model(
    settings: Settings, num_classes: int, dtype: Dtype | None
) -> tuple[nn.Module, Component[nn.Module]]:
    """The model that `model.name` names, and its component. A factory that takes `rngs` is NNX's."""
    other_keys = [key for key in ModelConfig.model_fields if key not in ("name", "options")]
    settings.refuse(other_keys, "with your own model; pass its settings in model.options")
    try:
        part = _OWN_MODEL.fill(settings)
    except InputError as error:
        cause = error.__cause__
        frames = traceback.walk_tb(cause.__traceback__ if isinstance(cause, ImportError) else None)
        if any(frame.f_globals.get("__name__") == "flax.nnx" for frame, _ in frames):
            raise InputError(
                f"{error}. For a JAX under which flax.nnx imports, install the 'nnx' extra"
            ) from error
        raise
    signature = _constructor_signature(part.factory)
    takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    if "num_classes" in signature.parameters or takes_any_keyword:
        part = part.offered(num_classes=num_classes)
    if dtype is not None and "dtype" in signature.parameters:
        part = replace(part, options={"dtype": dtype, **part.options})
    try:
        if "rngs" in signature.parameters:
            from jaxgate.nnx import LinenModel  # flax.nnx does not import under every JAX

            signature.bind(rngs=None, **part.bind().keywords)  # it is built later, so check its options here
            return LinenModel(part.bind()), part  # type: ignore[arg-type]
        module = part.bind()()
    except (TypeError, ImportError) as error:
        raise InputError(f"cannot build {part.name!r}: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(
            f"{part.name!r} must return a flax.linen.Module; got {type(module).__name__}. The factory of an "
            "NNX model must have the argument rngs, so that each seed gets its own weights."
        )
    return module, part


def _constructor_signature(factory: Callable[..., object]) -> inspect.Signature:
    """A class is read by its `__init__`, since NNX's metaclass shows only (*args, **kwargs)."""
    if isinstance(factory, partial) and isinstance(factory.func, type):
        return inspect.signature(partial(factory.func.__init__, None, *factory.args))  # type: ignore[misc]
    if isinstance(factory, type):
        return _constructor_signature(partial(factory))
    return inspect.signature(factory)
