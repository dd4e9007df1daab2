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

from jaxgate._io.cache import cached_array
from jaxgate.data import notes
from jaxgate.data.classes import Labelling, labelling_of, relabel, shared_names
from jaxgate.data.formats.parquet_files import describe, files_by_split
from jaxgate.data.source import Encoded, Part, Source, check_size, describe_files, without_unlabelled
from jaxgate.data.split_names import Splits
from jaxgate.errors import InputError

if TYPE_CHECKING:
    import pyarrow
    import pyarrow.parquet

_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target")
_IMAGE_TYPE = re.compile(r"struct<.*bytes: |(large_)?binary")


class _Columns(NamedTuple):
    image: str
    label: str | None
    class_names: tuple[str, ...] | None


class _RowGroup(NamedTuple):
    """A run of rows, which is the least that Parquet can read at once."""

    file: Path
    number: int
    rows: int
    size: int


def _open(path: Path) -> "pyarrow.parquet.ParquetFile":
    import pyarrow.parquet  # slow to import

    try:
        return pyarrow.parquet.ParquetFile(path, page_checksum_verification=True)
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
    if len(images) != 1 or len(labels) > 1:
        raise InputError(f"{path} must have one image column and one named 'label'; it has {schema.names}")
    if not labels:
        return _Columns(images[0], None, None)
    label = labels[0]
    return _Columns(images[0], label, tuple(declared[label]) if label in declared else None)


def _row_groups(files: list[Path]) -> list[_RowGroup]:
    groups = []
    for file in files:
        metadata = _open(file).metadata
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            groups.append(_RowGroup(file, number, group.num_rows, group.total_byte_size))
    return groups


def _encoded_images(columns: dict[Path, _Columns], limit: float) -> Encoded:
    files = list(columns)
    groups = _row_groups(files)
    check_size(files[0].parent, sum(group.size for group in groups), limit)
    starts = np.cumsum([0] + [group.rows for group in groups])
    lock = threading.Lock()

    def group_of(row: int) -> int:
        return int(np.searchsorted(starts, row, "right")) - 1

    @lru_cache(maxsize=4)
    def read_group(index: int) -> "pyarrow.ChunkedArray":
        group = groups[index]
        column = columns[group.file].image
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


def _read_labels(file: Path, column: str | None) -> Shaped[np.ndarray, " count"]:
    """A file without labels, as a test split is often published, gives -1 for each row."""
    table = _open(file)
    labels = table.read([column]).column(0).to_pylist() if column else []
    if all(value is None for value in labels):
        return np.full(table.metadata.num_rows, -1)
    for row, value in enumerate(labels):
        if not isinstance(value, int | str):
            raise InputError(
                f"the column {column!r} in {file} must give one number or name for each row; "
                f"row {row} has {value!r}"
            )
    values = np.array(labels)
    return values if values.dtype.kind == "U" else values.astype(np.int64)


def _labelling(file: Path, columns: _Columns) -> Labelling:
    signature, _ = describe_files([file])
    values = cached_array(["labels", signature], lambda: _read_labels(file, columns.label))
    return labelling_of(values, columns.class_names)


def _check_training_file(file: Path, columns: _Columns) -> None:
    table = _open(file)
    names = table.schema_arrow.names
    if columns.label is None:
        raise InputError(f"{file} must have one image column and one named 'label'; it has {names}")
    if "split" in names and len(set(table.read(["split"]).column(0).to_pylist())) > 1:
        notes.warn(f"{file}: its column 'split' is not used; give each split a file of its own")


def read(path: Path, asked: Splits, limit: float, stream: bool) -> Source:
    """Reads the labels in Parquet files, and leaves the images to be decoded on demand.

    Args:
      path: One file, or a folder whose files or subfolders are named after their splits.
      asked: The user's own choice of splits.
      limit: The most bytes that a split may unpack to.
      stream: Whether the images will be streamed, in which case the limit does not apply.

    Returns:
      The splits that have labels, with class names if the files give them.

    Raises:
      InputError: A file is damaged, too large or lacks the columns, or a split is in several folders.
    """
    by_split = files_by_split(path, asked)
    columns = {file: _columns(file) for files in by_split.values() for file in files}
    training = by_split.get("train", [])
    for file in training:
        _check_training_file(file, columns[file])
    # Each file has its own list of classes, and so its own meaning for a label.
    labellings = {file: _labelling(file, its_columns) for file, its_columns in columns.items()}
    names = shared_names([labellings[file] for file in training], list(labellings.values()))

    parts: dict[str, Part] = {}
    for split, files in by_split.items():
        images = _encoded_images({file: columns[file] for file in files}, np.inf if stream else limit)
        labels = [
            relabel(labellings[file], names, str(file)) if names else labellings[file].labels
            for file in files
        ]
        origin = describe(files, path if path.is_dir() else path.parent)
        parts[split] = Part(images, np.concatenate(labels), origin)
    return Source(without_unlabelled(parts), names)
