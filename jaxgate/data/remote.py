"""Copies a prepared data set from an object store into the cache, once for each host.

Training reads single records in random order, which would take a request for each one.
"""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from etils import epath

from jaxgate._io.cache import mark_used, one_maker, private_folder
from jaxgate._io.storage import cache_folder, digest
from jaxgate.errors import InputError

_COPIES_AT_ONCE = 8

log = logging.getLogger(__name__)


def _copy(source: epath.Path, folder: Path) -> None:
    with source.open("rb") as original, (folder / source.name).open("wb") as copy:
        shutil.copyfileobj(original, copy, length=2**24)


def local_copy(remote: epath.Path) -> Path:
    """Returns a local folder with the files that lie directly in `remote`.

    Raises:
      InputError: The cache's disk has too little room for them.
    """
    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        entries = sorted(remote.iterdir())
        statuses = zip(entries, pool.map(lambda entry: entry.stat(), entries), strict=True)
        files = {entry: status for entry, status in statuses if not status.is_directory}
        key = [(str(file), status.length, status.mtime) for file, status in files.items()]
        folder = private_folder("unpacked") / digest(key)
        with one_maker(folder):
            if not folder.exists():
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)  # left by a copy that was killed
                partial.mkdir(parents=True)
                size = sum(status.length for status in files.values())
                if size > shutil.disk_usage(partial).free:
                    raise InputError(
                        f"{remote} holds {size / 1e9:,.1f} GB, more than is free in {cache_folder()}. Point "
                        "JAXGATE_CACHE at a larger disk, or mount the bucket and give its local path"
                    )
                log.info("Copying %s (%.1f GB) to this host, once", remote, size / 1e9)
                list(pool.map(lambda file: _copy(file, partial), files))  # reading raises a thread's error
                partial.rename(folder)
    mark_used(folder)
    return folder
