"""Parquet files as Hugging Face publishes image sets: a column of {bytes, path} and a column of labels."""

import io
import json
import os
import re
import threading
from bisect import bisect
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Shaped

from jaxgate._io.cache import cached_array
from jaxgate.config.values import SplitName
from jaxgate.data import notes
from jaxgate.data.classes import Labelling, labelling_of, relabel, shared_names
from jaxgate.data.source import (
    PLAIN_NAMES,
    Encoded,
    Part,
    Source,
    Splits,
    check_size,
    choose_splits,
    describe_files,
    is_hidden,
    plain_word,
    split_of,
    visible_entries,
    without_unlabelled,
)
from jaxgate.errors import InputError

if TYPE_CHECKING:
    import pyarrow.parquet

_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target")
_IMAGE_TYPE = re.compile(r"struct<.*bytes: |(large_)?binary")
_NUMBERED_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)(-\w+)?")
_MAX_DEPTH = 3


def is_table(name: str) -> bool:
    """Whether a file may hold images. Hugging Face's metadata.parquet does not."""
    return name.lower().endswith(".parquet") and not is_hidden(name) and name != "metadata.parquet"


def _tables(folder: Path, depth: int = 0) -> list[Path]:
    files = []
    for entry in visible_entries(folder):
        if entry.is_dir() and depth < _MAX_DEPTH:
            files += _tables(entry, depth + 1)
        elif is_table(entry.name):
            files.append(entry)
    return files


def _set_name(file: Path, root: Path) -> str:
    """A file's name without its shard's number, or its subfolder's name where that says more."""
    shard = _NUMBERED_SHARD.fullmatch(file.stem)
    stem = shard[1] if shard else re.sub(r"[-_.]?\d+$", "", file.stem)
    if split_of(stem) or file.parent == root:
        return stem or "data"
    return file.parent.name if split_of(file.parent.name) or not stem else stem


def _warn_of_missing_shards(files: list[Path]) -> None:
    shards = [match for file in files if (match := _NUMBERED_SHARD.fullmatch(file.stem))]
    for name, total in dict.fromkeys((shard[1], int(shard[3])) for shard in shards):
        present = len({int(shard[2]) for shard in shards if (shard[1], int(shard[3])) == (name, total)})
        if present < total:
            notes.warn(f"{files[0].parent} has only {present} of the {total} Parquet files of {name}")


def _describe(files: list[Path], root: Path) -> str:
    """What messages call the files of one split."""
    return notes.listed(os.path.relpath(file, root) for file in files)


def _files_by_split(path: Path, asked: Splits) -> dict[SplitName, list[Path]]:
    """Sorts Parquet files into splits. If no name shows a split, all the files are for training."""
    root = path if path.is_dir() else path.parent
    files = _tables(path) if path.is_dir() else [path]
    sets: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        name = _set_name(file, root)
        word = plain_word(name)
        # train_a and train_b are shards of one split.
        sets[PLAIN_NAMES[word] if word and name not in asked.values() else name].append(file)
    if not asked and not any(map(split_of, sets)):
        if len(sets) > 1:
            notes.warn(f"{path}: no name shows a split, so {_describe(files, root)} are read as one")
        sets = {"train": files}

    found = {name: _describe(members, root) for name, members in sets.items()}
    chosen = {split: sets[name] for split, name in choose_splits(found, asked, path).items()}
    for split, members in chosen.items():
        if len({file.parent for file in members}) > 1:
            raise InputError(
                f"{path} has several folders with a {split} split; name the one to use as data.source"
            )
        if path.is_dir():
            _warn_of_missing_shards(members)
    return chosen


def _open(path: Path) -> "pyarrow.parquet.ParquetFile":
    import pyarrow.parquet  # slow to import

    try:
        return pyarrow.parquet.ParquetFile(path, page_checksum_verification=True)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


class _Columns(NamedTuple):
    image: str
    label: str | None
    class_names: tuple[str, ...] | None


def _columns(path: Path, is_training: bool) -> _Columns:
    table = _open(path)
    schema = table.schema_arrow
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    declared = {
        column: tuple(feature["names"])
        for column, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }
    images = [field.name for field in schema if _IMAGE_TYPE.match(str(field.type))]
    labels = [name for name in _LABEL_COLUMNS if name in schema.names][:1] or list(declared)
    if len(images) != 1 or len(labels) > 1 or (is_training and not labels):
        raise InputError(f"{path} must have one image column and one named 'label'; it has {schema.names}")
    if is_training and "split" in schema.names and len(set(table.read(["split"])[0].to_pylist())) > 1:
        notes.warn(f"{path}: its column 'split' is not used; give each split a file of its own")
    return (
        _Columns(images[0], labels[0], declared.get(labels[0])) if labels else _Columns(images[0], None, None)
    )


def _encoded_images(columns: dict[Path, _Columns], limit: float) -> Encoded:
    files, groups, starts, size = list(columns), [], [0], 0
    for file in files:
        metadata = _open(file).metadata
        for number in range(metadata.num_row_groups):  # the least that Parquet can read at once
            groups.append((file, number))
            starts.append(starts[-1] + metadata.row_group(number).num_rows)
            size += metadata.row_group(number).total_byte_size
    check_size(files[0].parent, size, limit)
    lock = threading.Lock()

    @lru_cache(maxsize=4)
    def read_group(file: Path, number: int) -> "pyarrow.ChunkedArray":
        return _open(file).read_row_group(number, columns=[columns[file].image]).column(0)

    def name(row: int) -> str:
        return f"in row {row} of the split that holds {groups[bisect(starts, row) - 1][0]}"

    def read_image(row: int) -> io.BytesIO:
        index = bisect(starts, row) - 1
        with lock:  # so that threads do not each read the same group
            cell = read_group(*groups[index])[row - starts[index]].as_py()
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if content is None:
            raise InputError(f"the image {name(row)} has no bytes")
        return io.BytesIO(content)

    return Encoded(starts[-1], read_image, name, *describe_files(files))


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


def read(path: Path, asked: Splits, limit: float, stream: bool) -> Source:
    """Reads the labels of one file or a folder of them, and leaves the images to be decoded on demand."""
    by_split = _files_by_split(path, asked)
    columns = {file: _columns(file, split == "train") for split, files in by_split.items() for file in files}
    # Each file has its own list of classes, and so its own meaning for a label.
    labellings = {file: _labelling(file, its_columns) for file, its_columns in columns.items()}
    names = shared_names([labellings[file] for file in by_split.get("train", [])], list(labellings.values()))
    parts: dict[str, Part] = {}
    for split, files in by_split.items():
        images = _encoded_images({file: columns[file] for file in files}, np.inf if stream else limit)
        labels = [relabel(labellings[f], names, str(f)) if names else labellings[f].labels for f in files]
        origin = _describe(files, path if path.is_dir() else path.parent)
        parts[split] = Part(images, np.concatenate(labels), origin)
    return Source(without_unlabelled(parts), names)
