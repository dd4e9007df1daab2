"""Random access to the records of TFRecord and ArrayRecord shards, without TensorFlow."""

import struct
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import google_crc32c
import numpy as np
from jaxtyping import Int64

from jaxgate._io.cache import cached_array
from jaxgate.errors import InputError

if TYPE_CHECKING:
    from array_record.python.array_record_module import ArrayRecordReader

# A TFRecord is a run of: length (8 bytes), its checksum (4), the record, its checksum (4).
_HEADER = 12
_FOOTER = 4
_CHECKSUM_OFFSET = 0xA282EAD8

# ImageNet has 1,024 shards, and many systems allow a process just that many open files.
_MAX_OPEN_SHARDS = 64

RecordReader = tuple[int, Callable[[int], bytes]]
"""The number of records, and a function from a row to that record."""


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
    """Opens TFRecord shards, and keeps an index of their records in the cache.

    Args:
      files: The shards, in order.
      signature: A hash that changes whenever a shard does.

    Returns:
      The number of records, and a function that reads one and checks its checksum.

    Raises:
      InputError: A shard is damaged or cut short.
    """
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
    """Opens ArrayRecord shards, a few at a time. The format checks its own checksums.

    Args:
      files: The shards, in order.
      signature: A hash that changes whenever a shard does.

    Returns:
      The number of records, and a function that reads one.

    Raises:
      InputError: A shard cannot be read.
    """
    try:
        starts = np.cumsum([0, *(_open_shard(file, signature).num_records() for file in files)])
    except RuntimeError as error:
        raise InputError(f"cannot read the shards beside {files[0]}: {error}") from error

    def read(row: int) -> bytes:
        shard = np.searchsorted(starts, row, side="right") - 1
        (record,) = _open_shard(files[shard], signature).read([int(row - starts[shard])])
        return record

    return int(starts[-1]), read
