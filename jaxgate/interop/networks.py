"""Finds the ResNets among a checkpoint's arrays, in any library's spelling, and picks one and its head."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxgate.data.notes import listed
from jaxgate.errors import InputError, suggestion
from jaxgate.interop.checkpoint_files import USUAL_KEYS, Arrays, Checkpoint

# DataParallel, torch.compile, FSDP and activation checkpointing put these into names, at any depth.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.")
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params")
# The keys of a pruned tensor and of its mask, in torch.nn.utils.prune and in torch.ao.pruning.
_PRUNED = (
    (re.compile(r"(.*\.)(\w+)_orig"), r"\1\2_mask"),
    (re.compile(r"(.*\.)parametrizations\.(\w+)\.original"), r"\1parametrizations.\2.0.mask"),
)
_AVERAGED = re.compile(r"_(model|net)?(ema|swa|avg|averaged?|shadow|polyak)(model|net)?_")
# Self-supervised training and distillation keep a second network, which only provides targets.
_SUPPORTING = re.compile(r"_(teacher|momentum|target|encoder_k|attacker)_")
# Losses, metrics, counters and the heads of self-supervised training take no part in classifying.
_FOR_TRAINING = re.compile(
    r"_(loss|losses|criterion|class_weights?|metrics?|acc|accuracy|n_averaged|steps?|initted|queue"
    r"|proj|projector|projection|predictor|prototypes)_"
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Network:
    """One ResNet among a file's arrays."""

    prefix: str  # what the keys of its stem and stages begin with, such as "state_dict.backbone."
    backbone: Arrays  # the stem and the stages, under torchvision's names
    others: Arrays  # the other arrays that lie nearest to it, such as its head, under their full names

    @property
    def name(self) -> str:
        """What messages and `--weights` call it. The network at the top level of a file is "."."""
        return self.prefix.removesuffix(".") or "."

    @property
    def averaging_steps(self) -> int | None:
        """The counter that PyTorch's AveragedModel keeps beside the network that it wraps."""
        for key, count in self.others.items():
            if key.endswith("n_averaged") and self.prefix.startswith(key.removesuffix("n_averaged")):
                return int(count.sum())
        return None


def list_some(keys: Iterable[str]) -> str:
    return listed(sorted(keys))


def words_of(name: str) -> str:
    """A name's words in lower case, with an underscore on both sides of each.

    >>> words_of("modelEMA.0.state_dict")
    '_model_ema_state_dict_'
    """
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return f"_{'_'.join(words).lower()}_"


def unwrapped(name: str) -> str:
    """A dotted name without the parts that wrappers such as DataParallel add."""
    return _WRAPPERS.sub("", name)


def _from_torchvision(key: str) -> str:
    return key.replace(".shortcut.", ".downsample.")


def _from_transformers(key: str) -> str:
    key = key.replace(".convolution.", ".conv.").replace(".normalization.", ".bn.")
    key = re.sub(r"^embedder\.embedder\.(conv|bn)\.", r"\g<1>1.", key)
    key = re.sub(r"^encoder\.stages\.(\d)\.layers\.", lambda match: f"layer{int(match[1]) + 1}.", key)
    key = re.sub(r"\.layer\.(\d)\.(conv|bn)\.", lambda match: f".{match[2]}{int(match[1]) + 1}.", key)
    return key.replace(".shortcut.conv.", ".downsample.0.").replace(".shortcut.bn.", ".downsample.1.")


def _from_sequential(key: str) -> str:
    """`nn.Sequential(*resnet.children())` numbers the layers. 2, 3 and 8 are the ReLU and the pools."""
    names = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
    number, _, rest = key.partition(".")
    return _from_torchvision(f"{names.get(number, number)}.{rest}")


def _from_paper(key: str) -> str:
    """Stages are called conv2_x to conv5_x, as in He et al.'s table, and a branch is one Sequential."""
    names = {"0": "conv1", "1": "bn1", "3": "conv2", "4": "bn2", "6": "conv3", "7": "bn3"}
    key = re.sub(r"(?:^conv1|residual_function)\.([013467])(?=\.)", lambda match: names[match[1]], key)
    key = re.sub(r"^conv(\d)_x\.", lambda match: f"layer{int(match[1]) - 1}.", key)
    return _from_torchvision(key)


# By the key of the first block's first convolution, which the network's prefix precedes: how the keys of the
# stem and the stages begin, and how torchvision would spell them.
_SPELLINGS = {
    "layer1.0.conv1.weight": (r"(conv1|bn1|maxpool|layer\d|att\d)\.", _from_torchvision),
    "encoder.stages.0.layers.0.layer.0.convolution.weight": (r"(embedder|encoder)\.", _from_transformers),
    "4.0.conv1.weight": (r"[0-7]\.", _from_sequential),
    "conv2_x.0.residual_function.0.weight": (r"(conv1|conv\d_x)\.", _from_paper),
}


