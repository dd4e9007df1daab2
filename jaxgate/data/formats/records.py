"""Random access to the records of TFRecord and ArrayRecord shards, without TensorFlow."""

import struct
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import Int64

from jaxgate.data.cache import cached_array
from jaxgate.errors import InputError

# A TFRecord is a run of: length (8 bytes), its checksum (4), the record, its checksum (4).
_HEADER = 12
_FOOTER = 4

RecordReader = tuple[int, Callable[[int], bytes]]
"""The number of records, and a function from a row to that record."""


def _tfrecord_index(files: list[Path]) -> Int64[np.ndarray, "records 3"]:
    """The shard, the start and the length of each record."""
    index = []
    for shard, path in enumerate(files):
        position = 0
        size = path.stat().st_size
        with path.open("rb") as file:
            while position < size:
                file.seek(position)
                length_bytes = file.read(8).ljust(8, b"\xff")  # if cut short, it points past the end
                (length,) = struct.unpack("<Q", length_bytes)
                index.append((shard, position + _HEADER, length))
                position += _HEADER + length + _FOOTER
        if position != size:
            raise InputError(f"{path} is damaged or cut short")
    return np.array(index, np.int64).reshape(-1, 3)


def open_tfrecords(files: list[Path], signature: str) -> RecordReader:
    """Opens TFRecord shards, and keeps an index of their records in the cache.

    Args:
      files: The shards, in order.
      signature: A hash that changes whenever a shard does.

    Returns:
      The number of records, and a function that reads one.

    Raises:
      InputError: A shard is damaged or cut short.
    """
    index = cached_array(["tfrecord index", signature], lambda: _tfrecord_index(files))

    def read(row: int) -> bytes:
        shard, start, length = index[row]
        with files[shard].open("rb") as file:
            file.seek(start)
            return file.read(length)

    return len(index), read


def open_array_records(files: list[Path]) -> RecordReader:
    """Opens ArrayRecord shards.

    Args:
      files: The shards, in order.

    Returns:
      The number of records, and a function that reads one.

    Raises:
      InputError: A shard cannot be read.
    """
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    try:
        source = ArrayRecordDataSource([str(file) for file in files])
    except RuntimeError as error:
        raise InputError(f"cannot read the shards beside {files[0]}: {error}") from error
    return len(source), source.__getitem__
