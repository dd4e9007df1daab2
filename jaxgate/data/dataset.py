"""Data as the trainer sees it: three splits of one image shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING, TypedDict, TypeVar

import numpy as np
from jaxtyping import Float32, Shaped

from jaxgate.config import Section
from jaxgate.config.values import Interpolation
from jaxgate.data.decoding import LazyImages
from jaxgate.data.overlap import ImageIndex
from jaxgate.data.source import Images, Indices, Labels

if TYPE_CHECKING:
    import jax

NO_LABEL = -1  # an image that carries no loss and is not counted
_IMAGES_HASHED_AT_ONCE = 1024

_Array = TypeVar("_Array", np.ndarray, "jax.Array")


class Preprocessing(Section):
    """All that is needed to feed a trained network and to read its answer.

    Attributes:
      image_shape: The height, width and channels of the network's input.
      mean: What is subtracted from pixels / 255. There is one value, or one for each channel.
      std: What the result is then divided by. There is one value, or one for each channel.
      crop_fraction: The share of each side that is kept when an image is resized.
      interpolation: The filter that resizes an image.
      stretch: Whether an image of other proportions is stretched, and not cropped.
      value_range: The stored values that became 0 and 1, if the training images were not all 8-bit.
      standardised: Whether the training images were arrays of standardised values, and not pixels.
      class_names: The name of each class, in label order. Two classes may share a name.
    """

    image_shape: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    interpolation: Interpolation = "bicubic"
    stretch: bool = False
    value_range: tuple[float, float] | None = None
    standardised: bool = False
    class_names: tuple[str, ...]

    def normalise(
        self, images: Shaped[_Array, "*batch height width channels"]
    ) -> Float32[_Array, "*batch height width channels"]:
        """Turns images into the network's input.

        Args:
          images: NumPy or JAX images, as uint8 or as floats on the scale of pixels / 255.

        Returns:
          The standardised images, in the same kind of array.

        Example:
          >>> grey = Preprocessing(image_shape=(1, 2, 1), mean=(0.5,), std=(0.5,), class_names=("a", "b"))
          >>> grey.normalise(np.array([[[0], [255]]], np.uint8)).tolist()
          [[[-1.0], [1.0]]]
        """
        white = 255 if images.dtype == np.uint8 else 1
        scaled = images.astype(np.float32) / np.float32(white)
        mean = np.array(self.mean, np.float32, ndmin=images.ndim)
        std = np.array(self.std, np.float32, ndmin=images.ndim)
        return (scaled - mean) / std


class SplitDescription(TypedDict):
    """What a run records about one split.

    Attributes:
      examples: The number of images.
      fingerprint: The split's `Split.fingerprint`.
    """

    examples: int
    fingerprint: str


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of an image store, with their labels.

    Attributes:
      store: The images. They are often memory-mapped, and shared with another split.
      rows: The row of the store that holds each example.
      labels: The class number of each example, or `NO_LABEL`.
      origin: Where the examples came from, such as "from the folder seg_test".
    """

    store: Images | LazyImages
    rows: Indices
    labels: Labels
    origin: str = ""

    @classmethod
    def whole(cls, store: Images | LazyImages, labels: Labels) -> Split:
        """Makes a split of all the images in a store.

        Args:
          store: The images.
          labels: The class number of each image.

        Returns:
          A split in the store's order.
        """
        return cls(store, np.arange(len(labels)), np.asarray(labels, np.int32))

    def __len__(self) -> int:
        return len(self.rows)

    def images(self, indices: Indices | Sequence[int] | slice = slice(None)) -> Images:
        """Reads images into memory.

        Args:
          indices: Positions in this split. The default is all of them.

        Returns:
          The images, not yet normalised.
        """
        return np.asarray(self.store[self.rows[indices]])

    def subset(self, indices: Indices) -> Split:
        """Selects some examples, without copying any image.

        Args:
          indices: Positions in this split.

        Returns:
          A split of those examples, in that order.
        """
        return Split(self.store, self.rows[indices], self.labels[indices], self.origin)

    def sample(self, count: int) -> Images:
        """Reads at most `count` evenly spaced images into memory."""
        return self.images(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))

    @cached_property
    def index(self) -> ImageIndex:
        """What is needed to know these images again by their content."""
        return ImageIndex.of(self)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels and labels. Streamed files count by name and size."""
        content = sha256(self.labels.astype("<i4").tobytes())
        content.update(str(self.store.shape[1:]).encode())
        if isinstance(self.store, LazyImages):
            content.update(self.store.encoded.identity.encode())
            content.update(self.rows.astype("<i8").tobytes())
            if self.store.scale.value_range:
                content.update(str(self.store.scale.value_range).encode())
        else:
            for start in range(0, len(self), _IMAGES_HASHED_AT_ONCE):
                chunk = self.images(slice(start, start + _IMAGES_HASHED_AT_ONCE))
                content.update(chunk.tobytes())
        return content.hexdigest()[:16]


@dataclass(frozen=True, eq=False)
class Dataset:
    """The splits of one source, with the way to prepare their images.

    Attributes:
      train: The examples to train on.
      validation: The examples that choose checkpoints and settings, if any are held out.
      test: The examples whose score is reported. It is None after `without_test`.
      preprocessing: The image shape, the normalisation and the class names.
      foreign: Images from `data.mix_source`, which join training batches and carry no loss.
      source: The `data.source` that was read, or None for a dataset that was put together in Python.
    """

    train: Split
    validation: Split | None
    test: Split | None
    preprocessing: Preprocessing
    foreign: Split | None = None
    source: str | None = None

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return len(self.preprocessing.class_names)

    def without_test(self) -> Dataset:
        """Hides the test split, so that tuning cannot see it.

        Returns:
          The same dataset, with `test` set to None.
        """
        return replace(self, test=None)

    def describe(self) -> dict[str, SplitDescription]:
        """Describes what a resumed run must find unchanged.

        Returns:
          The size and fingerprint of each split that exists, under its attribute's name.
        """
        splits = {
            "train": self.train,
            "validation": self.validation,
            "test": self.test,
            "foreign": self.foreign,
        }
        return {
            name: SplitDescription(examples=len(split), fingerprint=split.fingerprint)
            for name, split in splits.items()
            if split is not None
        }
