"""Unpacks tar and zip archives into the cache, within limits."""

import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from jaxgate._io.storage import cache_folder
from jaxgate.data.source import check_size, describe_files
from jaxgate.errors import InputError

MAX_MEMBERS = 2_000_000
# Images and labels shrink far less than this, and a bomb of many small files is caught early by it.
MAX_RATIO, _RATIO_APPLIES_FROM = 200, 256e6


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"))


def _check(archive: Path, members: int, size: int, limit: float) -> None:
    check_size(archive, size, limit)
    if members > MAX_MEMBERS:
        raise InputError(f"{archive} holds more than the limit of {MAX_MEMBERS:,} files")
    if size > max(_RATIO_APPLIES_FROM, MAX_RATIO * archive.stat().st_size):
        raise InputError(f"{archive} unpacks past the limit of {MAX_RATIO} times its size")


def _files(archive: Path, limit: float) -> Iterator[tuple[str, IO[bytes]]]:
    """Regular files only: links and devices are never created."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
            _check(archive, len(entries), sum(entry.file_size for entry in entries), limit)
            for entry in entries:
                if entry.flag_bits & 1:
                    raise InputError(f"{archive} is encrypted; unpack it first")
                yield entry.filename, zipped.open(entry)
        return
    with tarfile.open(archive, "r|*") as tar:
        total = 0
        for count, member in enumerate(tar, 1):
            total += member.size
            _check(archive, count, total, limit)
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content
            elif member.issym() or member.islnk():
                raise InputError(f"{archive} holds the link {member.name!r}; unpack it first")


def unpack(archive: Path, limit: float) -> Path:
    folder = cache_folder() / "unpacked" / describe_files([archive])[0]
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        partial = Path(scratch) / "content"
        partial.mkdir()
        for name, content in _files(archive, limit):
            relative = PurePosixPath(name.replace("\\", "/"))
            if relative.is_absolute() or ".." in relative.parts:
                raise InputError(f"{archive} holds {name!r}, which points outside the archive")
            (partial / relative).parent.mkdir(parents=True, exist_ok=True)
            with (partial / relative).open("wb") as file:
                shutil.copyfileobj(content, file)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process finished first
                raise
    return folder
