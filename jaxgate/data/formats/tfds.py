"""TensorFlow Datasets. Prepared folders need neither TensorFlow nor a network."""

import importlib.util
import io
import logging
import os
import re
import shutil
import struct
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import TYPE_CHECKING

import google_crc32c
import numpy as np
from etils import epath
from jaxtyping import Int64

from jaxgate._io.cache import cached_array, mark_used, one_maker, private_folder
from jaxgate._io.locking import when_free
from jaxgate._io.storage import Location, as_path, digest, find_files, is_remote
from jaxgate.data import notes
from jaxgate.data.source import (
    Encoded,
    Labels,
    Part,
    Source,
    Splits,
    check_link,
    choose_splits,
    describe_files,
    without_unlabelled,
)
from jaxgate.errors import InputError

if TYPE_CHECKING:
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo, SplitInfo
    from tensorflow_datasets.proto.tf_feature_pb2 import Feature

RecordReader = tuple[int, Callable[[int], bytes]]
"""The number of records, and a function from a row to that record."""

INFO_FILE = "dataset_info.json"
_ALIASES = {"svhn": "svhn_cropped", "imagenet": "imagenet2012", "fashion-mnist": "fashion_mnist"}
_CONNECT_SECONDS = 8
_USE_LOCAL = (
    "To use files that you have, set data.source to their path (class folders, CIFAR archives, IDX, SVHN "
    ".mat, Parquet or a prepared TFDS folder), or point TFDS_DATA_DIR at prepared data."
)
# A TFRecord is a run of: length (8 bytes), its checksum (4), the record, its checksum (4).
_HEADER, _FOOTER = 12, 4
_CHECKSUM_OFFSET = 0xA282EAD8
# ImageNet has 1,024 shards, and many systems allow a process just that many open files.
_MAX_OPEN_SHARDS = 64

log = logging.getLogger(__name__)


def _library() -> ModuleType:
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets  # slow to import

    # Otherwise TFDS asks a bucket for metadata, and retries for minutes where there is no network.
    tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets


