"""Turns a family and a depth, such as "resnet" and 20, into a backbone."""

from dataclasses import dataclass
from typing import Literal, TypedDict

from flax.typing import Dtype

from jaxgate.config import Activation
from jaxgate.config.components import Settings
from jaxgate.errors import InputError
from jaxgate.layers.common import LayerFactory
from jaxgate.models import parts
from jaxgate.models.backbone import Backbone, DenseNet, PreResNet, ResNet, ScreenNet

FAMILIES = ("resnet", "cifar_resnet", "small_stem_resnet", "resnext", "preresnet", "densenet")
IMAGENET_STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}
_RESNET_ONLY = (*parts.BLOCK_FIELDS, "stem_activation", "groups", "group_width")


class _SharedFields(TypedDict):
    """The fields of `Backbone`."""

    num_classes: int
    norm: LayerFactory
    attention: LayerFactory | None
    attention_at: Literal["stages", "blocks"]
    init_scheme: Literal["he", "he_all", "torch"]
    dtype: Dtype | None
    axis_name: str | None


@dataclass(frozen=True)
class _Shape:
    stage_blocks: tuple[int, ...]
    bottleneck: bool
    imagenet: bool = False


def build_backbone(
    family: str, depth: int, settings: Settings, num_classes: int, dtype: Dtype | None, axis_name: str | None
) -> tuple[Backbone, list[parts.Layer]]:
    """The backbone that `settings` describes, and the parts that it is made of."""
    norm = parts.main_norm(settings, default_groups=2 if family == "densenet" else 8)  # its widths are uneven
    attention = parts.attention(settings)
    shared = _SharedFields(
        num_classes=num_classes,
        norm=norm.bind(),
        attention=None if attention is None else attention.bind(),
        attention_at="stages" if attention is None else settings.take("attention_at"),
        init_scheme=settings.take("init"),
        dtype=dtype,
        axis_name=axis_name,
    )
    used = [norm] if attention is None else [norm, attention]
    if family == "preresnet":
        return _preresnet(depth, settings, shared), used
    if family == "densenet":
        return _densenet(depth, settings, shared), used
    if family == "screennet":
        screennet, block = _screennet(settings, shared)
        return screennet, [*used, block]
    resnet, block = _resnet(family, depth, settings, norm, shared)
    return resnet, [*used, block]


def _wants_bottleneck(settings: Settings) -> bool | None:
    block, asked = settings.take("block"), settings.take("bottleneck")
    if block not in ("basic", "bottleneck"):
        return asked
    implied = block == "bottleneck"
    if asked not in (None, implied):
        raise InputError(f"model.block={block!r} contradicts model.bottleneck")
    return implied


def _cifar_shape(depth: int, bottleneck: bool | None) -> _Shape:
    """A depth that fits both kinds of block is basic below 164, as in the literature."""
    if bottleneck is None:
        fits_basic, fits_bottleneck = (depth - 2) % 6 == 0, (depth - 2) % 9 == 0
        bottleneck = fits_bottleneck and (depth >= 164 or not fits_basic)
    step = 9 if bottleneck else 6
    blocks, remainder = divmod(depth - 2, step)
    if blocks < 1 or remainder:
        below = max(1, blocks) * step + 2
        raise InputError(
            f"depth {depth} is impossible: a CIFAR ResNet has depth 6n+2 with basic blocks and 9n+2 with "
            f"bottlenecks. Try {below} or {below + step}."
        )
    return _Shape((blocks,) * 3, bottleneck)


def _resnet_shape(family: str, depth: int, settings: Settings) -> _Shape:
    wanted = _wants_bottleneck(settings)
    if family == "resnext":
        imagenet, fixed = depth in IMAGENET_STAGES and depth >= 50, True
    elif family in ("resnet", "small_stem_resnet") and depth in IMAGENET_STAGES:
        imagenet, fixed = True, depth >= 50
    elif family == "small_stem_resnet":
        raise InputError(f"{family} has the depths {', '.join(map(str, IMAGENET_STAGES))}; got {depth}")
    else:
        return _cifar_shape(depth, wanted)
    if wanted not in (None, fixed):
        raise InputError(
            f"{family}{depth} has a fixed kind of block; for three stages use cifar_resnet{depth}"
        )
    return _Shape(IMAGENET_STAGES[depth], fixed, imagenet=True) if imagenet else _cifar_shape(depth, fixed)


