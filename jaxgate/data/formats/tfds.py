"""TensorFlow Datasets. Prepared folders need neither TensorFlow nor a network."""

import importlib.util
import io
import os
import re
import urllib.error
import urllib.request
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from etils import epath

from jaxgate._io.cache import cached_array
from jaxgate._io.locking import when_free
from jaxgate._io.storage import Location, as_path, find_files, is_remote
from jaxgate.data import notes
from jaxgate.data.formats import records
from jaxgate.data.remote import local_copy
from jaxgate.data.source import Encoded, Labels, Part, Source, describe_files, without_unlabelled
from jaxgate.data.split_names import Splits, choose_splits
from jaxgate.errors import InputError

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder, DatasetInfo, SplitInfo
    from tensorflow_datasets.proto.tf_feature_pb2 import Feature

_ALIASES = {"svhn": "svhn_cropped", "imagenet": "imagenet2012", "fashion-mnist": "fashion_mnist"}
_CONNECT_SECONDS = 8
_USE_LOCAL = (
    "To use files that you have, set data.source to their path (class folders, CIFAR archives, IDX, SVHN "
    ".mat, Parquet or a prepared TFDS folder), or point TFDS_DATA_DIR at prepared data."
)


def _library() -> ModuleType:
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets  # slow to import

    # Otherwise TFDS asks a bucket for metadata, and retries for minutes where there is no network.
    tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled = True
    return tensorflow_datasets


def is_prepared(name: str) -> bool:
    """Recognises the file that marks a prepared TFDS folder.

    Args:
      name: A file's name.

    Returns:
      True if the name shows that its folder is a prepared dataset.
    """
    return name == "dataset_info.json"


def prepared_versions(folder: Location) -> list[epath.Path]:
    """Finds the prepared versions of a dataset.

    Args:
      folder: The dataset's folder, which holds folders such as `1.0.0`.

    Returns:
      The folder of each version, oldest first.
    """
    found = [info.parent for info in find_files(as_path(folder), "*/dataset_info.json")]
    found = [path for path in found if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
    return sorted(found, key=lambda path: tuple(map(int, path.name.split("."))))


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
        count, read = records.open_array_records(files, signature)
    elif ".tfrecord" in files[0].name:
        count, read = records.open_tfrecords(files, signature)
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


def read_prepared(folder: Location, asked: Splits) -> Source:
    """Reads the labels of a prepared dataset, and leaves the images to be decoded on demand.

    Args:
      folder: The folder that holds `dataset_info.json` and the shards. One under gs:// is copied first.
      asked: The user's own choice of splits.

    Returns:
      The splits that have labels, with their class names.

    Raises:
      InputError: The folder is damaged, or its examples are not one image and one label.
    """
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


def _download_problem(url: str) -> Exception | None:
    try:
        request = urllib.request.Request(url, method="HEAD")
        urllib.request.urlopen(request, timeout=_CONNECT_SECONDS).close()
    except urllib.error.HTTPError as error:
        # Other codes prove nothing: some hosts refuse HEAD, or this client, and still serve TFDS.
        if error.code == 404 or error.code >= 502:
            return error
    except Exception as error:
        return error
    return None


def check_reachable(name: str, url: str) -> None:
    """Checks that a download can start. It fails within seconds, where TFDS would retry for minutes.

    Args:
      name: The dataset's name, for the message.
      url: The address of one of its files.

    Raises:
      InputError: The host does not answer, is down, or does not have the file.
    """
    outcome: Future[object] = Future()

    def ask() -> None:
        outcome.set_result(_download_problem(url))

    Thread(target=ask, daemon=True).start()  # a name look-up ignores the socket's time limit
    try:
        problem = outcome.result(_CONNECT_SECONDS)
    except TimeoutError:
        problem = "no answer"
    if problem:
        raise InputError(f"cannot download {name} from {url}: {problem}. {_USE_LOCAL}")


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


def _not_found_hint(folder: epath.Path) -> str:
    configs = sorted(path.name for path in find_files(folder, "*") if prepared_versions(path))
    if configs:
        return f"Name a prepared config: {', '.join(configs)}."
    return _USE_LOCAL


def read_named(name: str, asked: Splits) -> Source:
    """Reads a dataset from TFDS_DATA_DIR, and first downloads and prepares it if it is not there.

    Args:
      name: NAME or NAME/CONFIG, either of which may end in :VERSION.
      asked: The user's own choice of splits.

    Returns:
      The splits that have labels, with their class names.

    Raises:
      InputError: TFDS does not know the name, or the dataset cannot be downloaded, prepared or read.
    """
    name = _ALIASES.get(name.lower(), name)
    if not re.fullmatch(r"\w+(/[\w.\-]+)?(:[\d.]+)?", name):
        raise InputError(f"tfds:{name} is not of the form tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:VERSION")
    root = as_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    dataset, _, version = name.partition(":")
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
    if not (as_path(builder.data_dir) / "dataset_info.json").exists():
        _prepare(builder, name)
    return read_prepared(builder.data_dir, asked)


def read_remote(folder: epath.Path, asked: Splits) -> Source:
    """Reads a prepared dataset in an object store, from its own folder or that of one version.

    Raises:
      InputError: The folder holds no such dataset.
    """
    versions = [folder] if (folder / "dataset_info.json").exists() else prepared_versions(folder)
    if not versions:
        raise InputError(f"{folder} holds no prepared TFDS dataset. Data in other formats must be local")
    return read_prepared(versions[-1], asked)
