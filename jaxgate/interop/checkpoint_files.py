"""Reads one file of weights, in any of the formats, as the state dicts that it holds."""

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from jaxgate.data.formats.npz import load_npz
from jaxgate.errors import InputError
from jaxgate.interop import legacy_torch
from jaxgate.interop.torch_pickle import RefusedName, Saved, StandIn, Tensor, is_module, unpickle

MAX_BYTES = 16e9
MAX_NESTING = 8
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")
"""The keys under which training scripts most often keep the weights."""

Arrays = dict[str, np.ndarray]
"""A state dict as NumPy arrays."""


@dataclass(frozen=True)
class Checkpoint:
    """What a file of weights holds.

    Attributes:
      state_dicts: Each state dict, under the keys that lead to it: "" for the whole file, or "model.ema.".
      entries: The top level of a PyTorch file, where a training script keeps its arguments and classes.
    """

    state_dicts: dict[str, Arrays]
    entries: Mapping[object, object] = field(default_factory=dict)

    @property
    def arrays(self) -> Arrays:
        """The arrays of all the state dicts, under their full names."""
        return {
            prefix + key: array
            for prefix, arrays in self.state_dicts.items()
            for key, array in arrays.items()
        }


def _load_zipped(archive: zipfile.ZipFile) -> Saved:
    """Since PyTorch 1.6, a file is a zip of one pickle and one entry for each storage."""
    if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
        raise InputError(f"{archive.filename} unpacks to more than the limit of {MAX_BYTES / 1e9:g} GB")
    folder = archive.namelist()[0].partition("/")[0]
    if f"{folder}/byteorder" in archive.namelist() and archive.read(f"{folder}/byteorder") != b"little":
        raise InputError(f"{archive.filename} was saved on a big-endian machine. Save it as safetensors")
    types: dict[str, np.dtype] = {}
    with archive.open(f"{folder}/data.pkl") as file:
        content = unpickle(file, types)

    @cache
    def read_storage(key: str) -> np.ndarray:
        return np.frombuffer(bytearray(archive.read(f"{folder}/data/{key}")), types[key])

    return Saved(content, read_storage)


def _as_dict(value: object) -> Mapping[object, object] | None:
    """The items of a dict, or of a list by position. None for anything else."""
    if isinstance(value, list | tuple) and not isinstance(value, Tensor):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) and not is_module(value) else None


def nested_dicts(content: object) -> Iterator[tuple[str, Mapping[object, object]]]:
    """Each dict with the keys that lead to it, outermost first. A pickle may hold one dict many times."""
    seen = set()
    level = [("", content)]
    for _ in range(MAX_NESTING):
        deeper: list[tuple[str, object]] = []
        for prefix, value in level:
            if id(value) not in seen and (items := _as_dict(value)):
                seen.add(id(value))
                yield prefix, items
                deeper += [(f"{prefix}{key}.", item) for key, item in items.items()]
        level = deeper


def _state_dicts(saved: Saved) -> dict[str, Arrays]:
    """The dicts that hold a layer's weights. An optimizer's state, for example, is never read."""
    tensors_in = {
        prefix: {str(key): value for key, value in values.items() if isinstance(value, Tensor)}
        for prefix, values in nested_dicts(saved.content)
    }
    prefixes = [
        prefix
        for prefix, tensors in tensors_in.items()
        if any(key.rpartition(".")[2] == "weight" for key in tensors)
    ]
    if not prefixes:  # a state dict may name its tensors in any way
        prefixes = [prefix for prefix, tensors in tensors_in.items() if tensors]
    return {
        prefix: {key: saved.array(tensor) for key, tensor in tensors_in[prefix].items()}
        for prefix in prefixes
    }


def _as_checkpoint(saved: Saved, path: Path) -> Checkpoint:
    content = saved.content
    entries = content if isinstance(content, Mapping) else {}
    state_dicts = _state_dicts(saved)
    has_layers = any(key.endswith(".weight") for arrays in state_dicts.values() for key in arrays)
    for value in (content, *(entries.get(key) for key in USUAL_KEYS)):
        # A whole module keeps its computation in its class, which only running its code could show.
        if isinstance(value, StandIn) and not has_layers:
            raise InputError(f"{path} holds a pickled {value.origin}, not weights. Save model.state_dict()")
    if not state_dicts:
        raise InputError(f"{path} holds no state dict within {MAX_NESTING} levels. Save model.state_dict()")
    return Checkpoint(state_dicts, entries)


def _read_torch(path: Path) -> Checkpoint:
    try:
        if legacy_torch.is_legacy(path):
            return _as_checkpoint(legacy_torch.load(path), path)
        with zipfile.ZipFile(path) as archive:
            return _as_checkpoint(_load_zipped(archive), path)
    except (InputError, PermissionError):
        raise
    except RefusedName as error:
        raise InputError(
            f"{path} holds a pickled call of {error}, which was not run. Weights need no such call, "
            "so do not trust this file"
        ) from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"cannot read {path}: it is damaged, or not a PyTorch, .safetensors or .npz file"
        ) from error


def read_safetensors(path: Path) -> tuple[Arrays, dict[str, str]]:
    """Reads a safetensors file.

    Args:
      path: The file.

    Returns:
      Its arrays and its metadata.

    Raises:
      InputError: The file is missing or damaged.
    """
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:  # importing JAX has taught NumPy bfloat16
            return {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata() or {}
    except Exception as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from error


def _read_npz(path: Path) -> Arrays:
    """The arrays under "weights/" if there are any, and otherwise all of them."""
    arrays = load_npz(path, MAX_BYTES)
    prefix = "weights/"
    weights = {key.removeprefix(prefix): array for key, array in arrays.items() if key.startswith(prefix)}
    return weights or arrays


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a file of weights. Pickled code is never run.

    Args:
      path: A .safetensors or .npz file, or a file of `torch.save` under any name.

    Returns:
      The state dicts, and what else the file holds.

    Raises:
      InputError: The file is damaged, holds no state dict, or tries to run a program.
    """
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull' beside it")
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        arrays, _ = read_safetensors(path)
        return Checkpoint({"": arrays})
    if suffix == ".npz":
        return Checkpoint({"": _read_npz(path)})
    return _read_torch(path)
