"""Chooses one shape for a source's images, and brings them to it: into the cache, or lazily for a stream."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np

from jaxgate._io.cache import cached_array
from jaxgate.config import DataConfig
from jaxgate.data import images as pictures
from jaxgate.data import notes
from jaxgate.data.images import Picture, Pixels, Planes, Shape, read_deep
from jaxgate.data.source import Encoded, Images, Indices, ValueRange, check_size
from jaxgate.errors import InputError

_LARGEST_KEPT_SIDE = 512
_DEFAULT_SIDE = 224
_THUMBNAIL_SIDE = 64
_FILES_SAMPLED_FOR_STREAMING = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PixelScale:
    """How stored values become pixels. 8-bit images always run from 0 to 255."""

    value_range: ValueRange | None = None  # of all other images; without it, a file is scaled by its type
    as_floats: bool = False  # image files are kept as float32, so that nothing is rounded or clipped
    standardised: bool = False  # the values are no pixels at all, and are kept as they are
    is_deep: bool = False  # some of the images are not 8-bit


def _empty_images(count: int, shape: Shape, dtype: np.dtype) -> Images:
    try:
        return np.empty((count, *shape), dtype)
    except MemoryError:
        raise InputError(
            f"{notes.counted(count)} of {shape[0]}x{shape[1]} do not fit in the memory that is left here; "
            "lower data.image_size, or set data.stream=true for image files"
        ) from None


@dataclass(frozen=True)
class LazyImages:
    """Images that index like an array, and are decoded only when asked for."""

    encoded: Encoded
    image_shape: Shape
    resizing: pictures.Resizing
    scale: PixelScale = PixelScale()

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.scale.as_floats else np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.encoded), *self.image_shape)

    @property
    def cache_key(self) -> list[object]:
        """All that the decoded pixels depend on."""
        resizing = [self.image_shape, *self.resizing]
        return [self.encoded.signature, *resizing, self.scale.value_range, self.scale.as_floats]

    def decode(self, row: int) -> Picture:
        """One image at its own size, with the channels of `image_shape`."""
        name, channels, scale = self.encoded.name(row), self.image_shape[2], self.scale
        if scale.value_range and (deep := read_deep(self.encoded.read(row), name)[0]):
            planes = deep.planes(*scale.value_range).with_channels(channels)
            return planes if scale.as_floats else planes.to_eight_bits()
        image = pictures.decode(self.encoded.read(row), name, channels)
        return Planes.of(pictures.to_pixels(image) / np.float32(255)) if scale.as_floats else image

    def fitted(self, row: int) -> Pixels:
        """One image, cropped and resized to `image_shape`."""
        return pictures.fit(self.decode(row), self.image_shape, self.resizing)

    def __getitem__(self, rows: Indices) -> Images:
        pixels = _empty_images(len(rows), self.image_shape, self.dtype)
        with ThreadPoolExecutor(8) as pool:
            each = pool.map if self.image_shape[0] > _THUMBNAIL_SIDE else map  # threads slow thumbnails down
            for index, image in enumerate(each(self.fitted, rows.tolist())):
                pixels[index] = image
        return pixels


def surveyed_rows(images: Encoded, stream: bool) -> range:
    """The files that decide a source's shape and scale: all of them, unless they are streamed."""
    return range(0, len(images), max(1, len(images) // _FILES_SAMPLED_FOR_STREAMING) if stream else 1)


def choose_shape(images: Images | Encoded, scale: PixelScale, config: DataConfig) -> Shape:
    """What the config sets, or else the images' own shape. Large or mixed files become typical squares."""
    side = config.image_size
    if side and config.channels:
        return side, side, config.channels
    if isinstance(images, np.ndarray):
        height, width, channels = images.shape[1:]
        return side or height, side or width, config.channels or channels

    def read_shape(row: int) -> Shape:
        if scale.value_range and (deep := read_deep(images.read(row), images.name(row))[0]):
            return deep.shape
        return pictures.read_shape(images.read(row), images.name(row))

    rows = surveyed_rows(images, config.stream)
    shapes = cached_array(["shapes", images.signature, rows.step], lambda: np.array([*map(read_shape, rows)]))
    height, width, channels = map(int, shapes.max(axis=0))
    if not side and ((shapes[:, :2] != (height, width)).any() or max(height, width) > _LARGEST_KEPT_SIDE):
        side = min(int(np.median(shapes[:, :2].min(axis=1))), _DEFAULT_SIDE)
        notes.guess(f"Resizing images to {side}x{side}; data.image_size chooses another size")
    return side or height, side or width, config.channels or channels


def check_finite(images: Images, name: str) -> None:
    """Raises InputError if an image holds NaN or infinity."""
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        first_bad = np.argmin(np.isfinite(images).all((1, 2, 3)))
        raise InputError(f"{name} holds NaN or infinity, first in image {first_bad}")


def _on_scale(images: Images, black: float, white: float, name: str) -> Images:
    """As uint8 where that loses nothing, and otherwise as float32 from 0 for black to 1 for white."""
    with np.errstate(over="ignore"):
        unit = (images - black if black else images).astype(np.float32) / np.float32(white - black)
    check_finite(unit, name)
    pixels = np.rint(unit * 255).clip(0, 255)
    would_vanish = unit.any() and not pixels.any()
    return pixels.astype(np.uint8) if np.abs(unit * 255 - pixels).max() < 1e-3 and not would_vanish else unit


def _resized(images: Images, shape: Shape, resizing: pictures.Resizing) -> Images:
    if not {images.shape[-1], shape[2]} <= {1, 3}:
        raise InputError(
            f"cannot turn {images.dtype} images of shape {images.shape[1:]} into {shape}: "
            "only grey or RGB images are resized"
        )
    resized = _empty_images(len(images), shape, images.dtype)
    for row, pixels in enumerate(images):
        image = pictures.from_pixels(pixels, shape[2])
        resized[row] = pictures.fit(image, shape, resizing)
    return resized


def to_shape(
    images: Images | Encoded, shape: Shape, scale: PixelScale, config: DataConfig
) -> Images | LazyImages:
    """Brings images to one shape and scale, and caches the result. Files to be streamed stay undecoded."""
    values, limit = len(images) * np.prod(shape, dtype=float), config.max_unpacked_gb * 1e9
    resizing = pictures.Resizing.of(config)
    if isinstance(images, np.ndarray):
        array = images
        if scale.value_range and array.dtype != np.uint8:
            array = _on_scale(array, *scale.value_range, config.source)
        if array.shape[1:] == shape:
            return array
        check_size(config.source, values * array.itemsize, limit)
        content = sha256(np.ascontiguousarray(array).data).hexdigest()
        key = [content, array.shape, shape, *resizing]
        return cached_array(key, lambda: _resized(array, shape, resizing))

    lazy = LazyImages(images, shape, resizing, scale)
    if config.stream:
        return lazy
    check_size(config.source, values, limit)
    if values * lazy.dtype.itemsize > limit:
        notes.warn(f"{config.source} is rounded to 8 bits, since its floats would pass data.max_unpacked_gb")
        lazy = replace(lazy, scale=replace(scale, as_floats=False))

    def decode_all() -> Images:
        log.info("Decoding %d images, once", len(images))
        return lazy[np.arange(len(images))]

    return cached_array(lazy.cache_key, decode_all)
