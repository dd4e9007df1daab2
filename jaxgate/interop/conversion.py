"""Turns a PyTorch ResNet into a jaxgate model: the architecture from its keys and shapes, then its values."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxgate._types import Variables
from jaxgate.config import ModelConfig
from jaxgate.config.tables import Table
from jaxgate.config.validation import validate
from jaxgate.errors import InputError
from jaxgate.interop.checkpoint_files import Arrays, Checkpoint
from jaxgate.interop.networks import choose_network, find_head, list_some
from jaxgate.models import build_model, check_model
from jaxgate.models.families import IMAGENET_STAGES

if TYPE_CHECKING:
    import jax
    import torch

StateDict: TypeAlias = Mapping[str, "np.ndarray | jax.Array | torch.Tensor"]
"""A network's weights under their PyTorch names, and in PyTorch's layouts."""

ANY_RESNET = "jaxgate.models:ResNet"
"""The `model.name` of a ResNet that no bundled name describes. `model.options` then holds its fields."""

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
# What weight norm, spectral norm, and pruning whose mask was not saved leave in place of a weight.
_COMPUTED = re.compile(r"\.((weight|bias)_(orig|g|v)|parametrizations\.\w+\.original\d?)$")
_IF_PRUNED = "A network whose channels were pruned away cannot be imported; one pruned with masks can"
_LARGEST_WEIGHT = 1e19  # its square overflows float32

log = logging.getLogger(__name__)


class Converted(NamedTuple):
    """A PyTorch network as a jaxgate model with float32 variables."""

    config: ModelConfig
    model: nn.Module
    variables: Variables
    depth: int
    has_head: bool  # if not, the model has one logit, which is always 0


def _kernel_shape(arrays: Arrays, layer: str) -> tuple[int, ...]:
    key = f"{layer}.weight"
    if key not in arrays or arrays[key].ndim != 4:
        raise InputError(f"this is not a ResNet that jaxgate knows: it has no 4-axis weight {key!r}")
    return arrays[key].shape


class _Stages:
    """The blocks of a backbone under torchvision's names, and the channels that each stage puts out."""

    def __init__(self, arrays: Arrays) -> None:
        counts = Counter(key[5] for key in arrays if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", key))
        self.blocks = tuple(counts[stage] for stage in sorted(counts))
        self.is_bottleneck = "layer1.0.conv3.weight" in arrays
        convs = 3 if self.is_bottleneck else 2
        self.depth = sum(self.blocks) * convs + 2
        self.widths = [_kernel_shape(arrays, f"layer{n + 1}.0.conv{convs}")[0] for n in range(len(counts))]


def _bundled_name(stem_size: int, stages: _Stages) -> str | None:
    depth = stages.depth
    if IMAGENET_STAGES.get(depth) == stages.blocks:
        return f"resnet{depth}" if stem_size == 7 else f"small_stem_resnet{depth}"
    if stem_size == 3 and len(stages.blocks) == 3 and len(set(stages.blocks)) == 1:
        # At a depth that an ImageNet network also has, the plain name means that network.
        return f"cifar_resnet{depth}" if depth in IMAGENET_STAGES else f"resnet{depth}"
    return None


def _backbone_settings(arrays: Arrays, stages: _Stages, strides: Table) -> Table:
    """`strides` has the fields of `ResNet` that put its strides in unusual places, if a config gives any."""
    width, _, stem_size, _ = _kernel_shape(arrays, "conv1")
    bottleneck = stages.is_bottleneck
    # These three name the cause, where a list of keys that do not fit would hide it.
    if stem_size not in (3, 7):
        raise InputError(f"no known ResNet has a {stem_size}x{stem_size} stem")
    if not any(key.endswith(".running_mean") for key in arrays):
        raise InputError(
            "the state dict has no running_mean or running_var, and jaxgate imports only ResNets with batch "
            "norm. If this is one, save model.state_dict(), not only its parameters"
        )
    doubling = [width * (4 if bottleneck else 1) * 2**stage for stage in range(len(stages.widths))]
    if stages.widths != doubling:
        raise InputError(
            f"jaxgate has no ResNet whose stages put out {stages.widths} channels: after a stem of {width}, "
            f"its stages put out {doubling}. {_IF_PRUNED}"
        )

    inner_width, group_width, _, _ = _kernel_shape(arrays, "layer1.0.conv2")
    groups = max(1, inner_width // group_width)
    # A basic block has no 1x1 convolution to put its stride in.
    strides = {field: value for field, value in strides.items() if bottleneck or field != "strides_in"}
    name = _bundled_name(stem_size, stages)
    if name is None or strides:
        stem = "cifar" if stem_size == 3 else "imagenet"
        fields = {"stage_blocks": list(stages.blocks), "width": width, "stem": stem}
        if bottleneck:
            fields |= {"bottleneck": inner_width, "groups": groups}
        return {"name": ANY_RESNET, "options": fields | strides}
    settings = {"name": name, "width": width, "bottleneck": bottleneck, "shortcut": "pad"}
    if bottleneck:
        settings |= {"groups": groups, "group_width": inner_width // groups}
    if "layer2.0.downsample.0.weight" in arrays:
        size = _kernel_shape(arrays, "layer2.0.downsample.0")[-1]
        settings["shortcut"] = f"conv{size}x{size}"
    return settings


def _gate_settings(arrays: Arrays, alpha: float | None, num_heads: int) -> Table:
    settings: Table = {}
    if "att1.val.weight" in arrays:
        settings = {"attention": "mha", "num_heads": num_heads}
    elif "att1.value.weight" in arrays:
        settings = {"attention": "self"}
    elif "att3.channel_attention.mlp.0.weight" in arrays:
        hidden, channels = arrays["att3.channel_attention.mlp.0.weight"].shape[:2]
        settings = {"attention": "cbam", "reduction": channels // hidden}
    if settings:
        settings["attention_residual"] = "weighted" if "att1.weights" in arrays else "plain"
    if "bn1.weight_readjust" in arrays:
        settings["norm"] = "iebn"
    if alpha is not None:
        settings |= {"block": "quotient", "alpha": alpha}
    return settings


def _torch_key(path: tuple[str, ...], config: ModelConfig) -> str:
    _collection, *modules, leaf = path
    if config.attention == "mha":
        modules = [_MULTI_HEAD.get(module, module) for module in modules]
    # PyTorch counts blocks from 0.
    name = re.sub(r"^stage(\d)_block(\d+)", lambda m: f"layer{m[1]}.{int(m[2]) - 1}", ".".join(modules))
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
        is_narrower = converted.ndim == len(shape) and all(np.less_equal(converted.shape, shape))
        hint = f". {_IF_PRUNED}" if is_narrower else ""
        raise InputError(f"{key!r} has shape {array.shape}, which does not fit the rest of the network{hint}")
    return converted


def _without_convolution_biases(backbone: Arrays) -> Arrays:
    """Moves each convolution's bias into the running mean that the next norm subtracts, in training too."""
    arrays = dict(backbone)
    for key, bias in backbone.items():
        if match := re.fullmatch(r"(.*)(?:conv(\d)|downsample\.0)\.bias", key):
            mean = match[1] + (f"bn{match[2]}" if match[2] else "downsample.1") + ".running_mean"
            if mean in arrays and arrays[mean].shape == bias.shape:
                arrays[mean] = arrays[mean].astype(np.float32) - arrays.pop(key).astype(np.float32)
    if len(arrays) < len(backbone):
        log.info("Moved the convolutions' biases into the batch norms after them, which changes no output")
    return arrays


def check_values(name: str, array: np.ndarray, is_variance: bool) -> None:
    """Refuses values that no working network has."""
    with np.errstate(over="ignore"):
        values = np.asarray(array, np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"{name} holds NaN or infinity: training diverged, or half precision overflowed")
    if is_variance and (values < 0).any():
        raise InputError(
            f"{name} holds the negative variance {values.min():g}: the weights are damaged, or were "
            "extrapolated or perturbed together with the statistics"
        )
    if not is_variance and (np.abs(values) > _LARGEST_WEIGHT).any():
        raise InputError(f"{name} reaches {np.abs(values).max():g}, which overflows: training diverged")


def _check_arrays(arrays: Arrays) -> None:
    for key, array in arrays.items():
        is_real = np.can_cast(array.dtype, np.float64, "same_kind")
        if not is_real or not array.size:
            raise InputError(f"{key!r} holds no real numbers: it is {array.dtype} of shape {array.shape}")
        if array.dtype.kind in "biu" and array.itemsize == 1:
            raise InputError(f"{key!r} is quantised to {array.dtype}. Save the weights as floats")
        check_values(repr(key), array, key.endswith(".running_var"))


def _refuse_computed_weights(keys: Iterable[str]) -> None:
    if computed := list_some(filter(_COMPUTED.search, keys)):
        raise InputError(
            f"the network computes its weights from {computed}, as weight norm, spectral norm and pruning "
            "without its masks do. Make them plain before saving, with prune.remove, remove_parametrizations "
            "or their like in torch.nn.utils"
        )


def convert(
    checkpoint: Checkpoint, alpha: float | None, num_heads: int, strides: Table, weights: str | None = None
) -> Converted:
    """Converts the ResNet that `weights` names, or else the likeliest one. It logs what it leaves out."""
    network = choose_network(checkpoint, weights)
    if network is None:
        _refuse_computed_weights(key for key in checkpoint.arrays if "layer" in key)
        raise InputError(
            "this is not a ResNet that jaxgate knows: no key ends in 'layer1.0.conv1.weight' or another "
            f"library's name for it. The keys are: {list_some(checkpoint.arrays) or 'none'}"
        )
    own_head = (f"{network.prefix}fc.", f"{network.prefix}linear.")
    _refuse_computed_weights(
        [*network.backbone, *(key for key in network.others if key.startswith(own_head))]
    )
    _check_arrays(network.backbone)
    arrays, stages = network.backbone, _Stages(network.backbone)
    settings, gates = _backbone_settings(arrays, stages, strides), _gate_settings(arrays, alpha, num_heads)
    if gates and settings["name"] == ANY_RESNET:
        raise InputError(f"no known gated or quotient ResNet has stages of {stages.blocks} blocks")
    config = validate(ModelConfig, settings | gates)
    head = find_head(network, stages.widths[-1])
    _check_arrays(head or {})
    if config.norm == "bn":  # IEBN's gate reads its input before the mean is subtracted
        arrays = _without_convolution_biases(arrays)
    arrays = arrays | (head or {"fc.weight": np.zeros((1, stages.widths[-1])), "fc.bias": np.zeros(1)})
    model = build_model(config, num_classes=arrays["fc.bias"].size)

    wanted = traverse_util.flatten_dict(check_model(model, (32, 32, arrays["conv1.weight"].shape[1])))
    paths = {_torch_key(path, config): path for path in wanted}
    if unknown := arrays.keys() - paths.keys():
        raise InputError(f"the state dict has unknown keys: {list_some(unknown)}")
    if missing := paths.keys() - arrays.keys():
        raise InputError(f"the state dict lacks keys: {list_some(missing)}")
    variables = {
        path: jnp.asarray(_to_flax_layout(arrays[key], wanted[path].shape, key).astype(np.float32))
        for key, path in paths.items()
    }
    return Converted(config, model, traverse_util.unflatten_dict(variables), stages.depth, head is not None)


def with_two_logits(converted: Converted) -> Converted:
    """Turns a head with one logit z into one with the logits 0 and z, whose softmax is z's sigmoid."""
    params = converted.variables["params"]
    head = {
        name: jnp.concatenate([jnp.zeros_like(values), values], axis=-1)
        for name, values in params["head"].items()
    }
    variables = converted.variables | {"params": params | {"head": head}}
    return converted._replace(model=build_model(converted.config, num_classes=2), variables=variables)


def _as_array(value: object) -> np.ndarray:
    if hasattr(value, "detach"):  # a PyTorch tensor
        value = value.detach().cpu().float()
    return np.asarray(value)


def from_torch(
    state_dict: StateDict, alpha: float | None = None, num_heads: int = 8
) -> tuple[nn.Module, Variables]:
    """Converts a state dict of the three papers' code, torchvision, timm or transformers to a Flax model.

    The architecture is read from the keys and shapes. They cannot tell a quotient network from its
    ResNet, or count heads, so `alpha` and `num_heads` say that. The keys may have any prefix. A network
    with no head gets a single logit of 0, and a warning.

    Args:
      state_dict: The weights, as tensors or arrays under their PyTorch names.
      alpha: The alpha of a quotient network, or None for a residual network.
      num_heads: The number of heads, if the network has multi-head attention.

    Returns:
      The model and its float32 variables.

    Raises:
      InputError: The network is not a known ResNet, a key is missing, left over or of the wrong shape, or a
        value cannot be right, such as NaN or a negative variance.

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
    arrays = {str(key): _as_array(value) for key, value in state_dict.items()}
    converted = convert(Checkpoint({"": arrays}), alpha, num_heads, strides={})
    return converted.model, converted.variables
