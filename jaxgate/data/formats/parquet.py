"""Parquet files as Hugging Face publishes image sets: a column of {bytes, path} and a column of labels."""

import io
import json
import re
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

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

_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "target")


def is_table(name: str) -> bool:
    return name.lower().endswith(".parquet") and not is_hidden(name)


def in_subfolders(subfolders: list[Path]) -> bool:
    return any(is_table(entry.name) for folder in subfolders[:16] for entry in folder.iterdir())


def _open(path: Path) -> Any:
    import pyarrow.parquet  # slow to import

    try:
        return pyarrow.parquet.ParquetFile(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from error


def _columns(path: Path) -> tuple[str, str, tuple[str, ...] | None]:
    """The image column, the label column and the class names."""
    schema = _open(path).schema_arrow
    images = [f.name for f in schema if re.match(r"struct<.*bytes: |(large_)?binary", str(f.type))]
    features = (
        json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    )
    declared = [name for name, kind in features.items() if isinstance(kind, dict) and "names" in kind]
    labels = [name for name in _LABEL_COLUMNS if name in schema.names][:1] or declared
    if len(images) != 1 or len(labels) != 1:
        raise InputError(f"{path} must have one image column and one named 'label'; it has {schema.names}")
    return images[0], labels[0], tuple(features[labels[0]]["names"]) if labels[0] in declared else None


def _read_part(files: list[Path], image: str, label: str, limit: float) -> Part:
    groups = [(file, meta.row_group(i), i) for file in files for meta in [_open(file).metadata]
              for i in range(meta.num_row_groups)]  # fmt: skip
    check_size(files[0].parent, sum(group.total_byte_size for _, group, _ in groups), limit)
    starts = np.cumsum([0] + [group.num_rows for _, group, _ in groups])
    signature, identity = describe_files(files)
    lock = threading.Lock()

    @lru_cache(maxsize=4)
    def row_group(index: int) -> Any:
        file, _, number = groups[index]
        return _open(file).read_row_group(number, columns=[image]).column(0)

    def name(row: int) -> str:
        return f"in row {row} of the split that holds {groups[np.searchsorted(starts, row, 'right') - 1][0]}"

    def read_image(row: int) -> io.BytesIO:
        index = int(np.searchsorted(starts, row, "right")) - 1
        with lock:
            cell = row_group(index)[row - int(starts[index])].as_py()
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if content is None:
            raise InputError(f"the image {name(row)} has no bytes")
        return io.BytesIO(content)

    def read_labels() -> np.ndarray:
        labels = [value for file in files for value in _open(file).read([label]).column(0).to_pylist()]
        if not all(isinstance(value, int | str) for value in labels):
            raise InputError(f"the column {label!r} in {files[0]} must give one number or name for each row")
        return np.array(labels)

    labels = cached_array(["labels", signature], read_labels)
    return Part(Encoded(int(starts[-1]), read_image, name, signature, identity), labels)


def read(path: Path, limit: float, stream: bool) -> Source:
    """One file, or a folder whose files or subfolders are named after their splits."""
    by_split: dict[str, list[Path]] = {}
    files = [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("*/*")])
    files = [file for file in files if is_table(file.name) and not is_hidden(file.parent.name)]
    for file in files:
        words = re.split(r"[^a-z]+", f"{file.stem} {file.parent.name}".lower())
        by_split.setdefault(next((SPLIT_NAMES[w] for w in words if w in SPLIT_NAMES), ""), []).append(file)
    if len(by_split) == 1 and "" in by_split:
        by_split = {"train": files}
    by_split.pop("", None)  # such as "extra" or "unsupervised"
    for split, members in by_split.items():
        if len({file.parent for file in members}) > 1:
            raise InputError(f"{path} has several folders with a {split} split; name the one to use")
    image, label, class_names = _columns(files[0])
    limit = np.inf if stream else limit
    source = numbered(
        {split: _read_part(part, image, label, limit) for split, part in by_split.items()}, path
    )
    return Source(without_unlabelled(source.parts), source.class_names or class_names)
