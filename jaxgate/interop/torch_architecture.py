"""Works out which ResNet a PyTorch state dict belongs to, from its keys and shapes."""

import re
from collections import Counter

import numpy as np

from jaxgate.config import ModelConfig
from jaxgate.config.validation import validate
from jaxgate.errors import InputError
from jaxgate.models.registry import IMAGENET_STAGES

Arrays = dict[str, np.ndarray]
"""A state dict as NumPy arrays, under torchvision's spelling of the names."""


def weight_shape(arrays: Arrays, key: str, rank: int) -> tuple[int, ...]:
    """Looks up the shape of a weight that the network must have.

    Args:
      arrays: The state dict.
      key: The weight's name.
      rank: The number of axes that it must have.

    Returns:
      Its shape, in PyTorch's layout.

    Raises:
      InputError: There is no such weight.
    """
    if key not in arrays or arrays[key].ndim != rank:
        raise InputError(f"this is not a ResNet that jaxgate knows: it has no {rank}-axis weight {key!r}")
    return arrays[key].shape


def _blocks_per_stage(arrays: Arrays) -> tuple[int, ...]:
    blocks: Counter[str] = Counter()
    for key in arrays:
        if match := re.fullmatch(r"layer(\d)\.\d+\.conv1\.weight", key):
            blocks[match[1]] += 1
    return tuple(blocks[stage] for stage in sorted(blocks))


def _backbone_name(stem_size: int, stages: tuple[int, ...], bottleneck: bool) -> str:
    layers_per_block = 3 if bottleneck else 2
    depth = sum(stages) * layers_per_block + 2  # with the stem and the head
    if stem_size == 7 and IMAGENET_STAGES.get(depth) == stages:
        return f"resnet{depth}"
    three_equal_stages = len(stages) == 3 and len(set(stages)) == 1
    if stem_size == 3 and three_equal_stages:
        # At a depth that an ImageNet network also has, the plain name means that network.
        return f"cifar_resnet{depth}" if depth in IMAGENET_STAGES else f"resnet{depth}"
    raise InputError(f"no known ResNet has a {stem_size}x{stem_size} stem and stages of {stages} blocks")


def _backbone_settings(arrays: Arrays) -> dict[str, object]:
    width, _, stem_size, _ = weight_shape(arrays, "conv1.weight", 4)
    bottleneck = "layer1.0.conv3.weight" in arrays
    name = _backbone_name(stem_size, _blocks_per_stage(arrays), bottleneck)
    settings: dict[str, object] = {"name": name, "width": width, "bottleneck": bottleneck, "shortcut": "pad"}
    if bottleneck:
        inner_width, group_width, _, _ = weight_shape(arrays, "layer1.0.conv2.weight", 4)
        settings |= {"groups": inner_width // group_width, "group_width": group_width}
    if "layer2.0.downsample.0.weight" in arrays:
        size = weight_shape(arrays, "layer2.0.downsample.0.weight", 4)[-1]
        settings["shortcut"] = f"conv{size}x{size}"
    return settings


def _attention_settings(arrays: Arrays, num_heads: int) -> dict[str, object]:
    settings: dict[str, object]
    if "att1.val.weight" in arrays:
        settings = {"attention": "mha", "num_heads": num_heads}
    elif "att1.value.weight" in arrays:
        settings = {"attention": "self"}
    elif "att3.channel_attention.mlp.0.weight" in arrays:
        hidden, channels = arrays["att3.channel_attention.mlp.0.weight"].shape[:2]
        settings = {"attention": "cbam", "reduction": channels // hidden}
    else:
        return {}
    settings["attention_residual"] = "weighted" if "att1.weights" in arrays else "plain"
    return settings


def infer_config(arrays: Arrays, alpha: float | None, num_heads: int) -> ModelConfig:
    """Finds the config of the network that some weights belong to.

    Args:
      arrays: The state dict.
      alpha: The alpha of a quotient network, or None for a residual network.
      num_heads: The number of heads, if the network has multi-head attention.

    Returns:
      The config that builds the network.

    Raises:
      InputError: The weights are not those of a known ResNet.
    """
    settings = _backbone_settings(arrays) | _attention_settings(arrays, num_heads)
    if "bn1.weight_readjust" in arrays:
        settings["norm"] = "iebn"
    if alpha is not None:
        settings |= {"block": "quotient", "alpha": alpha}
    return validate(ModelConfig, settings)
