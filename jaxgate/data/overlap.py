"""Recognises training images by their content, under any name and in any format."""

from collections.abc import Iterable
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
# Up to these shares of a scored split, copies stay in training, so that public sets are used as published.
_MOST_IDENTICAL, _MOST_NEAR = 0.01, 0.1
_FEWEST_TO_SCALE_UP = 5


class Overlap(NamedTuple):
    """How many of some images are also training images."""

    compared: int  # all of them, unless they are streamed
    identical: int  # those with the very pixels of a training image
    near_share: float  # the estimated share of copies with small changes, as JPEG or resizing makes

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
    """Enough of a split to know its images again, and too little to show them."""

    examples: int
    hashes: UInt64[np.ndarray, " hashed"]
    sketches: Int8[np.ndarray, "sketched sketch"]

    @classmethod
    def of(cls, split: "Split", whole: bool = False) -> "ImageIndex":
        """Unless `whole`, it sketches at most `MAX_SKETCHES` images, and reads `MAX_STREAMED` of a stream."""
        store, count = split.store, len(split)
        most_sketched = count if whole else MAX_SKETCHES
        if not isinstance(store, LazyImages):
            return cls._of_some(split, np.arange(count), most_sketched)
        chosen = _evenly_spaced(count, count if whole else MAX_STREAMED)

        def decode_some() -> np.ndarray:
            index = cls._of_some(split, chosen, most_sketched)
            return np.column_stack([index.hashes[:, None].view(np.int8), index.sketches])

        rows = cached_array(["index", *store.cache_key, split.fingerprint, len(chosen)], decode_some)
        return cls(count, np.array(rows[:, :8]).view("<u8").ravel(), np.array(rows[:, 8:]))

    @classmethod
    def _of_some(cls, split: "Split", chosen: Indices, most_sketched: int) -> "ImageIndex":
        is_sketched = np.zeros(len(chosen), bool)
        is_sketched[_evenly_spaced(len(chosen), most_sketched)] = True
        step = max(1, _PIXELS_AT_ONCE // int(np.prod(split.store.shape[1:])))
        hashes, sketches = [], []
        for start in range(0, len(chosen), step):
            images = split.images(chosen[start : start + step])
            hashes.append(_hashes(images))
            if (wanted := is_sketched[start : start + step]).any():
                sketches.append(_sketches(images[wanted]))
        return cls(len(split), np.concatenate(hashes), np.concatenate(sketches))

    def originals_of(self, sketches: Int8[np.ndarray, "count sketch"]) -> list[int]:
        """For each sketch that is a near copy, the first place of its original among these sketches."""
        distinct, places = np.unique(self.sketches, return_index=True, axis=0)  # a twin is no second nearest
        ours = distinct.astype(np.float32) / _SKETCH_LENGTH
        halved_squares = (ours**2).sum(1) / 2
        originals = []
        for sketch in sketches.astype(np.float32) / _SKETCH_LENGTH if len(ours) > 1 else ():
            closeness = ours @ sketch - halved_squares
            best = closeness.argmax()
            closeness[best] = -np.inf
            nearest, next_nearest = np.linalg.norm(ours[[best, closeness.argmax()]] - sketch, axis=1)
            if sketch.any() and nearest < min(_NEAR, _NEARER_THAN_THE_NEXT * next_nearest):
                originals.append(int(places[best]))
        return originals

    def scaled_up(self, found: int, searched: int) -> float:
        """The copies to expect among all the images, from those found among some."""
        is_too_few = searched < self.examples and found < _FEWEST_TO_SCALE_UP
        return 0.0 if is_too_few else found * self.examples / searched

    def overlap_of(self, other: "ImageIndex") -> Overlap:
        """Looks for the images of `other` among these, which are the training images."""
        is_identical = np.isin(other.hashes, self.hashes)
        chosen = _evenly_spaced(len(other.sketches), _SKETCHES_COMPARED)
        is_new = ~is_identical[_evenly_spaced(len(other.hashes), MAX_SKETCHES)][chosen]
        near = self.scaled_up(len(self.originals_of(other.sketches[chosen][is_new])), len(self.sketches))
        return Overlap(
            len(other.hashes), int(is_identical.sum()), min(float(is_new.mean()), near / len(chosen))
        )


def without_copies(train: "Split", scored: Iterable["Split"]) -> "Split":
    """`train` without its copies of scored images, for each scored split that has more than a few.

    Samples decide whether there are, and only then is every image searched.
    """
    for split in scored:
        index = train.index
        identical = int(np.isin(split.index.hashes, index.hashes).sum())
        expected = max(identical, index.scaled_up(identical, len(index.hashes)))
        if expected > _MOST_IDENTICAL * len(split.index.hashes):
            is_copy = np.isin(ImageIndex.of(train, True).hashes, ImageIndex.of(split, True).hashes)
            train = train.subset(np.flatnonzero(~is_copy))
        if len(train) and train.index.overlap_of(split.index).near_share > _MOST_NEAR:
            whole = ImageIndex.of(train, True)
            originals = whole.originals_of(ImageIndex.of(split, True).sketches)
            _, twins = np.unique(whole.sketches, return_inverse=True, axis=0)
            train = train.subset(np.flatnonzero(~np.isin(twins, twins[originals])))
        if not len(train):
            break
    return train
