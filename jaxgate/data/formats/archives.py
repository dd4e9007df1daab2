"""Unpacks tar and zip archives into the cache, within limits."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from jaxgate._io.cache import mark_used
from jaxgate._io.storage import cache_folder
from jaxgate.data.source import check_size, describe_files
from jaxgate.errors import InputError

MAX_MEMBERS = 2_000_000
# Images and labels shrink far less than this, and a bomb of many small files is caught early by it.
MAX_RATIO = 200
_RATIO_APPLIES_FROM = 256e6
_ZIP_ENCRYPTED_FLAG = 1


def is_archive(path: Path) -> bool:
    """Recognises an archive by its suffix.

    Args:
      path: A file's path.

    Returns:
      True for a zip file, and for a tar file whether compressed or not.
    """
    return path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"))


def _check(archive: Path, members: int, size: int, limit: float) -> None:
    check_size(archive, size, limit)
    if members > MAX_MEMBERS:
        raise InputError(f"{archive} holds more than the limit of {MAX_MEMBERS:,} files")
    if size > max(_RATIO_APPLIES_FROM, MAX_RATIO * archive.stat().st_size):
        raise InputError(f"{archive} unpacks past the limit of {MAX_RATIO} times its size")


def _zip_files(archive: Path, limit: float) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(archive) as zipped:
        entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
        _check(archive, len(entries), sum(entry.file_size for entry in entries), limit)
        for entry in entries:
            if entry.flag_bits & _ZIP_ENCRYPTED_FLAG:
                raise InputError(f"{archive} is encrypted; unpack it first")
            yield entry.filename, zipped.open(entry)


def _tar_files(archive: Path, limit: float) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(archive, "r|*") as tar:
        total = 0
        for count, member in enumerate(tar, 1):
            total += member.size
            _check(archive, count, total, limit)
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content
            elif member.issym() or member.islnk():
                raise InputError(f"{archive} holds the link {member.name!r}; unpack it first")


def _extract(archive: Path, folder: Path, limit: float) -> None:
    """Writes regular files only: links and devices are never created."""
    files = _zip_files if archive.suffix.lower() == ".zip" else _tar_files
    for name, content in files(archive, limit):
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts:
            raise InputError(f"{archive} holds {name!r}, which points outside the archive")
        target = folder / relative
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file)


def unpack(archive: Path, limit: float) -> Path:
    """Unpacks an archive into the cache, unless it is there already.

    Args:
      archive: A zip or tar file.
      limit: The most bytes that the data may unpack to.

    Returns:
      The folder that holds the archive's content.

    Raises:
      InputError: The archive is too large or encrypted, or holds a link or a path that leads outside it.
    """
    signature, _ = describe_files([archive])
    folder = cache_folder() / "unpacked" / signature
    mark_used(folder)
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch) / "content"
        partial.mkdir()
        _extract(archive, partial, limit)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process finished first
                raise
    return folder