def _groups_and_widths(family: str, shape: _Shape, settings: Settings) -> tuple[int, int, int]:
    """The stem's width, a bottleneck's number of groups, and the width of each group."""
    if not shape.bottleneck:
        settings.refuse(("groups", "group_width"), "with basic blocks")
    width = settings.take("width") or (64 if shape.imagenet or family == "resnext" else 16)
    if family != "resnext":
        groups, group_width = 1, width
    elif shape.imagenet:
        groups, group_width = 32, max(1, width // 16)
    else:
        groups, group_width = 8, width
    return width, settings.take("groups") or groups, settings.take("group_width") or group_width


def _default_shortcut(shape: _Shape, quotient: bool) -> str:
    if shape.bottleneck or shape.imagenet:
        return "conv1x1"
    return "conv3x3" if quotient else "pad"


def _is_quotient(settings: Settings) -> bool:
    return settings.take("block") in ("quotient", "additive_twin")


def _stem_activation_and_alpha(settings: Settings, block: parts.Layer) -> tuple[Activation, float]:
    usual: Activation = "quotient" if _is_quotient(settings) else "relu"
    activation: Activation = settings.take("stem_activation") or usual
    uses_alpha = activation == "quotient" or parts.may_use_alpha(block)
    return activation, settings.take("alpha") if uses_alpha else ResNet.alpha


def _screennet(settings: Settings, shared: _SharedFields) -> tuple[ScreenNet, parts.Layer]:
    settings.refuse(("groups", "group_width"), "in screennet")
    block = parts.block(settings, default_shortcut=None)
    activation, alpha = _stem_activation_and_alpha(settings, block)
    width, bottleneck = settings.take("width") or ScreenNet.width, bool(_wants_bottleneck(settings))
    return ScreenNet(width, bottleneck, activation, alpha, block.bind(), **shared), block


def _resnet(
    family: str, depth: int, settings: Settings, norm: parts.Layer, shared: _SharedFields
) -> tuple[ResNet, parts.Layer]:
    shape = _resnet_shape(family, depth, settings)
    width, groups, group_width = _groups_and_widths(family, shape, settings)
    block = parts.block(settings, _default_shortcut(shape, _is_quotient(settings)))
    stem_activation, alpha = _stem_activation_and_alpha(settings, block)
    projects = not block.bundled or parts.value_of(block, "shortcut") != "pad"
    resnet = ResNet(
        stage_blocks=shape.stage_blocks,
        width=width,
        bottleneck=groups * group_width if shape.bottleneck else None,
        groups=groups,
        stem="imagenet" if shape.imagenet and family != "small_stem_resnet" else "cifar",
        stem_activation=stem_activation,
        alpha=alpha,
        block=block.bind(),
        shortcut_norm=parts.shortcut_norm(settings, norm).bind() if projects else None,
        **shared,
    )
    return resnet, block


def _refuse_resnet_keys(settings: Settings) -> None:
    name, block = settings.take("name"), settings.take("block")
    settings.refuse(_RESNET_ONLY, f"in {name}")
    if block not in ("residual", "basic", "bottleneck"):
        raise InputError(f"{name} has its own blocks; model.block={block!r} needs a resnet")


def _preresnet(depth: int, settings: Settings, shared: _SharedFields) -> PreResNet:
    _refuse_resnet_keys(settings)
    shape = _cifar_shape(depth, _wants_bottleneck(settings))
    return PreResNet(shape.stage_blocks[0], settings.take("width") or 16, shape.bottleneck, **shared)


def _densenet(depth: int, settings: Settings, shared: _SharedFields) -> DenseNet:
    _refuse_resnet_keys(settings)
    settings.refuse(("block", "bottleneck"), f"in densenet{depth}")
    if depth < 10 or (depth - 4) % 6:
        raise InputError(f"depth {depth} is impossible: DenseNet-BC has depth 6n+4, such as 40 or 100")
    return DenseNet((depth - 4) // 6, settings.take("width") or 12, **shared)
