"""IDX files, as MNIST and Fashion-MNIST are published, gzipped or not."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from jaxgate.data.source import Part, Source, check_size
from jaxgate.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"
_IDX_OF_BYTES = b"\0\0\x08"  # the next byte is the number of axes


def describe(name: str) -> tuple[str, str] | None:
    """Recognises an IDX file, and says what it holds.

    Args:
      name: A file's name.

    Returns:
      The split, and "images" or "labels". It is None if this is not the name of an IDX file.
    """
    match = re.search(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$", name.lower())
    if not match:
        return None
    split = "train" if match[1] == "train" else "test"
    return split, match[2]


def _read_array(path: Path, rank: int, limit: float) -> UInt8[np.ndarray, "count ..."]:
    if path.is_dir():  # some unzippers wrap each file in a folder of its name
        path = next((entry for entry in path.iterdir() if describe(entry.name)), path)
    try:
        with path.open("rb") as raw:
            # By content: browsers often unzip a download and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw
            magic = file.read(4)
            allowed_ranks = (bytes([rank]), bytes([4]))  # colour images have a fourth axis
            if magic[:3] != _IDX_OF_BYTES or magic[3:] not in allowed_ranks:
                raise ValueError("it does not begin as an IDX file of bytes does")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            check_size(path, math.prod(shape), limit)
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def read(entries: list[Path], limit: float) -> Source:
    """Reads a folder of IDX files.

    Args:
      entries: The folder's content, sorted.
      limit: The most bytes that the data may unpack to.

    Returns:
      The training and test splits that are there.

    Raises:
      InputError: A file is missing, damaged or too large, or the folder holds several datasets.
    """
    files = {}
    datasets = set()
    for entry in entries:
        if role := describe(entry.name):
            files[role] = entry
            prefix = re.split("train|t10k|test", entry.name.lower())[0]  # such as "emnist-digits-"
            datasets.add(prefix)
    if len(datasets) > 1:
        raise InputError(f"{entries[0].parent} holds the IDX files of several datasets; keep one to a folder")
    parts = {}
    for split in {split for split, _ in files}:
        for kind in ("images", "labels"):
            if (split, kind) not in files:
                raise InputError(f"{entries[0].parent} has no IDX file of {split} {kind}")
        images = _read_array(files[split, "images"], 3, limit)
        labels = _read_array(files[split, "labels"], 1, limit).astype(np.int64)
        parts[split] = Part(images.reshape(*images.shape[:3], -1), labels)
    return Source(parts)
