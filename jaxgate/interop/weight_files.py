"""Reads state dicts from files and from Hugging Face, and writes safetensors."""

import json
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from jaxgate._io.storage import FORMAT, Location, write_file
from jaxgate.data.formats.arrays import load_npz
from jaxgate.errors import InputError, require
from jaxgate.interop import legacy_torch

MAX_BYTES = 16e9
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")


def _refused_name(error: Exception) -> str | None:
    if isinstance(error, legacy_torch.RefusedName):
        return str(error)
    match = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))  # PyTorch has no type for this
    return match[1] if match else None


def _read_torch(path: Path) -> Mapping[str, Any]:
    load: Any = legacy_torch.load
    if not legacy_torch.is_legacy(path):
        torch = require("torch", "torch", f"reading {path.name}")
        load = partial(torch.load, map_location="cpu", weights_only=True)
    try:
        content = load(path)
    except Exception as error:
        refused = _refused_name(error)
        cause = f"it holds a pickled {refused}" if refused else "it is damaged, or not a PyTorch file"
        raise InputError(f"cannot read {path} as plain weights: {cause}. Save model.state_dict()") from error
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict")
    return next((content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)), content)


def _read_safetensors(path: Path) -> Mapping[str, Any]:
    import safetensors.flax  # unlike the NumPy reader, this one knows bfloat16

    try:
        return safetensors.flax.load_file(path)
    except Exception as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from error


def _read_file(path: Path) -> Mapping[str, Any]:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return _read_safetensors(path)
    if suffix == ".npz":
        arrays = load_npz(path, MAX_BYTES)
        return {
            k.removeprefix("weights/"): v for k, v in arrays.items() if k.startswith("weights/")
        } or arrays
    if suffix in (".pth", ".th", ".pt", ".bin", ".tar", ".ckpt"):
        return _read_torch(path)
    raise InputError(f"{path} is not a .pth, .th, .pt, .safetensors or .npz file")


def read_weights(source: str) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The state dict in a file or a Hugging Face repository, and timm's `pretrained_cfg` if it has one."""
    path = Path(source).expanduser()
    if path.is_file():
        return _read_file(path), {}
    name = source.removeprefix("hf:")
    looks_like_file = re.search(r"\.(pth|th|pt|bin|tar|ckpt|npz|safetensors)$", name.lower())
    if looks_like_file or path.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise InputError(
            f"{source!r} is neither a file nor a Hugging Face name such as timm/resnet18.a1_in1k"
        )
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


def write_safetensors(path: Location, variables: Mapping[str, Any], description: Mapping[str, Any]) -> None:
    """Keys are Flax paths such as `params/head/kernel`. Each entry of `description` is JSON metadata."""
    import safetensors.numpy

    flat = traverse_util.flatten_dict(dict(variables), sep="/")
    metadata = {key: json.dumps(value) for key, value in {"jaxgate_format": FORMAT, **description}.items()}
    write_file(path, safetensors.numpy.save({k: np.array(v, order="C") for k, v in flat.items()}, metadata))