def _add_once(arrays: Arrays, name: str, array: np.ndarray, key: str) -> None:
    if name in arrays:
        raise InputError(f"the state dict holds {name!r} twice, once as {key!r}")
    arrays[name] = array


def _shared_prefix(key: str, prefix: str) -> str:
    """The longest run of whole names with which both begin, such as "model." for "model.fc.bias"."""
    while not key.startswith(prefix):
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return prefix


def _apply_pruning_masks(arrays: Arrays) -> None:
    """PyTorch keeps a pruned tensor as its original values and a mask, and computes with their product."""
    for key in list(arrays):
        for original, mask in _PRUNED:
            match = original.fullmatch(key)
            if match and (mask_key := match.expand(mask)) in arrays:
                if arrays[mask_key].shape != arrays[key].shape:
                    raise InputError(f"the pruning mask {mask_key!r} does not have the shape of {key!r}")
                _add_once(arrays, match[1] + match[2], arrays.pop(key) * arrays.pop(mask_key), key)


def find_networks(arrays: Mapping[str, np.ndarray]) -> list[Network]:
    """Each ResNet among some arrays. A checkpoint often has two: the latest and the averaged weights.

    >>> arrays = {"module.net.layer1.0.conv1.weight": np.ones(1), "module.head.weight": np.ones(1)}
    >>> (network,) = find_networks(arrays)
    >>> network.name, list(network.backbone), list(network.others)
    ('net', ['layer1.0.conv1.weight'], ['head.weight'])
    """
    remaining: Arrays = {}
    for key, array in arrays.items():
        if not key.endswith(_COUNTERS):
            _add_once(remaining, unwrapped(key), array, key)
    _apply_pruning_masks(remaining)
    landmarks = [(key, mark) for key in remaining for mark in _SPELLINGS if f".{key}".endswith(f".{mark}")]
    networks = []
    for first_key, mark in landmarks:
        network, (start, respell) = Network(first_key.removesuffix(mark), {}, {}), _SPELLINGS[mark]
        for key in list(filter(re.compile(re.escape(network.prefix) + start).match, remaining)):
            _add_once(network.backbone, respell(key.removeprefix(network.prefix)), remaining.pop(key), key)
        networks.append(network)
    # The rest go to the networks whose prefix shares most. One that encloses the key beats one beside it.
    for key, array in remaining.items():
        nearness = [(len(_shared_prefix(key, each.prefix)), key.startswith(each.prefix)) for each in networks]
        for network, near in zip(networks, nearness, strict=True):
            if near == max(nearness):
                network.others[key] = array
    return networks


def _names_an_average(name: str) -> bool:
    return _AVERAGED.search(words_of(name)) is not None


def _is_averaged(network: Network, checkpoint: Checkpoint) -> bool:
    if "meta" in checkpoint.entries and "ema_state_dict.steps" in checkpoint.arrays:
        # MMEngine wrote it, and swaps the two when it saves, so that state_dict is the one to deploy.
        return network.prefix.startswith("state_dict.")
    steps = network.averaging_steps  # at 0, it still holds the initial weights
    return _names_an_average(network.prefix) if steps is None else steps > 0


def _named(networks: list[Network], name: str) -> Network:
    """The network with that name, or else the only one whose name begins with it."""
    prefix = unwrapped(f"{name}.")
    exact = [network for network in networks if network.name == name or network.prefix == prefix]
    matches = exact or [network for network in networks if network.prefix.startswith(prefix)]
    if not matches and len(networks) == 1:
        raise InputError(f"the checkpoint holds one network, and it is not {name!r}. Leave out --weights")
    if len(matches) != 1:
        hint = suggestion(name, [network.name for network in networks])
        raise InputError(f"--weights {name!r} does not name one of the checkpoint's networks. {hint}")
    return matches[0]


def _with_running_statistics(averaged: Network, networks: list[Network]) -> Network:
    """Many averages cover the parameters only, and are used with the statistics of the latest weights."""
    if "bn1.running_mean" in averaged.backbone:
        return averaged
    for other in networks:
        statistics = {key: array for key, array in other.backbone.items() if ".running_" in key}
        if statistics:
            log.warning(
                "Warning: %r has no running statistics, so it got those of %r", averaged.name, other.name
            )
            return replace(averaged, backbone=statistics | averaged.backbone)
    return averaged


def _warn_of_unread_averages(checkpoint: Checkpoint) -> None:
    """An average may be a bare list of tensors or a whole pickled module, whose layers cannot be told."""
    unread = [
        str(key)
        for key, value in checkpoint.entries.items()
        if _names_an_average(str(key)) and isinstance(value, Mapping | list) and value
    ]
    if unread:
        log.warning(
            "Warning: did not take %s, which may hold averaged (EMA) weights: it is not a state dict",
            list_some(unread),
        )


