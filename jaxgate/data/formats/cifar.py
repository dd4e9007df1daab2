"""CIFAR-10 and CIFAR-100, in the Python and the binary layout."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxgate.config.files import read_text
from jaxgate.data.source import Part, Source
from jaxgate.errors import InputError

_PIXELS = 3 * 32 * 32


class _Inert:
    """Stands in for NumPy's constructors: it keeps what it is given and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        self.contents = arguments

    def __setstate__(self, state: Any) -> None:
        self.contents = state

    def pixels(self) -> np.ndarray:
        raw = next(item for item in self.contents if isinstance(item, bytes | bytearray))
        flat = np.frombuffer(raw, np.uint8)
        by_column = any(item is True or item == "F" for item in self.contents)
        return flat.reshape(-1, _PIXELS, order="F" if by_column else "C")


class _DataOnly(pickle.Unpickler):
    """Builds containers, numbers and bytes. It imports nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in old protocols
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and pickled code is never run")


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return {_text(key): value for key, value in _DataOnly(file, encoding="bytes").load().items()}
    except Exception as error:
        raise InputError(f"{path} is not a CIFAR batch: {error}") from error


def is_batch(name: str) -> bool:
    return bool(re.fullmatch(r"(data_batch_\d+|test_batch)(\.bin)?|(train|test)\.bin|meta", name))


def _read_batch(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if path.suffix == ".bin":
        header = 1 if "batch" in path.name else 2  # CIFAR-100 puts a coarse label before the fine one
        flat = np.fromfile(path, np.uint8)
        if flat.size % (header + _PIXELS):
            raise InputError(f"{path} is cut short: its size is no multiple of {header + _PIXELS} bytes")
        records = flat.reshape(-1, header + _PIXELS)
        return records[:, header:], records[:, header - 1].astype(np.int64)
    batch = _unpickle(path)
    try:
        return batch["data"].pixels(), np.array(batch.get("fine_labels") or batch["labels"], np.int64)
    except (KeyError, AttributeError, StopIteration, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a CIFAR batch: it needs 'data' and a list of 'labels'") from error


def _class_names(files: dict[str, Path]) -> tuple[str, ...] | None:
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        if name in files:
            return tuple(line.strip() for line in read_text(files[name]).splitlines() if line.strip())
    for name, key in (("batches.meta", "label_names"), ("meta", "fine_label_names")):
        if name in files:
            return tuple(map(_text, _unpickle(files[name])[key]))
    return None


def read(entries: list[Path]) -> Source:
    files = {entry.name: entry for entry in entries if entry.is_file()}
    parts = {}
    for split, pattern in (("train", r"(data_batch_\d+|train)(\.bin)?"), ("test", r"test(_batch)?(\.bin)?")):
        paths = [path for name, path in files.items() if re.fullmatch(pattern, name)]
        paths = [path for path in paths if path.suffix == ".bin"] or paths  # never both layouts at once
        if paths:
            pixels, labels = (np.concatenate(column) for column in zip(*map(_read_batch, paths), strict=True))
            parts[split] = Part(
                np.ascontiguousarray(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), labels
            )
    return Source(parts, _class_names(files))
