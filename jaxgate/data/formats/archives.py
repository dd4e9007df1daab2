"""Unpacks tar and zip archives into the cache, within limits."""

import gzip
import json
import lzma
import os
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from jaxgate._io.cache import mark_used, one_maker, private_folder
from jaxgate._io.storage import digest
from jaxgate.data import notes
from jaxgate.data.source import check_size, describe_files
from jaxgate.errors import InputError

MAX_MEMBERS = 2_000_000
# Images and labels shrink far less than this, and a bomb of many small files is caught early by it.
MAX_RATIO = 200
_RATIO_APPLIES_FROM = 256e6
_MOST_PADDING = 2 * tarfile.RECORDSIZE  # what tar writes after its last file, with room to spare
_DAMAGE = (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error, zipfile.BadZipFile, tarfile.ReadError)
_ZIP_ENCRYPTED_FLAG = 1
_ZIP_UTF8_FLAG = 0x800
_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
# In each unpacked folder: a hash of the state of its files, and the warnings that unpacking gave.
_RECEIPT = ".jaxgate-unpacked.json"


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def unpack(archive: Path, limit: float) -> Path:
    """The cache's folder with an archive's content, unpacked unless it is there already and intact."""
    folder = private_folder("unpacked") / describe_files([archive])[0]
    mark_used(folder)
    with one_maker(folder):
        warnings = _warnings_if_intact(folder)
        if warnings is None:
            warnings = _unpack_afresh(archive, folder, limit)
    for warning in warnings:
        notes.warn(warning)
    return folder


def _state(folder: Path) -> str:
    """A hash that changes when a file is added, removed or written to."""
    files = []
    for parent, _, names in os.walk(folder):
        for name in names:
            if name != _RECEIPT:
                status = os.stat(os.path.join(parent, name))
                place = parent.removeprefix(str(folder))
                files.append((place, name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest(sorted(files))


def _warnings_if_intact(folder: Path) -> list[str] | None:
    """None if the folder is absent, or is not as it was unpacked."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        receipt = json.loads((folder / _RECEIPT).read_bytes())
        if receipt["state"] == _state(folder):
            return list(receipt["warnings"])
    return None


def _unpack_afresh(archive: Path, folder: Path, limit: float) -> list[str]:
    # With the hash in its name, what a kill leaves is pruned.
    with tempfile.TemporaryDirectory(prefix=folder.name, dir=folder.parent) as scratch:
        partial = Path(scratch) / "content"
        partial.mkdir()
        try:
            with notes.held_back() as said:
                _extract(archive, partial, limit)
        except _DAMAGE as error:
            cause = str(error).partition(":\n")[0]  # tarfile goes on to list each method that it tried
            raise InputError(f"cannot read {archive}, which is damaged or cut short: {cause}") from error
        warnings = list(dict.fromkeys(said.warnings))
        (partial / _RECEIPT).write_text(json.dumps({"state": _state(partial), "warnings": warnings}))
        if _warnings_if_intact(folder) is None:  # otherwise another process finished first
            with suppress(FileNotFoundError):
                folder.rename(Path(scratch) / "damaged")
            try:
                partial.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
    return warnings


def _extract(archive: Path, folder: Path, limit: float) -> None:
    """Writes regular files only: links and devices are never created."""
    with archive.open("rb") as start:
        is_zip = start.read(4) == b"PK\3\4"  # whatever it is called
    files = _zip_files if is_zip or archive.suffix.lower() == ".zip" else _tar_files
    seen, repeated = set(), []
    for name, content in files(archive, limit):
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts:
            raise InputError(f"{archive} holds {name!r}, which points outside the archive")
        if str(relative) in seen:
            repeated.append(name)
        seen.add(str(relative))
        target = folder / relative
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            shutil.copyfileobj(content, file)
    if repeated:
        notes.warn(f"{archive} holds {notes.listed(repeated)} more than once; only the last copy is used")


def _check(archive: Path, members: int, size: int, limit: float) -> None:
    check_size(archive, size, limit)
    if members > MAX_MEMBERS:
        raise InputError(f"{archive} holds more than the limit of {MAX_MEMBERS:,} files")
    if size > max(_RATIO_APPLIES_FROM, MAX_RATIO * archive.stat().st_size):
        raise InputError(f"{archive} unpacks past the limit of {MAX_RATIO} times its size")


def _zip_files(archive: Path, limit: float) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(archive) as zipped:
        entries = [entry for entry in zipped.infolist() if not entry.filename.endswith(("/", "\\"))]
        _check(archive, len(entries), sum(entry.file_size for entry in entries), limit)
        for entry in entries:
            if entry.flag_bits & _ZIP_ENCRYPTED_FLAG:
                raise InputError(f"{archive} is encrypted; unpack it first")
            if stat.S_ISLNK(entry.external_attr >> 16):  # the upper half is the Unix mode
                raise InputError(f"{archive} holds the link {entry.filename!r}; unpack it first")
            yield _zip_name(entry, archive), zipped.open(entry)


def _zip_name(entry: zipfile.ZipInfo, archive: Path) -> str:
    """macOS and Linux write UTF-8 names without flagging them, and zipfile then reads code page 437."""
    if entry.flag_bits & _ZIP_UTF8_FLAG or entry.filename != entry.orig_filename:
        return entry.filename
    try:
        return entry.filename.encode("cp437").decode("utf-8")
    except UnicodeError:
        notes.warn(
            f"{archive} has names that are not UTF-8, so they are read as code page 437; "
            "if its classes look wrong, unpack it first"
        )
        return entry.filename


def _tar_files(archive: Path, limit: float) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(archive, "r:*") as tar:
        total = 0
        for count, member in enumerate(tar, 1):
            total += member.size
            _check(archive, count, total, limit)
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content
            elif member.issym() or member.islnk():
                raise InputError(f"{archive} holds the link {member.name!r}; unpack it first")
        _check_end(tar, archive, limit)


def _check_end(tar: tarfile.TarFile, archive: Path, limit: float) -> None:
    """tarfile stops quietly at a header that is cut or garbled. A whole archive ends in blocks of zeros."""
    stream = tar.fileobj
    assert stream is not None
    is_whole = stream.tell() - tar.offset >= tarfile.BLOCKSIZE
    # Reading to the end also makes gzip, bzip2 and xz verify their checksums.
    while is_whole and (rest := stream.read(2**20)):
        _check(archive, 0, stream.tell() - tar.offset, limit)
        is_whole = not rest.strip(b"\0")
    if not is_whole:
        raise InputError(f"{archive} is damaged or cut short at byte {tar.offset:,} of its content")
    if (padding := stream.tell() - tar.offset) > _MOST_PADDING:
        notes.warn(
            f"{archive} ends in {padding:,} bytes of zeros, as an unfinished download does; "
            "files may be missing"
        )
