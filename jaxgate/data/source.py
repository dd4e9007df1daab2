"""What every reader returns: labelled images as the files hold them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from jaxgate._io.storage import digest
from jaxgate.errors import InputError

MAX_CLASSES = 100_000
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Encoded:
    """Image files, or their bytes, that are decoded on demand."""

    count: int
    read: Callable[[int], Path | IO[bytes]]
    name: Callable[[int], str]
    signature: str  # changes whenever a file does; the key of the decoded cache
    identity: str  # stays the same when the files are moved

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class Part:
    images: np.ndarray | Encoded
    labels: np.ndarray


@dataclass(frozen=True)
class Source:
    parts: dict[str, Part]  # by "train", "validation" and "test"
    class_names: tuple[str, ...] | None = None


def describe_files(files: Iterable[Path]) -> tuple[str, str]:
    """The signature and the identity of some files."""
    stats = [(file, file.stat()) for file in files]
    signature = digest([(str(f), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in stats])
    return signature, digest([(f.name, s.st_size) for f, s in stats])


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def check_size(what: object, size: float, limit: float) -> None:
    if size > limit:
        raise InputError(
            f"{what} unpacks to more than the limit of {limit / 1e9:g} GB; raise data.max_unpacked_gb, "
            "or set data.stream=true for a folder of images"
        )


def without_unlabelled(parts: dict[str, Part]) -> dict[str, Part]:
    """Benchmarks often publish a test split whose labels are all -1."""
    return {name: part for name, part in parts.items() if name == "train" or (part.labels >= 0).any()}
