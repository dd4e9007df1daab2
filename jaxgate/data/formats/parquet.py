"""Parquet files as Hugging Face publishes image sets: a column of {bytes, path} and a column of labels."""

import io
import json
import re
import threading
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Shaped

from jaxgate.data.cache import cached_array
from jaxgate.data.formats.arrays import numbered
from jaxgate.data.source import (
    SPLIT_NAMES,
    Encoded,
    Part,
    Source,
    check_size,
    describe_files,
    is_hidden,
    without_unlabelled,
)
from jaxgate.errors import InputError

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target")
_IMAGE_TYPE = re.compile(r"struct<.*bytes: |(large_)?binary")


class _Columns(NamedTuple):
    image: str
    label: str
    class_names: tuple[str, ...] | None


class _RowGroup(NamedTuple):
    """A run of rows, which is the least that Parquet can read at once."""

    file: Path
    number: int
    rows: int
    size: int


def is_table(name: str) -> bool:
    """Recognises a Parquet file.

    Args:
      name: A file's name.

    Returns:
      True if it ends in .parquet and is not hidden.
    """
    return name.lower().endswith(".parquet") and not is_hidden(name)


def in_subfolders(subfolders: list[Path]) -> bool:
    """Looks for Parquet files one level down, where Hugging Face puts them.

    Args:
      subfolders: A folder's subfolders. Only the first 16 are searched, since there may be thousands.

    Returns:
      True if one of them holds a Parquet file.
    """
    return any(is_table(entry.name) for folder in subfolders[:16] for entry in folder.iterdir())


def _open(path: Path) -> "pyarrow.parquet.ParquetFile":
    import pyarrow.parquet  # slow to import

    try:
        return pyarrow.parquet.ParquetFile(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def _declared_labels(schema: "pyarrow.Schema") -> dict[str, list[str]]:
    """The class names of each column that Hugging Face's metadata declares to be a label."""
    metadata = schema.metadata or {}
    description = json.loads(metadata.get(b"huggingface", "{}"))
    features = description.get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }


def _columns(path: Path) -> _Columns:
    schema = _open(path).schema_arrow
    images = [field.name for field in schema if _IMAGE_TYPE.match(str(field.type))]
    declared = _declared_labels(schema)
    usual = [name for name in _LABEL_COLUMNS if name in schema.names]
    labels = usual[:1] if usual else list(declared)
    if len(images) != 1 or len(labels) != 1:
        raise InputError(f"{path} must have one image column and one named 'label'; it has {schema.names}")
    label = labels[0]
    class_names = tuple(declared[label]) if label in declared else None
    return _Columns(images[0], label, class_names)


def _row_groups(files: list[Path]) -> list[_RowGroup]:
    groups = []
    for file in files:
        metadata = _open(file).metadata
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            groups.append(_RowGroup(file, number, group.num_rows, group.total_byte_size))
    return groups


def _encoded_images(files: list[Path], column: str, limit: float) -> Encoded:
    groups = _row_groups(files)
    check_size(files[0].parent, sum(group.size for group in groups), limit)
    starts = np.cumsum([0] + [group.rows for group in groups])
    lock = threading.Lock()

    def group_of(row: int) -> int:
        return int(np.searchsorted(starts, row, "right")) - 1

    @lru_cache(maxsize=4)
    def read_group(index: int) -> "pyarrow.ChunkedArray":
        group = groups[index]
        return _open(group.file).read_row_group(group.number, columns=[column]).column(0)

    def name(row: int) -> str:
        return f"in row {row} of the split that holds {groups[group_of(row)].file}"

    def read_image(row: int) -> io.BytesIO:
        index = group_of(row)
        with lock:  # so that threads do not each read the same group
            cell = read_group(index)[row - int(starts[index])].as_py()
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if content is None:
            raise InputError(f"the image {name(row)} has no bytes")
        return io.BytesIO(content)

    signature, identity = describe_files(files)
    return Encoded(int(starts[-1]), read_image, name, signature, identity)


def _read_labels(files: list[Path], column: str) -> Shaped[np.ndarray, " count"]:
    labels = []
    for file in files:
        labels += _open(file).read([column]).column(0).to_pylist()
    if not all(isinstance(value, int | str) for value in labels):
        raise InputError(f"the column {column!r} in {files[0]} must give one number or name for each row")
    return np.array(labels)


def _read_part(files: list[Path], columns: _Columns, limit: float) -> Part:
    images = _encoded_images(files, columns.image, limit)
    labels = cached_array(["labels", images.signature], lambda: _read_labels(files, columns.label))
    return Part(images, labels)


def _tables(path: Path) -> list[Path]:
    candidates = [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("*/*")])
    return [file for file in candidates if is_table(file.name) and not is_hidden(file.parent.name)]


def _split_of(file: Path) -> str | None:
    """The split that a word in the file's name stands for, or else a word in its folder's name."""
    for word in re.split(r"[^a-z]+", f"{file.stem} {file.parent.name}".lower()):
        if word in SPLIT_NAMES:
            return SPLIT_NAMES[word]
    return None


def _files_by_split(files: list[Path]) -> dict[str, list[Path]]:
    """Leaves out splits such as "extra". If no file names a known split, all are for training."""
    by_split: dict[str, list[Path]] = {}
    for file in files:
        if split := _split_of(file):
            by_split.setdefault(split, []).append(file)
    return by_split or {"train": files}


def read(path: Path, limit: float, stream: bool) -> Source:
    """Reads the labels in Parquet files, and leaves the images to be decoded on demand.

    Args:
      path: One file, or a folder whose files or subfolders are named after their splits.
      limit: The most bytes that a split may unpack to.
      stream: Whether the images will be streamed, in which case the limit does not apply.

    Returns:
      The splits that have labels, with class names if the files give them.

    Raises:
      InputError: A file is damaged, too large or lacks the columns, or a split is in several folders.
    """
    files = _tables(path)
    by_split = _files_by_split(files)
    for split, members in by_split.items():
        if len({file.parent for file in members}) > 1:
            raise InputError(f"{path} has several folders with a {split} split; name the one to use")
    columns = _columns(files[0])
    if stream:
        limit = np.inf
    parts = {split: _read_part(members, columns, limit) for split, members in by_split.items()}
    source = numbered(parts, path)
    return Source(without_unlabelled(source.parts), source.class_names or columns.class_names)