def prepared_versions(folder: Location) -> list[epath.Path]:
    """Finds the prepared versions of a dataset."""
    found = [info.parent for info in find_files(as_path(folder), f"*/{INFO_FILE}")]
    found = [path for path in found if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
    return sorted(found, key=lambda path: tuple(map(int, path.name.split("."))))


def read_named(name: str, asked: Splits) -> Source:
    """Reads a dataset from TFDS_DATA_DIR, and first downloads and prepares it if it is not there."""
    name = _ALIASES.get(name.lower(), name)
    if not re.fullmatch(r"\w+(/[\w.\-]+)?(:[\d.]+)?", name):
        raise InputError(f"tfds:{name} is not of the form tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:VERSION")
    root = as_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    dataset, _, version = name.partition(":")
    if not is_remote(root):  # or an older version would be read, or the set downloaded again
        for path in (root / dataset, *find_files(root / dataset, version or "*")):
            check_link(Path(path))
    prepared = [path for path in prepared_versions(root / dataset) if version in ("", path.name)]
    if prepared:
        return read_prepared(prepared[-1], asked)
    tfds = _library()
    builder_name, _, config = dataset.partition("/")
    try:
        # Not tfds.builder, which fetches a remote catalogue to suggest other names.
        builder_class = tfds.core.registered.imported_builder_cls(builder_name)
        builder = builder_class(data_dir=root, config=config or None, version=version or None)
    except Exception as error:
        hint = _not_found_hint(root / dataset)
        raise InputError(f"TFDS cannot find {name!r}, and {root} does not hold it. {hint}") from error
    if not (as_path(builder.data_dir) / INFO_FILE).exists():
        _prepare(builder, name)
    return read_prepared(builder.data_dir, asked)


def _not_found_hint(folder: epath.Path) -> str:
    configs = sorted(path.name for path in find_files(folder, "*") if prepared_versions(path))
    if configs:
        return f"Name a prepared config: {', '.join(configs)}."
    return _USE_LOCAL


def _has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def _will_download(builder: "DatasetBuilder") -> bool:
    if not builder.url_infos or builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
        return False
    downloads = as_path(builder.data_dir_root) / "downloads"
    # TFDS leaves one beside each finished download.
    return not any(find_files(downloads, pattern) for pattern in ("*.INFO", "*/*.INFO"))


def _prepare(builder: "DatasetBuilder", name: str) -> None:
    bundled = type(builder).__module__.startswith("tensorflow_datasets.")
    needs_extra = (
        f"{name} is not in {builder.data_dir}, and preparing it needs TensorFlow: install jaxgate's "
        f"'tfds-prepare' extra (pip install '.[tfds-prepare]' in a clone). {_USE_LOCAL}"
    )
    if bundled and not _has_tensorflow():
        raise InputError(needs_extra)
    if _will_download(builder):
        check_reachable(name, next(iter(builder.url_infos)))
    try:
        config = _library().download.DownloadConfig(try_download_gcs=False)
        # One process prepares it. Any others wait here, and TFDS then finds the work done.
        with when_free(as_path(builder.data_dir_root) / ".locks" / builder.name):
            builder.download_and_prepare(download_config=config, file_format="array_record")
    except Exception as error:
        if isinstance(error, ImportError) and "tensorflow" in str(error).lower():
            raise InputError(needs_extra) from error
        raise InputError(f"cannot prepare {name}: {error}. {_USE_LOCAL}") from error


def check_reachable(name: str, url: str) -> None:
    """Checks that a download can start. It fails within seconds, where TFDS would retry for minutes."""
    outcome: Future[object] = Future()

    def ask() -> None:
        try:
            urllib.request.urlopen(
                urllib.request.Request(url, method="HEAD"), timeout=_CONNECT_SECONDS
            ).close()
            outcome.set_result(None)
        except urllib.error.HTTPError as error:
            # Other codes prove nothing: some hosts refuse HEAD, or this client, and still serve TFDS.
            outcome.set_result(str(error) if error.code == 404 or error.code >= 502 else None)
        except Exception as error:
            outcome.set_result(error)

    Thread(target=ask, daemon=True).start()  # a name look-up ignores the socket's time limit
    try:
        problem = outcome.result(_CONNECT_SECONDS)
    except TimeoutError:
        problem = "no answer"
    if problem:
        raise InputError(f"cannot download {name} from {url}: {problem}. {_USE_LOCAL}")


def read_remote(folder: epath.Path, asked: Splits) -> Source:
    """Reads a prepared dataset in an object store, from its own folder or that of one version."""
    versions = [folder] if (folder / INFO_FILE).exists() else prepared_versions(folder)
    if not versions:
        raise InputError(f"{folder} holds no prepared TFDS dataset. Data in other formats must be local")
    return read_prepared(versions[-1], asked)


def local_copy(remote: epath.Path) -> Path:
    """Copies a folder's files into the cache, since training would take a request for every record."""
    with ThreadPoolExecutor(8) as pool:
        entries = sorted(remote.iterdir())
        statuses = zip(entries, pool.map(lambda entry: entry.stat(), entries), strict=True)
        files = {entry: status for entry, status in statuses if not status.is_directory}
        key = [(str(file), status.length, status.mtime) for file, status in files.items()]
        folder = private_folder("unpacked") / digest(key)
        partial = folder.with_suffix(".partial")

        def copy(file: epath.Path) -> None:
            with file.open("rb") as original, (partial / file.name).open("wb") as target:
                shutil.copyfileobj(original, target, length=2**24)

        with one_maker(folder):
            if not folder.exists():
                shutil.rmtree(partial, ignore_errors=True)  # left by a copy that was killed
                partial.mkdir()
                size = sum(status.length for status in files.values())
                if size > shutil.disk_usage(partial).free:
                    raise InputError(
                        f"{remote} holds {size / 1e9:,.1f} GB, more than is free in {folder.parent}. Point "
                        "JAXGATE_CACHE at a larger disk, or mount the bucket and give its local path"
                    )
                log.info("Copying %s (%.1f GB) to this host, once", remote, size / 1e9)
                list(pool.map(copy, files))  # reading the results raises a thread's error
                partial.rename(folder)
    mark_used(folder)
    return folder


def read_prepared(folder: Location, asked: Splits) -> Source:
    """Reads the labels of a prepared dataset, and leaves the images to be decoded on demand."""
    local = local_copy(as_path(folder)) if is_remote(folder) else folder
    try:
        info = _library().builder_from_directory(local).info
    except Exception as error:
        raise InputError(f"{folder} is not a prepared TFDS dataset: {error}") from error
    image, label = _feature_keys(info)
    if info.name == "emnist":
        notes.warn(
            "TFDS holds EMNIST's images transposed, and they are read so; its IDX files are read upright"
        )
    chosen = choose_splits({name: f"the split {name}" for name in info.splits}, asked, folder)
    parts: dict[str, Part] = {
        split: _read_part(info.splits[name], image, label) for split, name in chosen.items()
    }
    return Source(without_unlabelled(parts), tuple(info.features[label].names))


def _feature_keys(info: "DatasetInfo") -> tuple[str, str]:
    """The names of the image feature and the label feature."""
    features = _library().features
    images = [key for key, kind in info.features.items() if isinstance(kind, features.Image)]
    labels = [key for key, kind in info.features.items() if isinstance(kind, features.ClassLabel)]
    candidates = [("image", "label")]
    if info.supervised_keys:
        candidates.insert(0, info.supervised_keys[:2])
    for image, label in candidates:
        if image in images and label in labels:
            return image, label
    if len(images) != 1 or len(labels) != 1:
        raise InputError(f"{info.name} is not a set of one image and one label: it has {list(info.features)}")
    return images[0], labels[0]


def _read_part(split: "SplitInfo", image: str, label: str) -> Part:
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    files = [Path(path) for path in split.filepaths]
    signature, identity = describe_files(files)
    if ".array_record" in files[0].name:
        count, read = open_array_records(files, signature)
    elif ".tfrecord" in files[0].name:
        count, read = open_tfrecords(files, signature)
    else:
        raise InputError(f"{files[0]} is neither ArrayRecord nor TFRecord")

    def name(row: int) -> str:
        return f"in record {row} of {split.name} in {files[0].parent}"

    def feature(row: int, key: str) -> "Feature":
        try:
            return tf_example_pb2.Example.FromString(read(row)).features.feature[key]
        except (DecodeError, RuntimeError) as error:
            raise InputError(f"there is damage {name(row)}") from error

    def read_image(row: int) -> io.BytesIO:
        return io.BytesIO(feature(row, image).bytes_list.value[0])

    def read_labels() -> Labels:
        return np.array([feature(row, label).int64_list.value[0] for row in range(count)], np.int64)

    labels = cached_array(["labels", signature, label], read_labels)
    return Part(Encoded(count, read_image, name, signature, identity), labels, f"the TFDS split {split.name}")


def tfrecord_checksum(data: bytes) -> bytes:
    """The four bytes that follow `data` in a TFRecord: its CRC-32C, rotated and offset."""
    crc = google_crc32c.value(data)
    rotated = (crc >> 15) | (crc << 17)
    return struct.pack("<I", (rotated + _CHECKSUM_OFFSET) & 0xFFFFFFFF)


def _tfrecord_index(files: list[Path]) -> Int64[np.ndarray, "records 3"]:
    """The shard, the start and the length of each record."""
    index = []
    for shard, path in enumerate(files):
        position = 0
        size = path.stat().st_size
        with path.open("rb") as file:
            while position < size:
                file.seek(position)
                length_bytes = file.read(8)
                if len(length_bytes) < 8 or file.read(4) != tfrecord_checksum(length_bytes):
                    break
                (length,) = struct.unpack("<Q", length_bytes)
                index.append((shard, position + _HEADER, length))
                position += _HEADER + length + _FOOTER
        if position != size:
            raise InputError(f"{path} is damaged or cut short")
    return np.array(index, np.int64).reshape(-1, 3)


def open_tfrecords(files: list[Path], signature: str) -> RecordReader:
    """Opens TFRecord shards, and keeps an index of their records in the cache."""
    index = cached_array(["tfrecord index", signature], lambda: _tfrecord_index(files))

    def read(row: int) -> bytes:
        shard, start, length = index[row]
        with files[shard].open("rb") as file:
            file.seek(start)
            record, checksum = file.read(length), file.read(_FOOTER)
        if checksum != tfrecord_checksum(record):
            raise InputError(f"{files[shard]} is damaged: the record at byte {start} fails its checksum")
        return record

    return len(index), read


@lru_cache(maxsize=_MAX_OPEN_SHARDS)
def _open_shard(path: Path, signature: str) -> "ArrayRecordReader":
    """A reader closes its file when it has left this cache and no thread uses it."""
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(path), "readahead_buffer_size:0", file_reader_buffer_size=2**15)
    if not reader.ok():
        reader.close()  # raises the error that it met
    return reader


def open_array_records(files: list[Path], signature: str) -> RecordReader:
    """Opens ArrayRecord shards, a few at a time. The format checks its own checksums."""
    try:
        starts = np.cumsum([0, *(_open_shard(file, signature).num_records() for file in files)])
    except RuntimeError as error:
        raise InputError(f"cannot read the shards beside {files[0]}: {error}") from error

    def read(row: int) -> bytes:
        shard = np.searchsorted(starts, row, side="right") - 1
        (record,) = _open_shard(files[shard], signature).read([int(row - starts[shard])])
        return record

    return int(starts[-1]), read
