"""Reads state dicts from files and from Hugging Face, and writes safetensors."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from flax import traverse_util

from jaxgate._io.storage import RESULTS_FORMAT, Location, write_file
from jaxgate._types import Json, PyTree
from jaxgate.data.formats.arrays import load_npz
from jaxgate.errors import InputError, require
from jaxgate.interop import legacy_torch

if TYPE_CHECKING:
    import jax
    import torch

StateDict: TypeAlias = Mapping[str, "np.ndarray | jax.Array | torch.Tensor"]
"""A network's weights under their PyTorch names, and in PyTorch's layouts."""

MAX_BYTES = 16e9
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_TORCH_SUFFIXES = (".pth", ".th", ".pt", ".bin", ".tar", ".ckpt")
_SUFFIXES = (*_TORCH_SUFFIXES, ".npz", ".safetensors")


def _refused_name(error: Exception) -> str | None:
    if isinstance(error, legacy_torch.RefusedName):
        return str(error)
    match = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))  # PyTorch has no type for this
    return match[1] if match else None


def _torch_loader(path: Path) -> Callable[[Path], object]:
    if legacy_torch.is_legacy(path):
        return legacy_torch.load
    library = require("torch", "torch", f"reading {path.name}")
    return partial(library.load, map_location="cpu", weights_only=True)


def _read_torch(path: Path) -> StateDict:
    load = _torch_loader(path)
    try:
        content = load(path)
    except Exception as error:
        refused = _refused_name(error)
        cause = f"it holds a pickled {refused}" if refused else "it is damaged, or not a PyTorch file"
        raise InputError(f"cannot read {path} as plain weights: {cause}. Save model.state_dict()") from error
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict")
    for key in _WRAPPERS:  # a training checkpoint keeps the weights beside the optimizer's state
        if isinstance(content.get(key), Mapping):
            return content[key]
    return content


def _read_safetensors(path: Path) -> StateDict:
    import safetensors.flax  # unlike the NumPy reader, this one knows bfloat16

    try:
        return safetensors.flax.load_file(path)
    except Exception as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from error


def _read_npz(path: Path) -> StateDict:
    """The arrays under "weights/" if there are any, and otherwise all of them."""
    arrays = load_npz(path, MAX_BYTES)
    prefix = "weights/"
    weights = {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
    return weights or arrays


def _read_file(path: Path) -> StateDict:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _read_safetensors(path)
    if suffix == ".npz":
        return _read_npz(path)
    if suffix in _TORCH_SUFFIXES:
        return _read_torch(path)
    raise InputError(f"{path} is not a .pth, .th, .pt, .safetensors or .npz file")


def _read_from_hub(name: str) -> tuple[StateDict, dict[str, Json]]:
    hub = require("huggingface_hub", "hub", "importing by name")
    try:
        settings = json.loads(Path(hub.hf_hub_download(name, "config.json")).read_bytes())
        weights = Path(hub.hf_hub_download(name, "model.safetensors"))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot fetch {name} from Hugging Face: {cause} A downloaded file works too"
        ) from error
    return _read_safetensors(weights), settings.get("pretrained_cfg", {})


def read_weights(source: str) -> tuple[StateDict, dict[str, Json]]:
    """Reads a state dict from a file or from Hugging Face. Pickled code is never run.

    Args:
      source: A PyTorch, .safetensors or .npz file, or a repository such as `timm/resnet18.a1_in1k`.

    Returns:
      The state dict, and timm's `pretrained_cfg`, which says how to prepare images. That is empty for a
      file, and for a repository that has none.

    Raises:
      InputError: The source cannot be found or read, or holds more than plain weights.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return _read_file(path), {}
    name = source.removeprefix("hf:")
    looks_like_path = name.lower().endswith(_SUFFIXES) or path.exists()
    if looks_like_path or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise InputError(
            f"{source!r} is neither a file nor a Hugging Face name such as timm/resnet18.a1_in1k"
        )
    return _read_from_hub(name)


def write_safetensors(
    path: Location, variables: Mapping[str, PyTree], description: Mapping[str, object]
) -> None:
    """Writes a model's variables to a safetensors file, under Flax paths such as `params/head/kernel`.

    Args:
      path: The file to write. It may be on `gs://`.
      variables: The model's collections, by name.
      description: The file's metadata. Each value is stored as JSON.

    Example:
      >>> import tempfile
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     file = f"{folder}/model.safetensors"
      ...     write_safetensors(file, {"params": {"head": {"bias": np.zeros(3, np.float32)}}}, {"seed": 0})
      ...     weights, _ = read_weights(file)
      >>> list(weights)
      ['params/head/bias']
    """
    import safetensors.numpy

    leaves = traverse_util.flatten_dict(dict(variables), sep="/")
    arrays = {name: np.array(leaf, order="C") for name, leaf in leaves.items()}
    entries = {"jaxgate_format": RESULTS_FORMAT, **description}
    metadata = {key: json.dumps(value) for key, value in entries.items()}
    write_file(path, safetensors.numpy.save(arrays, metadata))
