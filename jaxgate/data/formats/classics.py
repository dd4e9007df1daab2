"""The classic sets, in the files that they are published in: digits, CIFAR, MNIST's IDX and SVHN."""

import gzip
import math
import pickle
import re
import string
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias, TypedDict, cast

import numpy as np
from jaxtyping import UInt8

from jaxgate.config.files import read_text
from jaxgate.data import notes
from jaxgate.data.source import Labels, Part, Source, Splits, check_size, choose_splits
from jaxgate.errors import InputError

CIFAR_FILE = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?|(train|test)\.bin|meta")
# The groups of emnist-digits-train-images-idx3-ubyte are "emnist-digits-", "train" and "images".
IDX_FILE = re.compile(r"(.*?)(t10k|[a-z]+\d*)[-_](images|labels)[-._]idx\d[-._]ubyte(?:\.gz)?", re.I)
SVHN_FILE = re.compile(r"(train|test|extra)_32x32\.mat", re.I)

_PIXELS = 3 * 32 * 32
_PUBLISHED_BATCHES, _PUBLISHED_BATCH_SIZE = 5, 10_000
_NUMPY_CONSTRUCTORS = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
_CIFAR_SPLITS = {
    "train": r"(data_batch_\d+|train)(\.bin)?",
    "validation": r"val(id|idation)?_batch(\.bin)?",
    "test": r"test(_batch)?(\.bin)?",
}

_FlatImages: TypeAlias = UInt8[np.ndarray, "count 3072"]  # the red plane, then green, then blue


def is_own_file(name: str) -> bool:
    """Whether one of the readers here would use a file of this name."""
    others = "|".join([*_CIFAR_SPLITS.values(), r"batches\.meta(\.txt)?|(fine_label_names|.*mapping)\.txt"])
    return any(re.fullmatch(pattern, name) for pattern in (CIFAR_FILE, IDX_FILE, SVHN_FILE, others))


def read_digits() -> Source:
    """Reads the handwritten digits that come with scikit-learn."""
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return Source({"train": Part(pixels[..., None], digits.target, "scikit-learn's digits")})


class _Inert:
    """Stands in for NumPy's constructors: it keeps what it is given and does nothing."""

    def __init__(self, *arguments: object) -> None:
        self.contents = arguments

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.contents = state

    def pixels(self) -> _FlatImages:
        raw = next(item for item in self.contents if isinstance(item, bytes | bytearray))
        flat = np.frombuffer(raw, np.uint8)
        by_column = any(item is True or item == "F" for item in self.contents)
        return flat.reshape(-1, _PIXELS, order="F" if by_column else "C")


class _Pickled(TypedDict, total=False):
    """The entries that are read from a pickled batch, or from the pickle of class names."""

    data: _Inert
    labels: list[int]
    fine_labels: list[int]
    label_names: list[bytes | str]
    fine_label_names: list[bytes | str]


class _DataOnly(pickle.Unpickler):
    """Builds containers, numbers and bytes. It imports nothing that the file names."""

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_CONSTRUCTORS:
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in old protocols
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and pickled code is never run")


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _unpickle(path: Path) -> _Pickled:
    try:
        with path.open("rb") as file:
            content = _DataOnly(file, encoding="bytes").load()
        return cast(_Pickled, {_text(key): value for key, value in content.items()})
    except Exception as error:
        raise InputError(f"{path} is not a CIFAR batch: {error}") from error


