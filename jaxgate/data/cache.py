"""Arrays that are slow to make, kept as memory-mapped files. The cache may be deleted at any time."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxgate._io.storage import cache_folder, digest


def cached_array(key: Any, make: Callable[[], np.ndarray]) -> np.ndarray:
    path = cache_folder() / "arrays" / f"{digest([1, key])}.npy"
    with suppress(OSError, ValueError, EOFError):  # absent or cut short
        return np.load(path, mmap_mode="r")
    array = make()
    with suppress(OSError):  # a read-only or full cache costs only time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch) / path.name
            with partial.open("wb") as file:
                np.save(file, array)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        return np.load(path, mmap_mode="r")
    return array
