"""Picks the reader for a source from its name, or from the files it holds."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from jaxgate.config import DataConfig
from jaxgate.data.formats import archives, arrays, cifar, folders, idx, parquet, svhn, tfds
from jaxgate.data.source import SPLIT_NAMES, Source, is_hidden
from jaxgate.errors import InputError

_MAX_WRAPPERS = 8
_KINDS = "class folders, .npz, CIFAR batches, IDX, SVHN .mat, Parquet, a TFDS folder, or an archive of one"
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    TypeError,
    zlib.error,
    zipfile.BadZipFile,
    tarfile.TarError,
)


class _Unlabelled(InputError):
    pass


def _read_path(path: Path, config: DataConfig, wrappers: int = 0) -> Source:
    if wrappers > _MAX_WRAPPERS:
        raise InputError(f"{config.source} is wrapped in more than {_MAX_WRAPPERS} folders or archives")
    limit = config.max_unpacked_gb * 1e9
    if path.is_file() and path.suffix.lower() == ".npz":
        return arrays.read_npz(path, config.layout, limit)
    if path.is_file() and archives.is_archive(path):
        return _read_path(archives.unpack(path, limit), config, wrappers + 1)

    folder = path if path.is_dir() else path.parent
    entries = sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name))
    readers: list[tuple[Callable[[str], object], Callable[[], Source]]] = [
        (tfds.is_prepared, partial(tfds.read_prepared, folder)),
        (cifar.is_batch, partial(cifar.read, entries)),
        (idx.describe, partial(idx.read, entries, limit)),
        (svhn.is_split, partial(svhn.read, entries, limit)),
        (parquet.is_table, partial(parquet.read, path, limit, config.stream)),
    ]
    for recognises, read in readers:
        if any(recognises(entry.name) for entry in (entries if path.is_dir() else [path])):
            return read()
    if path.is_file():
        raise InputError(f"{path} is not a kind of data that jaxgate reads: {_KINDS}")

    subfolders = [entry for entry in entries if entry.is_dir()]
    if parquet.in_subfolders(subfolders):
        return parquet.read(path, limit, config.stream)
    if versions := tfds.prepared_versions(path):
        return tfds.read_prepared(versions[-1])
    inner = subfolders or [e for e in entries if archives.is_archive(e) or e.suffix.lower() == ".npz"]
    if len(inner) == 1 and inner[0].name.lower() not in SPLIT_NAMES:
        try:
            return _read_path(inner[0], config, wrappers + 1)
        except _Unlabelled:
            if not (subfolders and folders.image_files(inner[0])):  # else it is a class, and no wrapper
                raise
    if not subfolders:
        raise _Unlabelled(f"{path} holds no labelled data. Expected two or more {_KINDS}")
    return folders.read(path)


def read_source(config: DataConfig) -> Source:
    try:
        if config.source == "digits":
            source = arrays.read_digits()
        elif config.source.startswith("tfds:"):
            source = tfds.read_named(config.source.removeprefix("tfds:"))
        elif config.source and Path(config.source).expanduser().exists():
            source = _read_path(Path(config.source).expanduser().absolute(), config)
        else:
            raise InputError(
                f"the data source {config.source!r} does not exist; use digits, tfds:NAME or a path"
            )
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"cannot read {config.source}: {type(error).__name__}: {error}") from error
    if not source.parts:
        raise InputError(f"{config.source} holds no labelled images")
    for name, part in source.parts.items():
        if len(part.images) != len(part.labels) or not len(part.labels):
            raise InputError(
                f"{config.source}: {name} has {len(part.images)} images and {len(part.labels)} labels"
            )
    return source
