"""Turns the names of norms, attention layers and blocks into factories."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

import flax.linen as nn

from jaxgate import layers
from jaxgate.config import ModelConfig
from jaxgate.errors import InputError, suggestion
from jaxgate.layers.common import LayerFactory

NORMS = ("bn", "iebn", "group", "gated_group", "layer", "gated_layer", "instance")
ATTENTIONS = ("none", "self", "mha", "cbam", "se")
BLOCKS = ("residual", "basic", "bottleneck", "quotient", "additive_twin")

_UNGATED = {"iebn": "bn", "gated_group": "group", "gated_layer": "layer"}
_GATE_FIELDS = [name for name in ModelConfig.model_fields if "gate" in name]


def import_factory(reference: str) -> Callable[..., Any]:
    """The callable that `package.module:name` names."""
    module, _, attribute = reference.partition(":")
    try:
        factory = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(f"cannot import {reference!r}: {error}") from error
    if not callable(factory):
        raise InputError(f"{reference!r} is not callable")
    return factory


def changed(config: ModelConfig, fields: Iterable[str]) -> list[str]:
    return [name for name in fields if getattr(config, name) != ModelConfig.model_fields[name].default]


def refuse(config: ModelConfig, fields: Iterable[str], reason: str) -> None:
    """A setting that does nothing would make two arms the same network without a word."""
    if unused := changed(config, fields):
        raise InputError(f"model.{unused[0]} has no meaning {reason}")


def _check_name(key: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise InputError(f"unknown model.{key} {name!r}. {suggestion(name, known)}")


def _named_norm(name: str, config: ModelConfig) -> LayerFactory:
    gate = {field: getattr(config, field) for field in _GATE_FIELDS} if name in _UNGATED else {}
    kind = _UNGATED.get(name, name)
    if kind == "bn":
        extras = config.model_dump(include={"stats_group_size", "noise_scale", "noise_shift"})
        return partial(
            layers.IEBN if gate else layers.BatchNorm, momentum=config.norm_momentum, **extras, **gate
        )
    refuse(config, ("stats_group_size", "noise_scale", "noise_shift"), f"with model.norm={config.norm!r}")
    stable: dict[str, Any] = {"epsilon": 1e-5, "use_fast_variance": False}
    if kind == "instance":
        return partial(nn.GroupNorm, num_groups=None, group_size=1, **stable)
    if kind == "layer":
        return partial(
            layers.GatedLayerNorm if gate else nn.LayerNorm, reduction_axes=(1, 2, 3), **stable, **gate
        )
    return partial(
        layers.GatedGroupNorm if gate else nn.GroupNorm, num_groups=config.norm_groups or 8, **stable, **gate
    )


def norms(config: ModelConfig, custom: LayerFactory | None) -> tuple[LayerFactory, LayerFactory]:
    """The main norm, and the plain one that projecting shortcuts keep."""
    if config.norm not in _UNGATED:
        refuse(config, _GATE_FIELDS, f"with model.norm={config.norm!r}, which has no gate")
    if custom or ":" in config.norm:
        refuse(
            config,
            ("norm_scale_init", "stats_group_size", "noise_scale", "noise_shift"),
            "with your own norm",
        )
        return custom or import_factory(config.norm), _named_norm("bn", config)
    _check_name("norm", config.norm, NORMS)
    main = partial(
        _named_norm(config.norm, config), scale_init=nn.initializers.constant(config.norm_scale_init)
    )
    return main, _named_norm(_UNGATED.get(config.norm, config.norm), config)


def attention(config: ModelConfig, custom: LayerFactory | None) -> LayerFactory | None:
    name = config.attention or "none"
    if custom or ":" in name or name == "none":
        refuse(config, ("attention_control",), "without one of jaxgate's attention layers")
        return custom or (None if name == "none" else import_factory(name))
    _check_name("attention", name, ATTENTIONS)
    options: dict[str, Any] = {"control": config.attention_control}
    if config.attention_residual is not None:
        options["residual"] = config.attention_residual
    if name in ("cbam", "se"):
        refuse(config, ("attention_scaled",), f"with model.attention={name!r}")
        return partial(
            layers.CBAM if name == "cbam" else layers.SqueezeExcite, reduction=config.reduction, **options
        )
    if config.attention_scaled is not None:
        options["scaled"] = config.attention_scaled
    if name == "mha":
        return partial(layers.MultiHeadAttention, num_heads=config.num_heads, **options)
    return partial(layers.SelfAttention, **options)


BLOCK_FIELDS = ("shortcut", "shortcut_activation", "branch_activation", "output_activation", "combine")


def is_quotient(config: ModelConfig) -> bool:
    return config.block in ("quotient", "additive_twin")


def block(config: ModelConfig, custom: LayerFactory | None, default_shortcut: str) -> LayerFactory:
    options = {name: getattr(config, name) for name in changed(config, BLOCK_FIELDS)}
    if custom or ":" in config.block:
        return partial(custom or import_factory(config.block), **options)
    _check_name("block", config.block, BLOCKS)
    if config.block == "additive_twin":
        options = {"combine": "add"} | options
    kind = layers.QuotientBlock if is_quotient(config) else layers.ResidualBlock
    options.setdefault("shortcut", default_shortcut)
    return partial(kind, **options)
