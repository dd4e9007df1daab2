"""Reads one file of weights as the state dicts that it holds, without PyTorch and without running its code.

No name in a pickle is ever imported. A tensor becomes a note of where its values lie, and every other object
becomes a `_StandIn`. So a checkpoint may hold its arguments, paths or loggers beside its weights.
"""

import math
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
import safetensors
from numpy.typing import DTypeLike

from jaxgate.data.formats.npz import load_npz
from jaxgate.errors import InputError

Arrays = dict[str, np.ndarray]

MAX_BYTES = 16e9
MAX_NESTING = 8
USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")  # where training scripts keep the weights
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_STORAGE_TYPES: dict[str, DTypeLike] = {
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "HalfStorage": "<f2",
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
    "ComplexFloatStorage": "<c8",
    "ComplexDoubleStorage": "<c16",
}
_PACKED_TENSORS = {
    "torch._utils._rebuild_sparse_tensor": "sparse tensor. Call to_dense()",
    "torch._utils._rebuild_qtensor": "quantised tensor. Call dequantize()",
}
# Safety does not rest on these lists, since a stand-in would run nothing either. But no training script
# saves such a call, so its owner should hear of it before opening the file with another program.
_SYSTEM_MODULES = ("os", "posix", "nt", "subprocess", "runpy", "shutil", "socket", "webbrowser")
_BUILTIN_MODULES = ("builtins", "__builtin__", "io", "_io")
_BUILTIN_ACTIONS = ("eval", "exec", "compile", "open", "print", "__import__")


@dataclass(frozen=True)
class Checkpoint:
    """What a file of weights holds."""

    state_dicts: dict[str, Arrays]  # under the keys that lead to each: "" for the whole file, or "model.ema."
    entries: Mapping[object, object] = field(default_factory=dict)  # the top level of a PyTorch file

    @property
    def arrays(self) -> Arrays:
        """The arrays of all the state dicts, under their full names."""
        return {prefix + key: each[key] for prefix, each in self.state_dicts.items() for key in each}


def read_checkpoint(path: Path) -> Checkpoint:
    """Reads a .safetensors or .npz file, or a file of `torch.save` under any name."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run 'git lfs pull' beside it")
    if path.suffix.lower() == ".safetensors":
        return Checkpoint({"": read_safetensors(path)[0]})
    if path.suffix.lower() == ".npz":
        arrays = load_npz(path, MAX_BYTES)
        weights = {key.removeprefix("weights/"): arrays[key] for key in arrays if key.startswith("weights/")}
        return Checkpoint({"": weights or arrays})
    try:
        return _read_legacy(path) if _LEGACY_MAGIC in start[:32] else _read_zipped(path)
    except (InputError, PermissionError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(
            f"cannot read {path}: it is damaged, or not a PyTorch, .safetensors or .npz file"
        ) from error


def read_safetensors(path: Path) -> tuple[Arrays, dict[str, str]]:
    """The arrays and the metadata of a safetensors file."""
    try:
        with safetensors.safe_open(path, "numpy") as file:  # importing JAX has taught NumPy bfloat16
            return {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata() or {}
    except Exception as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from error


class _StandIn(dict[object, object]):
    """Takes the place of a pickled object. It holds the object's items and attributes, and does nothing."""

    origin: str  # the class or function that the pickle asked for

    def __init__(self, *arguments: object) -> None:
        super().__init__()

    def __call__(self, *arguments: object) -> Self:
        return self

    def __hash__(self) -> int:  # type: ignore[override]  # an enum, say, may be the key of a dict
        return id(self)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def extend(self, items: object) -> None:
        """Drops the items of a pickled subclass of `list`."""


