"""Data as the trainer sees it: three splits of one image shape."""

from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np

from jaxgate.config import Section
from jaxgate.data.decoding import LazyImages

NO_LABEL = -1  # an image that carries no loss and is not counted


class Preprocessing(Section):
    """All that is needed to feed a trained network and to read its answer."""

    image_shape: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    class_names: tuple[str, ...]

    def normalise(self, images: Any) -> Any:
        """NumPy or JAX images, uint8 or floats on the same scale as pixels / 255, as the network's input."""
        scaled = images.astype(np.float32) / np.float32(255 if images.dtype == np.uint8 else 1)
        mean, std = (np.array(values, np.float32, ndmin=images.ndim) for values in (self.mean, self.std))
        return (scaled - mean) / std


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of an image store, which is often memory-mapped and shared with another split."""

    store: np.ndarray | LazyImages
    rows: np.ndarray
    labels: np.ndarray

    @classmethod
    def whole(cls, store: np.ndarray | LazyImages, labels: np.ndarray) -> "Split":
        return cls(store, np.arange(len(labels)), np.asarray(labels, np.int32))

    def __len__(self) -> int:
        return len(self.rows)

    def images(self, indices: Any = slice(None)) -> np.ndarray:
        return np.asarray(self.store[self.rows[indices]])

    def subset(self, indices: np.ndarray) -> "Split":
        return Split(self.store, self.rows[indices], self.labels[indices])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels and labels. Streamed files count by name and size."""
        content = sha256(self.labels.astype("<i4").tobytes() + str(self.store.shape[1:]).encode())
        if isinstance(self.store, LazyImages):
            content.update(self.store.encoded.identity.encode() + self.rows.astype("<i8").tobytes())
        else:
            for start in range(0, len(self), 1024):
                content.update(self.images(slice(start, start + 1024)).tobytes())
        return content.hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    validation: Split | None
    test: Split | None
    preprocessing: Preprocessing
    foreign: Split | None = None  # images that join training batches and carry no loss

    @property
    def num_classes(self) -> int:
        return len(self.preprocessing.class_names)

    def without_test(self) -> "Dataset":
        return replace(self, test=None)

    def describe(self) -> dict[str, Any]:
        """What a resumed run must find unchanged."""
        splits = {
            "train": self.train,
            "validation": self.validation,
            "test": self.test,
            "foreign": self.foreign,
        }
        return {
            name: {"examples": len(split), "fingerprint": split.fingerprint}
            for name, split in splits.items()
            if split is not None
        }
