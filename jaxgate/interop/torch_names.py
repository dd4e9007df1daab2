"""Reads a PyTorch ResNet's state dict as a jaxgate model."""

import re

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxgate._types import Variables
from jaxgate.config import ModelConfig
from jaxgate.errors import InputError
from jaxgate.interop.torch_architecture import Arrays, infer_config, weight_shape
from jaxgate.interop.weight_files import StateDict
from jaxgate.models import build_model, check_model

# These three tables lead from jaxgate's names to PyTorch's.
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

_KEYS_SHOWN = 5


def _canonical(state_dict: StateDict) -> Arrays:
    """NumPy arrays under one spelling of the names that authors spell differently."""
    arrays = {}
    for key, value in state_dict.items():
        name = re.sub(r"^((module|_orig_mod)\.)+", "", str(key))  # from DataParallel and torch.compile
        name = re.sub(r"^linear\.", "fc.", name).replace(".shortcut.", ".downsample.")
        if name in arrays:
            raise InputError(f"the state dict holds {name!r} twice, once as {key!r}")
        if name.endswith("num_batches_tracked"):
            continue
        if hasattr(value, "detach"):  # a PyTorch tensor
            value = value.detach().cpu().float()
        arrays[name] = np.asarray(value)
    return arrays


def _torch_block(match: re.Match[str]) -> str:
    stage, block = match.groups()
    return f"layer{stage}.{int(block) - 1}"  # PyTorch counts blocks from 0


def _torch_key(path: tuple[str, ...], config: ModelConfig) -> str:
    *modules, leaf = path
    if config.attention == "mha":
        modules = [_MULTI_HEAD.get(module, module) for module in modules]
    name = re.sub(r"^stage(\d)_block(\d+)", _torch_block, ".".join(modules))
    for pattern, replacement in _MODULES:
        name = re.sub(pattern, replacement, name)
    return f"{name}.{_LEAVES[leaf]}"


def _to_flax_layout(array: np.ndarray, shape: tuple[int, ...], key: str) -> np.ndarray:
    if len(shape) == 4 and array.ndim == 4:
        converted = array.transpose(2, 3, 1, 0)  # a convolution, from OIHW to HWIO
    elif len(shape) == 2 and array.ndim >= 2:
        converted = array.reshape(len(array), -1).T  # a dense layer, which may have been a 1x1 convolution
    elif len(shape) < 2 and array.size == np.prod(shape):
        converted = array.reshape(shape)  # a vector or a scalar, which may have had axes for broadcasting
    else:
        converted = array
    if converted.shape != shape:
        raise InputError(f"{key!r} has shape {array.shape}, which does not fit the rest of the network")
    return converted


def _list_some(keys: set[str]) -> str:
    shown = ", ".join(sorted(keys)[:_KEYS_SHOWN])
    others = len(keys) - _KEYS_SHOWN
    return f"{shown} and {others} more" if others > 0 else shown


def _check_keys(given: set[str], wanted: set[str]) -> None:
    if unknown := given - wanted:
        raise InputError(f"the state dict has unknown keys: {_list_some(unknown)}")
    if missing := wanted - given:
        raise InputError(f"the state dict lacks keys: {_list_some(missing)}")


def read_state_dict(
    state_dict: StateDict, alpha: float | None = None, num_heads: int = 8
) -> tuple[ModelConfig, nn.Module, Variables]:
    """Does what `from_torch` does, and also gives the config that rebuilds the model.

    Args:
      state_dict: The weights, as tensors or arrays under their PyTorch names.
      alpha: The alpha of a quotient network, or None for a residual network.
      num_heads: The number of heads, if the network has multi-head attention.

    Returns:
      The config, the model and its float32 variables.

    Raises:
      InputError: The network is not a known ResNet, or a key is missing, left over or of the wrong shape.
    """
    arrays = _canonical(state_dict)
    config = infer_config(arrays, alpha, num_heads)
    num_classes, _ = weight_shape(arrays, "fc.weight", 2)
    channels = arrays["conv1.weight"].shape[1]
    model = build_model(config, num_classes)

    wanted = traverse_util.flatten_dict(check_model(model, (32, 32, channels)))
    torch_keys = {path: _torch_key(path[1:], config) for path in wanted}  # path[0] is the collection
    _check_keys(set(arrays), set(torch_keys.values()))
    variables = {}
    for path, key in torch_keys.items():
        converted = _to_flax_layout(arrays[key], wanted[path].shape, key)
        variables[path] = jnp.asarray(converted, jnp.float32)
    return config, model, traverse_util.unflatten_dict(variables)


def from_torch(
    state_dict: StateDict, alpha: float | None = None, num_heads: int = 8
) -> tuple[nn.Module, Variables]:
    """Converts a state dict of the three papers' code, torchvision or timm to a Flax model.

    The architecture is read from the keys and shapes. They cannot tell a quotient network from its
    ResNet, or count heads, so `alpha` and `num_heads` say that.

    Args:
      state_dict: The weights, as tensors or arrays under their PyTorch names.
      alpha: The alpha of a quotient network, or None for a residual network.
      num_heads: The number of heads, if the network has multi-head attention.

    Returns:
      The model and its float32 variables.

    Raises:
      InputError: The network is not a known ResNet, or a key is missing, left over or of the wrong shape.

    Example:
      A state dict usually comes from `model.state_dict()` or `read_weights`. This one is a tiny ResNet-8.

      >>> state_dict = {"fc.weight": np.ones((10, 8)), "fc.bias": np.zeros(10)}
      >>> def add_layer(conv, norm, inputs, outputs):
      ...     state_dict[f"{conv}.weight"] = np.ones((outputs, inputs, 3, 3))
      ...     for name in ("weight", "bias", "running_mean", "running_var"):
      ...         state_dict[f"{norm}.{name}"] = np.ones(outputs)
      >>> add_layer("conv1", "bn1", 3, 2)
      >>> for block, inputs, outputs in [("layer1.0", 2, 2), ("layer2.0", 2, 4), ("layer3.0", 4, 8)]:
      ...     add_layer(f"{block}.conv1", f"{block}.bn1", inputs, outputs)
      ...     add_layer(f"{block}.conv2", f"{block}.bn2", outputs, outputs)
      >>> model, variables = from_torch(state_dict)
      >>> model.apply(variables, jnp.ones((1, 8, 8, 3)), train=False).shape
      (1, 10)
    """
    _, model, variables = read_state_dict(state_dict, alpha, num_heads)
    return model, variables