class _Tensor(NamedTuple):
    """Where a tensor's values lie. The offset and the strides count values, not bytes."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, values: np.ndarray) -> np.ndarray:
        if math.prod(self.shape) > len(values):
            raise ValueError("a tensor is larger than its storage")
        strides = [stride * values.itemsize for stride in self.strides]
        return np.ndarray(self.shape, values.dtype, values, self.offset * values.itemsize, strides)


class _Reader(pickle.Unpickler):
    """Reads one pickle, and adds the type of each storage that it refers to to `types`."""

    def __init__(self, file: IO[bytes], path: Path, types: dict[str, np.dtype]) -> None:
        super().__init__(file, encoding="latin1")
        self._path, self._types = path, types

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *fields: _Tensor(*fields[:4])
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):  # a tensor with attributes
            return lambda rebuild, _type, fields, _attributes: rebuild(*fields)
        if module in ("torch", "torch.cuda") and name in _STORAGE_TYPES:
            return name
        if module in _SYSTEM_MODULES or (module in _BUILTIN_MODULES and name in _BUILTIN_ACTIONS):
            raise InputError(
                f"{self._path} holds a pickled call of {module}.{name}, which was not run. Weights need no "
                "such call, so do not trust this file"
            )
        return type("StandIn", (_StandIn,), {"origin": f"{module}.{name}"})

    def persistent_load(self, reference: tuple[object, ...]) -> object:
        if reference[0] == "module":  # the old format stores a module's class with its source text
            return reference[1]
        tag, kind, key, _device, _length, *view = reference
        if tag != "storage" or any(view):
            raise pickle.UnpicklingError("not a plain storage")
        self._types[str(key)] = np.dtype(_STORAGE_TYPES[kind] if isinstance(kind, str) else "u1")
        return key


def _read_legacy(path: Path) -> Checkpoint:
    """Before PyTorch 1.6, a file is five pickles, and then the length and the bytes of each storage."""
    types: dict[str, np.dtype] = {}
    storages = {}
    with path.open("rb") as file:
        _magic, _version, _platform, content, order = [_Reader(file, path, types).load() for _ in range(5)]
        for key in order:
            size = int.from_bytes(file.read(8), "little") * types[key].itemsize
            if size > path.stat().st_size - file.tell():
                raise ValueError("the file is cut short")
            storages[key] = np.frombuffer(file.read(size), types[key])
    return _as_checkpoint(content, storages.__getitem__, path)


def _read_zipped(path: Path) -> Checkpoint:
    """Since PyTorch 1.6, a file is a zip of one pickle and one entry for each storage."""
    types: dict[str, np.dtype] = {}
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES / 1e9:g} GB")
        folder = archive.namelist()[0].partition("/")[0]
        if f"{folder}/byteorder" in archive.namelist() and archive.read(f"{folder}/byteorder") != b"little":
            raise InputError(f"{path} was saved on a big-endian machine. Save it as safetensors")
        with archive.open(f"{folder}/data.pkl") as file:
            content = _Reader(file, path, types).load()

        @cache
        def read_storage(key: str) -> np.ndarray:
            return np.frombuffer(bytearray(archive.read(f"{folder}/data/{key}")), types[key])

        return _as_checkpoint(content, read_storage, path)


def _as_dict(value: object) -> Mapping[object, object] | None:
    """The items of a dict, or of a list by position. None for anything else, such as a whole Module."""
    if isinstance(value, list | tuple) and not isinstance(value, _Tensor):
        return dict(enumerate(value))
    is_module = isinstance(value, _StandIn) and isinstance(value.get("_modules"), Mapping)
    return value if isinstance(value, Mapping) and not is_module else None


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


def _as_checkpoint(content: object, read_storage: Callable[[str], np.ndarray], path: Path) -> Checkpoint:
    with_tensors = {
        prefix: tensors
        for prefix, values in nested_dicts(content)
        if (tensors := {str(key): value for key, value in values.items() if isinstance(value, _Tensor)})
    }
    # Where some dicts hold a layer's weights, the others, such as an optimizer's state, are never read.
    of_layers = [
        prefix for prefix, keys in with_tensors.items() if any(f".{k}".endswith(".weight") for k in keys)
    ]
    state_dicts = {
        prefix: {
            key: tensor.within(read_storage(tensor.storage)) for key, tensor in with_tensors[prefix].items()
        }
        for prefix in of_layers or with_tensors
    }
    for prefix, values in nested_dicts(content):
        for key, value in values.items() if prefix in state_dicts else ():
            if isinstance(value, _StandIn) and (kind := _PACKED_TENSORS.get(value.origin)):
                raise InputError(f"{path} holds {key!r} as a {kind} before saving")
    entries = content if isinstance(content, Mapping) else {}
    has_layers = any(key.endswith(".weight") for arrays in state_dicts.values() for key in arrays)
    for value in (content, *(entries.get(key) for key in USUAL_KEYS)):
        # A whole module keeps its computation in its class, which only running its code could show.
        if isinstance(value, _StandIn) and not has_layers:
            raise InputError(f"{path} holds a pickled {value.origin}, not weights. Save model.state_dict()")
    if not state_dicts:
        raise InputError(f"{path} holds no state dict within {MAX_NESTING} levels. Save model.state_dict()")
    return Checkpoint(state_dicts, entries)
