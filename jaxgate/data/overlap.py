"""Recognises training images by their content, under any name and in any format."""

from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float32, Int8, UInt64

from jaxgate._io.cache import cached_array
from jaxgate.data.decoding import LazyImages
from jaxgate.data.images import LUMA
from jaxgate.data.source import Images, Indices

if TYPE_CHECKING:
    from jaxgate.data.dataset import Split

MAX_SKETCHES = 16_384
MAX_STREAMED = 1_024  # each streamed image has to be decoded
SKETCH_SIZE = 32
_THUMBNAIL_SIDE = 8
_PIXELS_AT_ONCE = 2**22
_SKETCHES_COMPARED = 1_024
_SKETCH_LENGTH = 127
# A re-encoded copy lies very near its original, and much nearer to it than to any other image.
_NEAR = 0.2
_NEARER_THAN_THE_NEXT = 0.35
_SHARE_OF_NATURAL_LOOKALIKES = 0.03


class Overlap(NamedTuple):
    """How many of some images are also training images.

    Attributes:
      compared: The images that were compared: all of them, unless they are streamed.
      identical: Those with the very pixels of a training image.
      near_share: The estimated share that are copies with small changes, as JPEG or resizing makes.
    """

    compared: int
    identical: int
    near_share: float

    def describe(self, kind: str) -> str | None:
        """A sentence on the overlap of the `kind` images, such as "test", or None if there is none."""
        said = []
        if self.identical:
            said.append(f"{self.identical:,} of {self.compared:,} {kind} images are also training images")
        if self.near_share > _SHARE_OF_NATURAL_LOOKALIKES:
            said.append(
                f"about {self.near_share:.0%} of the {kind} images are near copies of training images"
            )
        return f"{', and '.join(said)}, so the score overstates accuracy on new images" if said else None


def _evenly_spaced(length: int, count: int) -> Indices:
    return np.linspace(0, length - 1, min(count, length)).astype(int)


def _hashes(images: Images) -> UInt64[np.ndarray, " count"]:
    digests = b"".join(sha256(image.tobytes()).digest()[:8] for image in images)
    return np.frombuffer(digests, "<u8")


def _averaging(length: int) -> Float32[np.ndarray, "cells length"]:
    """The matrix that averages a row of pixels into the cells of a thumbnail."""
    cell_of_pixel = np.arange(length) * _THUMBNAIL_SIDE // length
    members = cell_of_pixel == np.unique(cell_of_pixel)[:, None]
    return (members / members.sum(1, keepdims=True)).astype(np.float32)


def _sketches(images: Images) -> Int8[np.ndarray, "count sketch"]:
    """Random projections of each image's grey thumbnail, whatever its brightness and contrast."""
    count, height, width, channels = images.shape
    luma = LUMA if channels == 3 else np.ones(channels, np.float32)
    rows = _averaging(height) @ images.reshape(count, height, -1).astype(np.float32)
    thumbnails = (rows.reshape(-1, width * channels) @ np.kron(_averaging(width), luma).T).reshape(count, -1)
    brightness = thumbnails.mean(1, keepdims=True)
    directions = np.random.RandomState(0).randn(thumbnails.shape[1], SKETCH_SIZE).astype(np.float32)
    projected = (thumbnails - brightness) @ directions
    length = np.linalg.norm(projected, axis=1, keepdims=True)
    is_blank = length <= 1e-3 * np.abs(brightness)
    return np.rint(_SKETCH_LENGTH * projected / np.where(is_blank, np.inf, length)).astype(np.int8)


@dataclass(frozen=True)
class ImageIndex:
    """Enough of a split to know its images again, and too little to show them.

    Attributes:
      examples: The size of the split.
      hashes: A hash of each image's pixels. Of a streamed split, at most `MAX_STREAMED` are hashed.
      sketches: A short description of the look of some evenly spaced images, at most `MAX_SKETCHES`.
    """

    examples: int
    hashes: UInt64[np.ndarray, " hashed"]
    sketches: Int8[np.ndarray, "sketched sketch"]

    @classmethod
    def of(cls, split: "Split") -> "ImageIndex":
        """Indexes a split. `Split.index` keeps the result."""
        store = split.store
        if not isinstance(store, LazyImages):
            return cls._of_some(split, np.arange(len(split)))

        def decode_some() -> np.ndarray:
            index = cls._of_some(split, _evenly_spaced(len(split), MAX_STREAMED))
            return np.column_stack([index.hashes[:, None].view(np.int8), index.sketches])

        rows = cached_array(["index", *store.cache_key, split.fingerprint], decode_some)
        return cls(len(split), np.array(rows[:, :8]).view("<u8").ravel(), np.array(rows[:, 8:]))

    @classmethod
    def _of_some(cls, split: "Split", chosen: Indices) -> "ImageIndex":
        is_sketched = np.zeros(len(chosen), bool)
        is_sketched[_evenly_spaced(len(chosen), MAX_SKETCHES)] = True
        step = max(1, _PIXELS_AT_ONCE // int(np.prod(split.store.shape[1:])))
        hashes, sketches = [], []
        for start in range(0, len(chosen), step):
            images = split.images(chosen[start : start + step])
            hashes.append(_hashes(images))
            if (wanted := is_sketched[start : start + step]).any():
                sketches.append(_sketches(images[wanted]))
        return cls(len(split), np.concatenate(hashes), np.concatenate(sketches))

    def _near_share(self, other: "ImageIndex", is_identical: np.ndarray) -> float:
        if len(self.sketches) < 2:
            return 0.0
        chosen = _evenly_spaced(len(other.sketches), _SKETCHES_COMPARED)
        is_new = ~is_identical[_evenly_spaced(len(other.hashes), MAX_SKETCHES)][chosen]
        ours = self.sketches.astype(np.float32) / _SKETCH_LENGTH
        halved_squares = (ours**2).sum(1) / 2
        copies = 0
        for sketch in other.sketches[chosen][is_new].astype(np.float32) / _SKETCH_LENGTH:
            closeness = ours @ sketch - halved_squares
            best = closeness.argmax()
            closeness[best] = -np.inf
            nearest, next_nearest = np.linalg.norm(ours[[best, closeness.argmax()]] - sketch, axis=1)
            copies += bool(sketch.any() and nearest < min(_NEAR, _NEARER_THAN_THE_NEXT * next_nearest))
        share_sketched = len(self.sketches) / self.examples
        if share_sketched < 1 and copies < 5:  # too few to scale up
            return 0.0
        return min(float(is_new.mean()), copies / len(chosen) / share_sketched)

    def overlap_of(self, other: "ImageIndex") -> Overlap:
        """Looks for the images of `other` among these, which are the training images."""
        is_identical = np.isin(other.hashes, self.hashes)
        return Overlap(len(other.hashes), int(is_identical.sum()), self._near_share(other, is_identical))
