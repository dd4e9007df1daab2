"""Arrays that are slow to make, kept as memory-mapped files. The cache may be deleted at any time."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from jaxgate._io.cache import mark_used
from jaxgate._io.storage import cache_folder, digest


def _save_atomically(path: Path, array: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch) / path.name
        with partial.open("wb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def cached_array(key: Sequence[object], make: Callable[[], np.ndarray]) -> np.ndarray:
    """Reads an array from the cache, making and storing it first if it is not there.

    Args:
      key: Everything that the array depends on, as values that JSON can hold.
      make: A function that computes the array.

    Returns:
      The array. It is memory-mapped and read-only, unless the cache cannot be written.
    """
    path = cache_folder() / "arrays" / f"{digest([1, key])}.npy"
    mark_used(path)
    with suppress(OSError, ValueError, EOFError):  # absent or cut short
        return np.load(path, mmap_mode="r")
    array = make()
    with suppress(OSError):  # a read-only or full cache costs only time
        _save_atomically(path, array)
        return np.load(path, mmap_mode="r")
    return array