def _cifar_batch(path: Path) -> tuple[_FlatImages, Labels]:
    if path.suffix == ".bin":
        header = 1 if "batch" in path.name else 2  # CIFAR-100 puts a coarse label before the fine one
        flat = np.fromfile(path, np.uint8)
        if flat.size % (header + _PIXELS):
            raise InputError(f"{path} is cut short: its size is no multiple of {header + _PIXELS} bytes")
        records = flat.reshape(-1, header + _PIXELS)
        return records[:, header:], records[:, header - 1].astype(np.int64)
    batch = _unpickle(path)
    try:
        return batch["data"].pixels(), np.array(batch.get("fine_labels") or batch["labels"], np.int64)
    except (KeyError, AttributeError, StopIteration, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a CIFAR batch: it needs 'data' and a list of 'labels'") from error


def _cifar_part(paths: list[Path]) -> Part:
    paths = [path for path in paths if path.suffix == ".bin"] or paths  # a folder may hold both layouts
    flat, labels = map(np.concatenate, zip(*map(_cifar_batch, paths), strict=True))
    numbers = {int(path.stem.removeprefix("data_batch_")) for path in paths if "data_batch_" in path.name}
    is_published = len(flat) == _PUBLISHED_BATCH_SIZE * len(numbers)
    last = _PUBLISHED_BATCHES if is_published else min(max(numbers, default=0), _PUBLISHED_BATCHES)
    if missing := [f"data_batch_{number}" for number in range(1, last + 1) if number not in numbers]:
        notes.warn(f"{paths[0].parent} lacks {notes.listed(missing)}, so training images are missing")
    images = np.ascontiguousarray(flat.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    return Part(images, labels, notes.listed(path.name for path in paths))


def _cifar_names(files: dict[str, Path]) -> tuple[str, ...] | None:
    for name in ("batches.meta.txt", "fine_label_names.txt"):
        if name in files:
            lines = read_text(files[name]).splitlines()
            return tuple(line.strip() for line in lines if line.strip()) or None
    if "batches.meta" in files:
        return tuple(map(_text, _unpickle(files["batches.meta"])["label_names"]))
    if "meta" in files:
        return tuple(map(_text, _unpickle(files["meta"])["fine_label_names"]))
    return None


def read_cifar(entries: list[Path], asked: Splits) -> Source:
    """Reads CIFAR-10 or CIFAR-100, with its fine labels, in the Python or the binary layout."""
    files = {entry.name: entry for entry in entries if entry.is_file()}
    batches = {
        name: paths
        for name, pattern in _CIFAR_SPLITS.items()
        if (paths := [path for path in files.values() if re.fullmatch(pattern, path.name)])
    }
    if not batches:
        return Source({})
    chosen = choose_splits({name: f"the {name} batches" for name in batches}, asked, entries[0].parent)
    return Source({split: _cifar_part(batches[name]) for split, name in chosen.items()}, _cifar_names(files))


def _idx_array(path: Path, rank: int, limit: float) -> UInt8[np.ndarray, "count ..."]:
    if path.is_dir():  # some unzippers wrap each file in a folder of its name
        path = next((entry for entry in path.iterdir() if IDX_FILE.fullmatch(entry.name)), path)
    try:
        with path.open("rb") as raw:
            # By content: browsers often unzip a download and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic = file.read(4)  # two zeros, 8 for bytes, and the rank, which is 4 for colour images
            if magic not in (bytes([0, 0, 8, rank]), bytes([0, 0, 8, 4])):
                raise ValueError("it does not begin as an IDX file of bytes does")
            shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            check_size(path, math.prod(shape), limit)
            array = np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
            if file.read(1):  # reading to the end also makes gzip verify its checksum
                notes.warn(
                    f"{path} goes on past the {len(array):,} entries in its header; the rest is not used"
                )
            return array
    except InputError:
        raise
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from error


def _emnist_characters(mapping: Path) -> dict[int, str]:
    """Each line of EMNIST's mapping file has a label, and then the codes of its characters."""
    rows = [line.split() for line in read_text(mapping).splitlines() if line.strip()]
    if not rows or not all(len(row) > 1 and row[0].isdecimal() and row[1].isdecimal() for row in rows):
        raise InputError(f"{mapping} must have a label and a character's code on each line")
    return {int(row[0]): chr(int(row[1])) for row in rows}


def _as_emnist(parts: dict[str, Part], dataset: str, entries: list[Path]) -> Source:
    """EMNIST stores its images transposed, and numbers its letters from 1."""
    notes.guess("The file names are EMNIST's, whose images are stored transposed; turning them upright")
    mappings = [entry for entry in entries if entry.name.lower() == f"{dataset}mapping.txt"]
    characters = {}
    if mappings:
        characters = _emnist_characters(mappings[0])
    elif "letters" in dataset and all(part.labels.all() for part in parts.values()):
        characters = dict(enumerate(string.ascii_uppercase, 1))
    first = min(characters, default=0)
    if sorted(characters) != list(range(first, first + len(characters))):
        raise InputError(f"{mappings[0]} skips a label")
    if first:
        notes.guess(f"Its labels count from {first}, so label {first} is class 0, {characters[first]!r}")
    upright = {}
    for split, part in parts.items():
        images = np.ascontiguousarray(np.swapaxes(np.asarray(part.images), 1, 2))
        upright[split] = replace(part, images=images, labels=part.labels - first)
    return Source(upright, tuple(characters[label] for label in sorted(characters)) or None)


def read_idx(path: Path, entries: list[Path], asked: Splits, limit: float) -> Source:
    """Reads IDX files, gzipped or not. A `path` that is one file chooses among a folder's datasets."""
    files = {match.groups(): entry for entry in entries if (match := IDX_FILE.fullmatch(entry.name.lower()))}
    named = path.is_file() and IDX_FILE.fullmatch(path.name.lower())
    dataset, *others = {named[1]} if named else {dataset for dataset, _, _ in files}
    if others:
        raise InputError(f"{path} holds the IDX files of several datasets; name a file of the one to use")
    found = {name: f"the {name} IDX files" for its_dataset, name, _ in files if its_dataset == dataset}
    parts: dict[str, Part] = {}
    for split, name in choose_splits(found, asked, path).items():
        for kind in ("images", "labels"):
            if (dataset, name, kind) not in files:
                raise InputError(f"{entries[0].parent} has no IDX file of {split} {kind}")
        images = _idx_array(files[dataset, name, "images"], 3, limit)
        labels = _idx_array(files[dataset, name, "labels"], 1, limit).astype(np.int64)
        parts[split] = Part(
            images.reshape(*images.shape[:3], -1), labels, files[dataset, name, "images"].name
        )
    return _as_emnist(parts, dataset, entries) if dataset.startswith("emnist") else Source(parts)


def _svhn_part(path: Path, limit: float) -> Part:
    from scipy import io  # slow to import

    try:
        check_size(path, sum(math.prod(shape) for _, shape, _ in io.whosmat(path)), limit)
        content = io.loadmat(path, variable_names=("X", "y"))
        images, labels = content["X"].transpose(3, 0, 1, 2), content["y"].ravel().astype(np.int64)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{path} is not an SVHN file with X and y: {error}") from error
    if images.dtype != np.uint8:
        raise InputError(f"{path} holds {images.dtype} pixels, where SVHN has uint8")
    return Part(np.ascontiguousarray(images), np.where(labels == 10, 0, labels), path.name)


def read_svhn(entries: list[Path], asked: Splits, limit: float) -> Source:
    """Reads SVHN's MATLAB files, whose label 10 means the digit 0."""
    files = {match[1].lower(): entry for entry in entries if (match := SVHN_FILE.fullmatch(entry.name))}
    chosen = choose_splits({name: file.name for name, file in files.items()}, asked, entries[0].parent)
    return Source({split: _svhn_part(files[name], limit) for split, name in chosen.items()})
