"""Reads a PyTorch ResNet's state dict as a jaxgate model."""

import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxgate.config import ModelConfig
from jaxgate.config.files import validate
from jaxgate.errors import InputError
from jaxgate.models import build_model, check_model
from jaxgate.models.registry import IMAGENET_STAGES

Arrays = dict[str, np.ndarray]

_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
    "gate_scale": "weight_readjust",
    "gate_bias": "bias_readjust",
    "residual_weight": "weights",
}
_MODULES = [
    (r"^stem_conv", "conv1"),
    (r"^stem_norm", "bn1"),
    (r"^head", "fc"),
    (r"^attention", "att"),
    (r"\.norm(\d)", r".bn\1"),
    (r"\.shortcut_conv", ".downsample.0"),
    (r"\.shortcut_norm", ".downsample.1"),
    (r"\.reduce", ".channel_attention.mlp.0"),
    (r"\.expand", ".channel_attention.mlp.2"),
    (r"\.spatial$", ".spatial_attention.conv"),
]
# CNNtention's multi-head code uses its `key` weights as the queries, and its `query` weights as the keys.
_MULTI_HEAD = {"query": "key", "key": "query", "value": "val", "output": "linear"}


def _canonical(state_dict: Mapping[str, Any]) -> Arrays:
    """NumPy arrays under one spelling of the names that authors spell differently."""
    arrays = {}
    for key, value in state_dict.items():
        name = re.sub(r"^((module|_orig_mod)\.)+", "", str(key))
        name = re.sub(r"^linear\.", "fc.", name).replace(".shortcut.", ".downsample.")
        if name in arrays:
            raise InputError(f"the state dict holds {name!r} twice, once as {key!r}")
        if not name.endswith("num_batches_tracked"):
            arrays[name] = np.asarray(value.detach().cpu().float() if hasattr(value, "detach") else value)
    return arrays


def _shape(arrays: Arrays, key: str, rank: int) -> tuple[int, ...]:
    if key not in arrays or arrays[key].ndim != rank:
        raise InputError(f"this is not a ResNet that jaxgate knows: it has no {rank}-axis weight {key!r}")
    return arrays[key].shape


def _backbone_options(arrays: Arrays) -> dict[str, Any]:
    width, _, stem_size, _ = _shape(arrays, "conv1.weight", 4)
    blocks = [
        match.groups() for key in arrays if (match := re.fullmatch(r"layer(\d)\.(\d+)\.conv1\.weight", key))
    ]
    stages = tuple(sum(stage == number for stage, _ in blocks) for number in sorted({s for s, _ in blocks}))
    bottleneck = "layer1.0.conv3.weight" in arrays
    depth = sum(stages) * (3 if bottleneck else 2) + 2
    if stem_size == 7 and IMAGENET_STAGES.get(depth) == stages:
        options: dict[str, Any] = {"name": f"resnet{depth}"}
    elif stem_size == 3 and len(stages) == 3 and len(set(stages)) == 1:
        options = {"name": f"cifar_resnet{depth}" if depth in IMAGENET_STAGES else f"resnet{depth}"}
    else:
        raise InputError(f"no known ResNet has a {stem_size}x{stem_size} stem and stages of {stages} blocks")
    options |= {"width": width, "bottleneck": bottleneck, "shortcut": "pad"}
    if bottleneck:
        inner, per_group, _, _ = _shape(arrays, "layer1.0.conv2.weight", 4)
        options |= {"groups": inner // per_group, "group_width": per_group}
    if "layer2.0.downsample.0.weight" in arrays:
        size = _shape(arrays, "layer2.0.downsample.0.weight", 4)[-1]
        options["shortcut"] = f"conv{size}x{size}"
    return options


def _attention_options(arrays: Arrays, num_heads: int) -> dict[str, Any]:
    if "att1.val.weight" in arrays:
        options: dict[str, Any] = {"attention": "mha", "num_heads": num_heads}
    elif "att1.value.weight" in arrays:
        options = {"attention": "self"}
    elif "att3.channel_attention.mlp.0.weight" in arrays:
        hidden, channels = arrays["att3.channel_attention.mlp.0.weight"].shape[:2]
        options = {"attention": "cbam", "reduction": channels // hidden}
    else:
        return {}
    return options | {"attention_residual": "weighted" if "att1.weights" in arrays else "plain"}


def _torch_key(path: tuple[str, ...], config: ModelConfig) -> str:
    *modules, leaf = path
    if config.attention == "mha":
        modules = [_MULTI_HEAD.get(module, module) for module in modules]
    name = re.sub(r"^stage(\d)_block(\d+)", lambda m: f"layer{m[1]}.{int(m[2]) - 1}", ".".join(modules))
    for pattern, replacement in _MODULES:
        name = re.sub(pattern, replacement, name)
    return f"{name}.{_LEAVES[leaf]}"


def _to_flax_layout(array: np.ndarray, shape: tuple[int, ...], key: str) -> np.ndarray:
    if len(shape) == 4 and array.ndim == 4:
        converted = array.transpose(2, 3, 1, 0)
    elif len(shape) == 2 and array.ndim >= 2:
        converted = array.reshape(len(array), -1).T
    else:
        converted = array.reshape(shape) if len(shape) < 2 and array.size == np.prod(shape) else array
    if converted.shape != shape:
        raise InputError(f"{key!r} has shape {array.shape}, which does not fit the rest of the network")
    return converted


def read_state_dict(
    state_dict: Mapping[str, Any], alpha: float | None = None, num_heads: int = 8
) -> tuple[ModelConfig, nn.Module, dict[str, Any]]:
    """`from_torch`, with the config that rebuilds the model."""
    arrays = _canonical(state_dict)
    options = _backbone_options(arrays) | _attention_options(arrays, num_heads)
    if "bn1.weight_readjust" in arrays:
        options["norm"] = "iebn"
    if alpha is not None:
        options |= {"block": "quotient", "alpha": alpha}
    config = validate(ModelConfig, options)
    model = build_model(config, _shape(arrays, "fc.weight", 2)[0])
    wanted = traverse_util.flatten_dict(check_model(model, (32, 32, arrays["conv1.weight"].shape[1])))
    keys = {path: _torch_key(path[1:], config) for path in wanted}
    for problem, names in (
        ("has unknown keys", arrays.keys() - keys.values()),
        ("lacks keys", set(keys.values()) - arrays.keys()),
    ):
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            raise InputError(f"the state dict {problem}: {', '.join(sorted(names)[:5])}{more}")
    variables = {
        path: jnp.asarray(_to_flax_layout(arrays[key], wanted[path].shape, key), jnp.float32)
        for path, key in keys.items()
    }
    return config, model, traverse_util.unflatten_dict(variables)


def from_torch(
    state_dict: Mapping[str, Any], alpha: float | None = None, num_heads: int = 8
) -> tuple[nn.Module, dict[str, Any]]:
    """The model and variables for a state dict of the three papers' code, torchvision or timm.

    The architecture is read from the keys and shapes. They cannot tell a quotient network from its
    ResNet, or count heads, so `alpha` and `num_heads` say that. A missing or leftover key is an error.
    """
    _, model, variables = read_state_dict(state_dict, alpha, num_heads)
    return model, variables
