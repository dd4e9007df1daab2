"""Reads the files of `torch.save` before PyTorch 1.6, which its newest releases will not load safely.

A file is five pickles (a magic number, a version, the writer's platform, the content, and the order of
the storages), and then each storage's length and bytes. Every name in them but OrderedDict resolves to an
inert stand-in, or is refused.
"""

import math
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Shaped
from numpy.typing import DTypeLike

_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES: dict[str, DTypeLike] = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "Long": "<i8",
    "Int": "<i4",
    "Byte": "u1",
    "Bool": "?",
    "BFloat16": jnp.bfloat16,
}

_Storages: TypeAlias = dict[str, Shaped[np.ndarray, " values"]]


class RefusedName(pickle.UnpicklingError):
    """The message is the name of a class or function that plain weights do not need."""


class _Tensor(NamedTuple):
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def view(self, storages: _Storages) -> np.ndarray:
        values = storages[self.storage]
        if math.prod(self.shape) > len(values):
            raise ValueError("a tensor is larger than its storage")
        strides = [stride * values.itemsize for stride in self.strides]
        return np.ndarray(self.shape, values.dtype, values, self.offset * values.itemsize, strides)


class _Reader(pickle.Unpickler):
    def __init__(self, file: BinaryIO, types: dict[str, np.dtype]) -> None:
        super().__init__(file, encoding="latin1")
        self._types = types

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *fields: _Tensor(*fields[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        kind = name.removesuffix("Storage")
        if module in ("torch", "torch.cuda") and kind in _TYPES:
            return kind
        raise RefusedName(f"{module}.{name}")

    def persistent_load(self, reference: tuple[str, str, str, str, int, *tuple[object, ...]]) -> str:
        tag, kind, key, _device, _length, *view = reference
        if tag != "storage" or any(view):
            raise pickle.UnpicklingError("not a plain storage")
        self._types[key] = np.dtype(_TYPES[kind])
        return key


def is_legacy(path: Path) -> bool:
    """Recognises the old format by its magic number.

    Args:
      path: A file that `torch.save` wrote.

    Returns:
      True if `load` is the reader for it.
    """
    with path.open("rb") as file:
        return _MAGIC.to_bytes(10, "little") in file.read(32)


def _with_arrays(content: object, storages: _Storages, depth: int = 2) -> object:
    if isinstance(content, dict) and depth:
        return {key: _with_arrays(value, storages, depth - 1) for key, value in content.items()}
    return content.view(storages) if isinstance(content, _Tensor) else content


def load(path: Path) -> object:
    """Reads a file of the old format, without PyTorch and without running any code from the file.

    Args:
      path: The file.

    Returns:
      What was saved. The tensors of a state dict become arrays, whether or not another dict wraps it.

    Raises:
      RefusedName: The file refers to a class or function that plain weights do not need.
      ValueError: The file is cut short, or a tensor does not fit its storage.
    """
    types: dict[str, np.dtype] = {}
    storages = {}
    with path.open("rb") as file:
        _magic, _version, _platform, content, order = [_Reader(file, types).load() for _ in range(5)]
        for key in order:
            size = int.from_bytes(file.read(8), "little") * types[key].itemsize
            if size > path.stat().st_size - file.tell():
                raise ValueError("the file is cut short")
            storages[key] = np.frombuffer(file.read(size), types[key])
    return _with_arrays(content, storages)
