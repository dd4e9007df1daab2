"""Brings a source's images to one shape: all at once into the cache, or lazily for streaming."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from hashlib import sha256

import numpy as np

from jaxgate._io.cache import cached_array
from jaxgate.config import DataConfig
from jaxgate.config.values import Interpolation
from jaxgate.data import images as pictures
from jaxgate.data import notes
from jaxgate.data.array_scale import to_unit_or_bytes
from jaxgate.data.deep_images import read_content
from jaxgate.data.images import Shape
from jaxgate.data.planes import Picture, Pixels, Planes, from_pixels, to_pixels
from jaxgate.data.source import Encoded, Images, Indices, ValueRange, check_size
from jaxgate.errors import InputError

_THUMBNAIL_SIDE = 64

log = logging.getLogger(__name__)


def _empty_images(count: int, shape: Shape, dtype: np.dtype) -> Images:
    try:
        return np.empty((count, *shape), dtype)
    except MemoryError:
        raise InputError(
            f"{notes.counted(count)} of {shape[0]}x{shape[1]} do not fit in the memory that is left here; "
            "lower data.image_size, or set data.stream=true for image files"
        ) from None


@dataclass(frozen=True)
class PixelScale:
    """How stored values become pixels. 8-bit images always run from 0 to 255.

    Attributes:
      value_range: Black and white in all other images. Without it, a deep file is scaled by its type.
      as_floats: Whether image files are kept as float32, so that nothing is rounded or clipped.
      standardised: Whether the values are no pixels at all, and are kept as they are.
      is_deep: Whether any of the images is not 8-bit.
    """

    value_range: ValueRange | None = None
    as_floats: bool = False
    standardised: bool = False
    is_deep: bool = False


@dataclass(frozen=True)
class LazyImages:
    """Images that index like an array, and are decoded only when asked for.

    Attributes:
      encoded: The image files.
      image_shape: The shape that each image is brought to.
      crop_fraction: The share of each side that is kept when an image is resized.
      interpolation: The filter that resizes an image.
      scale: How their values become pixels.
    """

    encoded: Encoded
    image_shape: Shape
    crop_fraction: float
    interpolation: Interpolation = "bicubic"
    scale: PixelScale = PixelScale()

    @property
    def dtype(self) -> np.dtype:
        """The type of the decoded pixels."""
        return np.dtype(np.float32 if self.scale.as_floats else np.uint8)

    @property
    def cache_key(self) -> list[object]:
        """All that the decoded pixels depend on."""
        resizing = [self.image_shape, self.crop_fraction, self.interpolation]
        return [self.encoded.signature, *resizing, self.scale.value_range, self.scale.as_floats]

    @property
    def shape(self) -> tuple[int, ...]:
        """The count, height, width and channels, as an array would give them."""
        return (len(self.encoded), *self.image_shape)

    def decode(self, row: int) -> Picture:
        """Decodes one image.

        Args:
          row: The image's position.

        Returns:
          The image at its own size, with the channels of `image_shape`.
        """
        name, channels, scale = self.encoded.name(row), self.image_shape[2], self.scale
        if scale.value_range and (deep := read_content(self.encoded.read(row), name).deep):
            planes = deep.planes(*scale.value_range).with_channels(channels)
            return planes if scale.as_floats else planes.to_eight_bits()
        image = pictures.decode(self.encoded.read(row), name, channels)
        return Planes.of(to_pixels(image) / np.float32(255)) if scale.as_floats else image

    def fitted(self, row: int) -> Pixels:
        """Decodes one image, and crops and resizes it.

        Args:
          row: The image's position.

        Returns:
          Pixels of shape `image_shape`.
        """
        return pictures.fit(self.decode(row), self.image_shape, self.crop_fraction, self.interpolation)

    def __getitem__(self, rows: Indices) -> Images:
        pixels = _empty_images(len(rows), self.image_shape, self.dtype)

        def fill(index: int) -> None:
            pixels[index] = self.fitted(int(rows[index]))

        if self.image_shape[0] <= _THUMBNAIL_SIDE:  # threads cost more than they save on thumbnails
            for index in range(len(rows)):
                fill(index)
        else:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(fill, range(len(rows))))  # reading the results raises a thread's error
        return pixels


def reshape_arrays(
    images: Images, shape: Shape, crop_fraction: float, interpolation: Interpolation
) -> Images:
    """Crops and resizes decoded images, and converts them between grey and RGB.

    Args:
      images: The images.
      shape: The target shape.
      crop_fraction: The share of each side to keep.
      interpolation: The filter that resizes them.

    Returns:
      Images of that shape. If they already had it, they are the same array.

    Raises:
      InputError: The images need a change, and are not grey or RGB.
    """
    if images.shape[1:] == shape:
        return images
    if not {images.shape[-1], shape[2]} <= {1, 3}:
        raise InputError(
            f"cannot turn {images.dtype} images of shape {images.shape[1:]} into {shape}: "
            "only grey or RGB images are resized"
        )
    reshaped = _empty_images(len(images), shape, images.dtype)
    for row, pixels in enumerate(images):
        reshaped[row] = pictures.fit(from_pixels(pixels, shape[2]), shape, crop_fraction, interpolation)
    return reshaped


def _reshape_once(images: Images, shape: Shape, crop_fraction: float, interpolation: Interpolation) -> Images:
    content = sha256(np.ascontiguousarray(images).data).hexdigest()
    key = [content, images.shape, shape, crop_fraction, interpolation]
    return cached_array(key, lambda: reshape_arrays(images, shape, crop_fraction, interpolation))


def _decode_once(images: LazyImages) -> Images:
    def decode_all() -> Images:
        log.info("Decoding %d images, once", len(images.encoded))
        return images[np.arange(len(images.encoded))]

    return cached_array(images.cache_key, decode_all)


def to_shape(
    images: Images | Encoded, shape: Shape, scale: PixelScale, config: DataConfig
) -> Images | LazyImages:
    """Brings images to one shape and scale, and keeps the result in the cache.

    Args:
      images: The images of one split.
      shape: The target shape.
      scale: How their values become pixels.
      config: The data settings, for `stream`, the way of resizing, and the size limit.

    Returns:
      An array of the images. Image files that are to be streamed stay undecoded, as `LazyImages`.

    Raises:
      InputError: The result would be over the size limit, or an image cannot be read or resized.
    """
    values, limit = len(images) * np.prod(shape, dtype=float), config.max_unpacked_gb * 1e9
    if isinstance(images, np.ndarray):
        if scale.value_range and images.dtype != np.uint8:
            images = to_unit_or_bytes(images, scale.value_range, config.source)
        if images.shape[1:] == shape:
            return images
        check_size(config.source, values * images.itemsize, limit)
        return _reshape_once(images, shape, config.crop_fraction, config.interpolation)

    lazy = LazyImages(images, shape, config.crop_fraction, config.interpolation, scale)
    if config.stream:
        return lazy
    check_size(config.source, values, limit)
    if values * lazy.dtype.itemsize > limit:
        notes.warn(f"{config.source} is rounded to 8 bits, since its floats would pass data.max_unpacked_gb")
        lazy = replace(lazy, scale=replace(scale, as_floats=False))
    return _decode_once(lazy)
