"""Builds a model from its name and options."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype

from jaxgate.config import ModelConfig
from jaxgate.config.files import validate
from jaxgate.errors import InputError, suggestion
from jaxgate.models import parts
from jaxgate.models.densenet import DenseNet
from jaxgate.models.preresnet import PreResNet
from jaxgate.models.resnet import ResNet

MAX_DEPTH = 2000
IMAGENET_STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
MODEL_NAMES = (
    *(f"resnet{depth}" for depth in (8, 14, 20, 32, 44, 56, 110, 164, *IMAGENET_STAGES)),
    *("preresnet20", "preresnet110", "preresnet164", "densenet100", "resnext29", "resnext50", "resnext101"),
)
_RESNET_ONLY = (*parts.BLOCK_FIELDS, "stem_activation", "groups", "group_width")


def _wants_bottleneck(config: ModelConfig) -> bool | None:
    by_block = {"basic": False, "bottleneck": True}.get(config.block)
    if None not in (by_block, config.bottleneck) and by_block != config.bottleneck:
        raise InputError(f"model.block={config.block!r} contradicts model.bottleneck")
    return config.bottleneck if by_block is None else by_block


def _cifar_stages(depth: int, bottleneck: bool | None) -> tuple[int, bool]:
    """Blocks per stage. A depth that fits both kinds is basic below 164, as in the literature."""
    if bottleneck is None:
        bottleneck = (depth - 2) % 9 == 0 and (depth >= 164 or (depth - 2) % 6 != 0)
    step = 9 if bottleneck else 6
    if depth < step + 2 or (depth - 2) % step:
        below = max(1, (depth - 2) // step) * step + 2
        raise InputError(
            f"depth {depth} is impossible: a CIFAR ResNet has depth 6n+2 with basic blocks and 9n+2 with "
            f"bottlenecks. Try {below} or {below + step}."
        )
    return (depth - 2) // step, bottleneck


def _resnet(family: str, depth: int, config: ModelConfig, custom: Mapping[str, Any], **shared: Any) -> ResNet:
    grouped = family == "resnext"
    imagenet = family != "cifar_resnet" and depth in IMAGENET_STAGES and not (grouped and depth < 50)
    bottleneck = _wants_bottleneck(config)
    if bottleneck is False if grouped else imagenet and bottleneck not in (None, depth >= 50):
        raise InputError(f"{config.name} has a fixed kind of block; for three stages use cifar_resnet{depth}")
    if imagenet:
        stages: tuple[int, ...] = IMAGENET_STAGES[depth]
        bottleneck = depth >= 50
    else:
        blocks, bottleneck = _cifar_stages(depth, grouped or bottleneck)
        stages = (blocks,) * 3
    if not bottleneck:
        parts.refuse(config, ("groups", "group_width"), "with basic blocks")
    width = config.width or (64 if imagenet or grouped else 16)
    groups = config.groups or ((32 if imagenet else 8) if grouped else 1)
    group_width = config.group_width or (max(1, width // 16) if grouped and imagenet else width)
    quotient = parts.is_quotient(config)
    shortcut = "conv1x1" if bottleneck or imagenet else "conv3x3" if quotient else "pad"
    return ResNet(
        stage_blocks=stages,
        width=width,
        bottleneck=groups * group_width if bottleneck else None,
        groups=groups,
        stem="imagenet" if imagenet else "cifar",
        stem_activation=config.stem_activation or ("quotient" if quotient else "relu"),
        alpha=config.alpha,
        block=parts.block(config, custom.get("block"), shortcut),
        **shared,
    )


def _own_model(config: ModelConfig, num_classes: int, dtype: Dtype | None) -> nn.Module:
    others = [name for name in ModelConfig.model_fields if name not in ("name", "options")]
    parts.refuse(config, others, "with your own model; pass its settings in model.options")
    factory = parts.import_factory(config.name)
    accepted = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    given: dict[str, Any] = {"num_classes": num_classes} if takes_any or "num_classes" in accepted else {}
    if dtype is not None and "dtype" in accepted:
        given["dtype"] = dtype
    try:
        model = factory(**given | config.options)
    except TypeError as error:
        raise InputError(f"cannot build {config.name!r}: {error}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{config.name!r} must return a flax.linen.Module; got {type(model).__name__}")
    return model


def build_model(
    config: ModelConfig,
    num_classes: int,
    *,
    dtype: Dtype | None = None,
    axis_name: str | None = None,
    custom: Mapping[str, Callable[..., nn.Module]] | None = None,
) -> nn.Module:
    """The model that `config` describes. `custom` may hold a "norm", "attention" or "block" factory."""
    if num_classes < 1:
        raise InputError(f"num_classes must be at least 1; got {num_classes}")
    if ":" in config.name:
        return _own_model(config, num_classes, dtype)
    match = re.fullmatch(r"(resnet|cifar_resnet|resnext|preresnet|densenet)([0-9]{1,9})", config.name)
    if match is None:
        raise InputError(f"unknown model {config.name!r}. {suggestion(config.name, MODEL_NAMES)}")
    family, depth, custom = match[1], int(match[2]), custom or {}
    if depth > MAX_DEPTH:
        raise InputError(f"depth {depth} is past the limit of {MAX_DEPTH}")
    if config.options:
        raise InputError("model.options is for your own model, named as package.module:factory")
    if family == "densenet" and config.norm_groups is None:
        config = config.model_copy(update={"norm_groups": 2})  # its widths are uneven
    norm, shortcut_norm = parts.norms(config, custom.get("norm"))
    shared: dict[str, Any] = {
        "num_classes": num_classes,
        "norm": norm,
        "attention": parts.attention(config, custom.get("attention")),
        "init_scheme": config.init,
        "dtype": dtype,
        "axis_name": axis_name,
    }
    if family not in ("preresnet", "densenet"):
        return _resnet(family, depth, config, custom, shortcut_norm=shortcut_norm, **shared)

    parts.refuse(config, _RESNET_ONLY, f"in {config.name}")
    if "block" in custom or config.block not in ("residual", "basic", "bottleneck"):
        raise InputError(f"{config.name} has its own blocks; model.block={config.block!r} needs a resnet")
    if family == "preresnet":
        blocks, bottleneck = _cifar_stages(depth, _wants_bottleneck(config))
        return PreResNet(blocks, config.width or 16, bottleneck, **shared)
    parts.refuse(config, ("block", "bottleneck"), f"in {config.name}")
    if depth < 10 or (depth - 4) % 6:
        raise InputError(f"depth {depth} is impossible: DenseNet-BC has depth 6n+4, such as 40 or 100")
    return DenseNet((depth - 4) // 6, config.width or 12, **shared)


def create_model(
    name: str,
    num_classes: int = 10,
    *,
    dtype: Dtype | None = None,
    axis_name: str | None = None,
    **options: Any,
) -> nn.Module:
    """A model by name. The options are the `model.*` keys of a config.

    `norm`, `attention` and `block` may also be callables that make a linen module.

    >>> model = create_model("resnet20", num_classes=10, attention="cbam")
    >>> count_parameters(check_model(model, (32, 32, 3))["params"])
    270691
    """
    custom = {key: options.pop(key) for key in ("norm", "attention", "block") if callable(options.get(key))}
    given = {key: value for key, value in options.items() if value is not None}
    config = validate(ModelConfig, {"name": name, **given}, prefix="model.")
    return build_model(config, num_classes, dtype=dtype, axis_name=axis_name, custom=custom)


def check_model(model: nn.Module, image_shape: tuple[int, ...], num_classes: int | None = None) -> Any:
    """The shapes of the model's variables. Refuses a model that cannot run, and compiles nothing."""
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
    return variables


def count_parameters(params: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
