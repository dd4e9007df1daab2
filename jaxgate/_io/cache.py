"""The cache: private to its user, and within a size limit. Everything in it can be made again."""

import logging
import os
import re
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from jaxgate._io.locking import when_free
from jaxgate._io.storage import as_path, cache_folder, digest
from jaxgate.errors import InputError

Section = Literal["arrays", "compiled", "kernels", "locks", "unpacked"]

DEFAULT_GIGABYTES = 20.0
# Every entry has a hash in its name. Anything else is not jaxgate's to remove.
_HASH = re.compile("[0-9a-f]{32}")
# A run that streams goes on reading an unpacked archive. The other entries can go once they are open.
_SECONDS_THAT_AN_ARCHIVE_IS_SPARED = 7 * 24 * 3600
_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH
_CHECKSUM_BYTES = 4

log = logging.getLogger(__name__)
_warn_once = cache(log.warning)


def _distrust(folder: Path) -> PermissionError:
    cause = f"{folder} is not private to this user; point JAXGATE_CACHE at a folder of your own"
    _warn_once("Warning: not using the cache, since %s", cause)
    return PermissionError(cause)


def _entries(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _HASH.search(path.name)]


def _remove(entry: Path) -> None:
    if entry.is_dir() and not entry.is_symlink():
        # Renamed first, so that a kill cannot leave half an entry under its own name.
        shutil.rmtree(entry.rename(entry.with_name(f"{entry.name}.removed")))
    else:
        entry.unlink()


def private_folder(section: Section) -> Path:
    """A section of the cache that only this user can enter, and that holds only what this user wrote.

    The cache holds private images and code that will be run, so every use of it starts here. OSError means
    that there is no such folder to be had, and the caller goes without.
    """
    root, folder = cache_folder(), cache_folder() / section
    root.mkdir(0o700, parents=True, exist_ok=True)
    if os.name == "nt":  # there this mode becomes a private access list, and files have no user number
        folder.mkdir(0o700, exist_ok=True)
        return folder
    user, status = os.geteuid(), root.stat()
    if status.st_uid not in (user, 0):
        raise _distrust(root)
    # Whoever can write here can swap a section for their own, unless the folder is sticky, as /tmp is.
    if status.st_mode & _OTHERS_MAY_WRITE and not status.st_mode & stat.S_ISVTX:
        if status.st_uid != user:
            raise _distrust(root)
        root.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS_MAY_WRITE)

    folder.mkdir(0o700, exist_ok=True)
    status = folder.stat()
    if {status.st_uid, folder.lstat().st_uid} != {user}:
        raise _distrust(folder)
    if status.st_mode & 0o077:
        folder.chmod(0o700)
        if folder.stat().st_mode & 0o077:  # a file system without permissions
            raise _distrust(folder)
    for entry in _entries(folder):
        with suppress(FileNotFoundError):  # another process has removed it
            inside = entry.iterdir() if section == "kernels" and entry.is_dir() else ()
            is_own = all(path.lstat().st_uid == user for path in (entry, *inside))
            could_be_changed = status.st_mode & _OTHERS_MAY_WRITE or (
                status.st_mode & 0o011 and entry.lstat().st_mode & _OTHERS_MAY_WRITE
            )
            if could_be_changed or not is_own:
                _remove(entry)
    return folder


def mark_used(entry: Path) -> None:
    """Moves a file or folder of the cache to the back of the queue for removal."""
    with suppress(OSError):
        os.utime(entry)


@contextmanager
def one_maker(entry: Path) -> Iterator[None]:
    """Of the processes that need an entry of the cache, one at a time enters. Look for the entry inside."""
    with ExitStack() as stack:
        with suppress(OSError, InputError):  # a cache that cannot be written has no entries to share
            stack.enter_context(when_free(as_path(private_folder("locks") / entry.stem)))
        yield


def _checksum(path: Path, length: int) -> bytes:
    """The CRC-32 of a file's first `length` bytes."""
    value = 0
    with path.open("rb") as file:
        for start in range(0, length, 2**20):
            value = zlib.crc32(file.read(min(2**20, length - start)), value)
    return value.to_bytes(_CHECKSUM_BYTES)


def _read_array(path: Path) -> np.ndarray | None:
    """An entry is an .npy file followed by its checksum. None if it is absent or damaged."""
    with suppress(OSError), path.open("rb") as file:
        length = file.seek(max(0, path.stat().st_size - _CHECKSUM_BYTES))
        if length and file.read() == _checksum(path, length):
            return np.load(path, mmap_mode="r")
        log.info("The cache entry %s is damaged; making it again", path)
    return None


def _write_array(path: Path, array: np.ndarray) -> None:
    with tempfile.TemporaryDirectory(prefix=path.stem, dir=path.parent) as scratch:  # so that it is pruned
        partial = Path(scratch, path.name)
        np.save(partial, array)
        with partial.open("ab") as file:
            file.write(_checksum(partial, partial.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def cached_array(key: Sequence[object], make: Callable[[], np.ndarray]) -> np.ndarray:
    """What `make` returns, made once and then memory-mapped. `key` is all that it depends on, as JSON."""
    try:
        path = private_folder("arrays") / f"{digest([2, key])}.npy"
    except OSError:
        return make()
    mark_used(path)
    existed = path.exists()
    if existed and (array := _read_array(path)) is not None:
        return array
    with one_maker(path):
        if not existed and (array := _read_array(path)) is not None:  # made while this process waited
            return array
        array = make()
        with suppress(OSError):  # a read-only or full cache costs only time
            _write_array(path, array)
            return np.load(path, mmap_mode="r")
        return array


def _limit_in_bytes() -> float:
    text = os.environ.get("JAXGATE_CACHE_GB") or DEFAULT_GIGABYTES
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"JAXGATE_CACHE_GB must be a number of gigabytes; got {text!r}")


def _last_use_and_size(entry: Path) -> tuple[float, int]:
    status = entry.stat()
    if entry.is_dir():
        return status.st_mtime, sum(file.lstat().st_size for file in entry.rglob("*") if not file.is_dir())
    return max(status.st_atime, status.st_mtime), status.st_size


def prune_cache() -> None:
    """Removes the entries that have gone unused for longest, until the cache is within its limit."""
    entries = []
    for section in get_args(Section):
        # An archive in use does not count towards the limit, or a large one would push out all the rest.
        spared_from = time.time() - _SECONDS_THAT_AN_ARCHIVE_IS_SPARED if section == "unpacked" else np.inf
        with suppress(OSError):
            for entry in _entries(private_folder(section)):
                with suppress(OSError):  # another process has removed it
                    if entry.stat().st_mtime < spared_from:
                        entries.append((*_last_use_and_size(entry), entry))
    excess = sum(size for _, size, _ in entries) - _limit_in_bytes()
    for _, size, entry in sorted(entries):
        if excess <= 0:
            return
        with suppress(OSError):
            _remove(entry)
            excess -= size
