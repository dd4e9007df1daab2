"""Picks the reader for a source from its name, or from the files it holds."""

import lzma
import os
import tarfile
import zipfile
import zlib
from pathlib import Path

from jaxgate._io.storage import as_path, is_remote
from jaxgate.config import DataConfig
from jaxgate.data import notes
from jaxgate.data.formats import archives, classics, folders, npz, parquet, tfds
from jaxgate.data.images import SUFFIXES
from jaxgate.data.source import PLAIN_NAMES, Source, check_link, is_hidden, split_of, visible_entries
from jaxgate.errors import InputError

_MAX_WRAPPERS = 8
_KINDS = (
    "class folders, one .npz, CIFAR batches, IDX, SVHN .mat, Parquet, prepared TFDS, or an archive of one"
)
_DAMAGE = (OSError, EOFError, ValueError, KeyError, TypeError)
# zipfile raises NotImplementedError for a method of compression that it lacks.
_PACKING_DAMAGE = (NotImplementedError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, tarfile.TarError)


class _Unlabelled(InputError):
    """A folder has neither data files nor class folders."""


def read_source(config: DataConfig) -> Source:
    """The splits of `config.source` as its files hold them. None is empty, and training comes first."""
    name = config.source
    try:
        if name == "digits":
            source = classics.read_digits()
        elif name.startswith("tfds:"):
            source = tfds.read_named(name.removeprefix("tfds:"), config.splits)
        elif is_remote(name):
            source = tfds.read_remote(as_path(name), config.splits)
        elif name and (path := Path(name).expanduser()).exists():
            source = _read_path(path.absolute(), config)
        else:
            check_link(os.path.expanduser(name))
            raise InputError(f"the data source {name!r} does not exist; use digits, tfds:NAME or a path")
    except InputError:
        raise
    except _DAMAGE + _PACKING_DAMAGE as error:
        raise InputError(f"cannot read {name}: {type(error).__name__}: {error}") from error
    if not source.parts:
        raise InputError(f"{name} holds no labelled images")
    for split, part in source.parts.items():
        if len(part.images) != len(part.labels) or not len(part.labels):
            raise InputError(f"{name}: {split} has {len(part.images)} images and {len(part.labels)} labels")
    in_order = [split for split in ("train", "validation", "test") if split in source.parts]
    return Source({split: source.parts[split] for split in in_order}, source.class_names)


def _read_path(path: Path, config: DataConfig, wrappers: int = 0) -> Source:
    if wrappers > _MAX_WRAPPERS:
        raise InputError(f"{config.source} is wrapped in more than {_MAX_WRAPPERS} folders or archives")
    if _is_container(path):
        if not archives.is_archive(path):
            return npz.read(path, config)
        unpacked = archives.unpack(path, config.max_unpacked_gb * 1e9)
        with notes.renaming(str(unpacked), str(path)):
            return _read_path(unpacked, config, wrappers + 1)

    if path.is_dir():
        entries = visible_entries(path)
    else:  # the file may lie among anything, so only the links that could belong to it matter
        entries = sorted(entry for entry in path.parent.iterdir() if not is_hidden(entry.name))
        for entry in entries:
            if classics.is_own_file(entry.name) and classics.is_own_file(path.name):
                check_link(entry)
    if source := _read_data_files(path, entries, config):
        if path.is_dir() and (unread := [entry.name for entry in entries if folders.has_images(entry)]):
            notes.warn(f"{path}: reading its data files, and not the images in {notes.listed(unread)}")
        return source

    subfolders = [entry for entry in entries if entry.is_dir()]
    inner = subfolders or [entry for entry in entries if _is_container(entry)]
    may_be_a_wrapper = len(inner) == 1 and inner[0].name.lower() not in PLAIN_NAMES
    if may_be_a_wrapper and (source := _read_wrapped(inner[0], entries, config, wrappers)):
        return source
    if not subfolders:
        raise _Unlabelled(f"{path} holds no labelled data. Expected two or more {_KINDS}")
    _warn_of_unread_containers(entries)
    return folders.read(path, config.splits)


def _is_container(path: Path) -> bool:
    return path.is_file() and (archives.is_archive(path) or path.suffix.lower() == ".npz")


def _read_data_files(path: Path, entries: list[Path], config: DataConfig) -> Source | None:
    """Reads the formats that their file names give away. One file also stands for those beside it."""
    limit, asked = config.max_unpacked_gb * 1e9, config.splits
    candidates = entries if path.is_dir() else [path]
    names = [entry.name for entry in candidates]
    if tfds.INFO_FILE in names and not any(map(folders.has_images, candidates)):  # other tools use that name
        return tfds.read_prepared(path if path.is_dir() else path.parent, asked)
    if any(classics.CIFAR_FILE.fullmatch(entry.name) and entry.is_file() for entry in candidates):
        return classics.read_cifar(entries, asked)
    if any(map(classics.IDX_FILE.fullmatch, names)):
        return classics.read_idx(path, entries, asked, limit)
    if any(map(classics.SVHN_FILE.fullmatch, names)):
        return classics.read_svhn(entries, asked, limit)
    # Hugging Face puts its files one level down. There may be thousands of subfolders, so a few are tried.
    below = (file.name for folder in [*filter(Path.is_dir, candidates)][:16] for file in folder.iterdir())
    if any(map(parquet.is_table, names)) or any(map(parquet.is_table, below)):
        return parquet.read(path, asked, limit, config.stream)
    if path.is_file():
        raise InputError(f"{path} is not a kind of data that jaxgate reads: {_KINDS}")
    versions = tfds.prepared_versions(path)
    return tfds.read_prepared(versions[-1], asked) if versions else None


def _read_wrapped(inner: Path, entries: list[Path], config: DataConfig, wrappers: int) -> Source | None:
    """Reads the one thing in a folder as the source. None means that it is a lone class folder."""
    try:
        source = _read_path(inner, config, wrappers + 1)
    except _Unlabelled:
        if inner.is_dir() and folders.image_files(inner):
            return None
        raise
    if inner.is_dir():
        _warn_of_unread_containers(entries)
    if inner.is_dir() and folders.has_images(inner):
        folders.warn_of_tables(inner.parent, skipped={str(inner)})
    if loose := [entry.name for entry in entries if entry.suffix.lower() in SUFFIXES and entry != inner]:
        notes.warn(f"{inner.parent}: not using {notes.listed(loose)}, outside the class folders")
    return source


def _warn_of_unread_containers(entries: list[Path]) -> None:
    """Names the archives and .npz files beside the folders that were read, unless those came from them."""
    unpacked = {folder.name for entry in entries for folder in (entry, entry.parent) if folder.is_dir()}
    for entry in filter(_is_container, entries):
        if entry.name.partition(".")[0] in unpacked:
            continue
        split = split_of(entry.name)
        may_be = f"the {split} split" if split else "more of the data"
        notes.warn(f"not using {entry}, which may be {may_be}; if it is, unpack it into a folder")
