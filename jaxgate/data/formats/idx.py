"""IDX files, as MNIST and Fashion-MNIST are published, gzipped or not."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from jaxgate.data.source import Part, Source, check_size
from jaxgate.errors import InputError


def describe(name: str) -> tuple[str, str] | None:
    """The split, and "images" or "labels"."""
    match = re.search(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$", name.lower())
    return ("train" if match[1] == "train" else "test", match[2]) if match else None


def _read_array(path: Path, rank: int, limit: float) -> np.ndarray:
    if path.is_dir():  # some unzippers wrap each file in a folder of its name
        path = next((entry for entry in path.iterdir() if describe(entry.name)), path)
    try:
        with path.open("rb") as raw:
            # By content: browsers often unzip a download and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic = file.read(4)
            if magic[:3] != b"\0\0\x08" or magic[3:] not in (bytes([rank]), b"\4"):
                raise ValueError("it does not begin as an IDX file of bytes does")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            check_size(path, math.prod(shape), limit)
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def read(entries: list[Path], limit: float) -> Source:
    found = [(entry, role) for entry in entries if (role := describe(entry.name))]
    if len({re.split("train|t10k|test", entry.name.lower())[0] for entry, _ in found}) > 1:
        raise InputError(f"{entries[0].parent} holds the IDX files of several datasets; keep one to a folder")
    files = {kind: entry for entry, kind in found}
    parts = {}
    for split in {split for split, _ in files}:
        for kind in ("images", "labels"):
            if (split, kind) not in files:
                raise InputError(f"{entries[0].parent} has no IDX file of {split} {kind}")
        images = _read_array(files[split, "images"], 3, limit)
        labels = _read_array(files[split, "labels"], 1, limit).astype(np.int64)
        parts[split] = Part(images.reshape(*images.shape[:3], -1), labels)
    return Source(parts)
