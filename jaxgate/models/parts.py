"""The slots of a backbone (norm, attention layer and block), and the bundled parts that fill them."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import flax.linen as nn

from jaxgate import layers
from jaxgate.config.components import Component, Settings, Slot, accepts

Layer = Component[nn.Module]

_OVER_THE_IMAGE = (1, 2, 3)


def _stable(norm: Callable[..., nn.Module], **fields: object) -> Callable[..., nn.Module]:
    """The norm with PyTorch's epsilon, and a variance that holds for a large mean."""
    return partial(norm, epsilon=1e-5, use_fast_variance=False, **fields)


NORM: Slot[nn.Module] = Slot(
    "norm",
    "norm_options",
    {
        "bn": layers.BatchNorm,
        "iebn": layers.IEBN,
        "group": _stable(nn.GroupNorm),
        "gated_group": _stable(layers.GatedGroupNorm),
        "layer": _stable(nn.LayerNorm, reduction_axes=_OVER_THE_IMAGE),
        "gated_layer": _stable(layers.GatedLayerNorm, reduction_axes=_OVER_THE_IMAGE),
        "instance": _stable(nn.GroupNorm, num_groups=None, group_size=1),
    },
    supplied=("name", "axis_name"),
)
ATTENTION: Slot[nn.Module] = Slot(
    "attention",
    "attention_options",
    {
        "self": layers.SelfAttention,
        "mha": layers.MultiHeadAttention,
        "cbam": layers.CBAM,
        "se": layers.SqueezeExcite,
        "eca": layers.ECA,
        "srm": layers.SRM,
        "layer_scale": layers.LayerScale,
    },
    supplied=("name", "axis_name"),
)
BLOCK: Slot[nn.Module] = Slot(
    "block",
    "block_options",
    {
        "residual": layers.ResidualBlock,
        "basic": layers.ResidualBlock,
        "bottleneck": layers.ResidualBlock,
        "quotient": layers.QuotientBlock,
        "additive_twin": partial(layers.QuotientBlock, combine="add"),
    },
    supplied=("name", "features", "strides"),
)
NORMS = tuple(NORM.bundled)
ATTENTIONS = ("none", *ATTENTION.bundled)
BLOCKS = tuple(BLOCK.bundled)

# Some options of the bundled parts have `model.*` keys of their own. A part takes those that it accepts.
_GATE_KEYS = (
    *("frozen_gate", "gate_operator", "gate_position"),
    *("gate_activation", "gate_scale_init", "gate_bias_init"),
)
_BATCH_KEYS = ("stats_group_size", "noise_scale", "noise_shift")
_NORM_SHORTHANDS = {
    "norm_momentum": "momentum",
    "norm_groups": "num_groups",
    **{key: key for key in (*_GATE_KEYS, *_BATCH_KEYS)},
}
_ATTENTION_SHORTHANDS = {
    "attention_residual": "residual",
    "attention_control": "control",
    "attention_scaled": "scaled",
    "num_heads": "num_heads",
    "reduction": "reduction",
}
_ACTIVATION_FIELDS = ("shortcut_activation", "branch_activation", "output_activation")
BLOCK_FIELDS = ("shortcut", *_ACTIVATION_FIELDS, "combine")

_UNGATED = {"iebn": "bn", "gated_group": "group", "gated_layer": "layer"}


def main_norm(settings: Settings, default_groups: int) -> Layer:
    """The norm that follows each convolution."""
    norm = NORM.fill(settings)
    if not (norm.bundled and accepts(norm.factory, "frozen_gate")):
        settings.refuse(_GATE_KEYS, f"with model.norm={norm.name!r}, which has no gate")
    if not norm.bundled:
        settings.refuse(("norm_scale_init", *_BATCH_KEYS), "with your own norm")
        return norm
    if not accepts(norm.factory, "stats_group_size"):
        settings.refuse(_BATCH_KEYS, f"with model.norm={norm.name!r}")
    if norm.lacks("scale_init"):
        norm = norm.offered(scale_init=nn.initializers.constant(settings.take("norm_scale_init")))
    return norm.with_shorthands(settings, _NORM_SHORTHANDS).offered(num_groups=default_groups)


def shortcut_norm(settings: Settings, main: Layer) -> Layer:
    """The norm of projecting shortcuts: the main norm without its gate, or batch norm beside a user's."""
    if not main.bundled:
        batch_norm: Layer = Component(main.key, "bn", layers.BatchNorm, {}, bundled=True)
        return batch_norm.with_shorthands(settings, {"norm_momentum": "momentum"})
    factory = NORM.bundled[_UNGATED.get(main.name, main.name)]
    options = {name: value for name, value in main.options.items() if accepts(factory, name)}
    del options["scale_init"]
    return replace(main, factory=factory, options=options)


def attention(settings: Settings) -> Layer | None:
    """The attention layer, or None if the config asks for none."""
    name = settings.take("attention") or "none"
    if name not in ATTENTION.bundled:
        settings.refuse(("attention_control",), "without one of jaxgate's attention layers")
    if name == "none":
        return None
    layer = ATTENTION.fill(settings)
    if not layer.bundled:
        return layer
    for key in ("attention_scaled", "attention_control", "attention_residual"):
        if not accepts(layer.factory, _ATTENTION_SHORTHANDS[key]):
            settings.refuse((key,), f"with model.attention={name!r}")
    return layer.with_shorthands(settings, _ATTENTION_SHORTHANDS)


def block(settings: Settings, default_shortcut: str | None) -> Layer:
    """The block. A user's own takes the same keys. With no default shortcut, none ever changes the shape."""
    made = BLOCK.fill(settings)
    for field in settings.changed(BLOCK_FIELDS):
        has_effect = default_shortcut or not field.startswith("shortcut")
        if has_effect and field not in made.options and accepts(made.factory, field):
            made = replace(made, options={**made.options, field: settings.take(field)})
    return made.offered(shortcut=default_shortcut) if made.bundled and default_shortcut else made


def value_of(layer: Layer, option: str) -> object:
    """What the layer gets for an option: the config's value, or else its own default."""
    parameter = inspect.signature(layer.bind()).parameters.get(option)
    return None if parameter is None else parameter.default


def may_use_alpha(made: Layer) -> bool:
    """Whether the block reads the upper bound of the quotient activation from `model.alpha`."""
    if not made.lacks("alpha"):
        return False
    return not made.bundled or any(value_of(made, field) == "quotient" for field in _ACTIVATION_FIELDS)