def choose_network(checkpoint: Checkpoint, name: str | None = None) -> Network | None:
    """The network that the user names or else the likeliest one, or None. It logs the choice."""

    def rank(network: Network) -> tuple[bool, bool, int]:
        """The lowest wins: a main network, then an averaged one, which scripts score and publish."""
        is_minor = network.averaging_steps == 0 or bool(_SUPPORTING.search(words_of(network.prefix)))
        outermost = network.prefix.partition(".")[0]
        return is_minor, not _is_averaged(network, checkpoint), (*USUAL_KEYS, outermost).index(outermost)

    networks = find_networks(checkpoint.arrays)
    if not networks:
        return None
    chosen = min(networks, key=rank) if name is None else _named(networks, name)
    others = [network for network in networks if network is not chosen]
    is_averaged = _is_averaged(chosen, checkpoint)
    kind = "averaged (EMA or SWA) weights" if is_averaged else "weights"
    if others and name is None:
        log.warning(
            "Warning: the file holds %d networks. Took the %s under %r, and not %s. "
            "--weights NAME takes another",
            *(len(networks), kind, chosen.name, list_some(repr(other.name) for other in others)),
        )
        for other in others:
            if other.averaging_steps == 0:
                log.info("%r has averaged nothing yet: its n_averaged is 0", other.name)
    elif chosen.prefix:
        log.info("Took the %s under %r", kind, chosen.name)
    if not others and not is_averaged:
        _warn_of_unread_averages(checkpoint)
    return _with_running_statistics(chosen, networks) if is_averaged else chosen


def _candidates(network: Network) -> Arrays:
    """The arrays that may take part in classifying."""
    own_names = {key: key.removeprefix(_shared_prefix(key, network.prefix)) for key in network.others}
    unused = {key for key, name in own_names.items() if _FOR_TRAINING.search(words_of(name))}
    # Of "head" and "head_ema", the first belongs to "backbone" and the second to "backbone_ema".
    averages = {key for key in own_names.keys() - unused if _names_an_average(own_names[key])}
    if not _names_an_average(network.prefix):
        unused |= averages
    elif any(key.endswith(".weight") for key in averages):
        unused = own_names.keys() - averages
    if unused:
        log.info("Left out what only training uses: %s", list_some(unused))
    return {key: array for key, array in network.others.items() if key not in unused}


def _head_name(network: Network, candidates: Arrays, features: int) -> str | None:
    """The network's own `fc` or `linear`, or else the only other layer if it is linear on the features."""
    shapes = {
        key.removesuffix(".weight"): candidates[key].shape for key in candidates if key.endswith(".weight")
    }
    for head in (f"{network.prefix}fc", f"{network.prefix}linear"):
        if head in shapes:
            # A ResNet's own forward pass would have used whatever else lies beside its stages and its head.
            inside = {key for key in candidates if key.startswith(network.prefix)}
            if strangers := inside - {f"{head}.weight", f"{head}.bias"}:
                unknown = list_some(key.removeprefix(network.prefix) for key in strangers)
                raise InputError(f"the state dict has unknown keys: {unknown}")
            # It is no head if it feeds another layer, as when a wrapper adds Linear(1000, 2).
            outputs = shapes.pop(head)[:1]
            return (
                None if any(len(shape) == 2 and shape[1:] == outputs for shape in shapes.values()) else head
            )
    if len(shapes) != 1:
        return None
    ((name, shape),) = shapes.items()
    # A 1x1 convolution gives the same logits before the average pool as after it.
    return name if shape[1:] in ((features,), (features, 1, 1)) else None


def find_head(network: Network, features: int) -> Arrays | None:
    """The classifier on `features` channels as "fc.weight" and "fc.bias", or None. It logs the rest."""
    candidates = _candidates(network)
    name = _head_name(network, candidates, features)
    if name is None:
        cause = f"What follows its last stage is not one linear layer: {list_some(candidates)}. "
        log.warning(
            "Warning: the network was imported with no head. %sIt can be fine-tuned, but cannot classify",
            cause if candidates else "",
        )
        return None
    weight, bias = candidates.pop(f"{name}.weight"), candidates.pop(f"{name}.bias", None)
    if name != f"{network.prefix}fc":
        log.info("Took %r as the head", name)
    if bias is None:
        log.warning("Warning: %r has no bias, so it got a bias of 0", name)
        bias = np.zeros(weight.shape[:1])
    if candidates:
        log.warning(
            "Warning: left out %s. If the model used them to classify, its predictions will differ",
            list_some(candidates),
        )
    return {"fc.weight": weight, "fc.bias": bias}
