"""Brings a source's images to one shape: all at once into the cache, or lazily for streaming."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from PIL import Image

from jaxgate.config import DataConfig
from jaxgate.data import images as pictures
from jaxgate.data.cache import cached_array
from jaxgate.data.images import Shape
from jaxgate.data.source import Encoded, check_size
from jaxgate.errors import InputError

_LARGEST_KEPT_SIDE = 512
_DEFAULT_SIDE = 224

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LazyImages:
    """Indexes like a uint8 array, and decodes only the rows asked for."""

    encoded: Encoded
    image_shape: Shape
    crop_fraction: float

    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.encoded), *self.image_shape)

    def decode(self, row: int) -> Image.Image:
        return pictures.decode(self.encoded.read(row), self.encoded.name(row), self.image_shape[2])

    def fitted(self, row: int) -> np.ndarray:
        return pictures.fit(self.decode(row), self.image_shape, self.crop_fraction)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(rows), *self.image_shape), np.uint8)

        def fill(index: int) -> None:
            pixels[index] = self.fitted(int(rows[index]))

        if self.image_shape[0] <= 64:  # threads cost more than they save on thumbnails
            list(map(fill, range(len(rows))))
        else:
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(fill, range(len(rows))))
        return pixels


def choose_shape(images: np.ndarray | Encoded, config: DataConfig) -> Shape:
    """The images' own shape if they share a modest one, and otherwise a square of their typical size."""
    if isinstance(images, np.ndarray):
        height, width, channels = images.shape[1:]
    elif config.image_size and config.channels:
        return config.image_size, config.image_size, config.channels
    else:
        rows = range(0, len(images), max(1, len(images) // 256) if config.stream else 1)
        shapes = cached_array(
            ["shapes", images.signature, rows.step],
            lambda: np.array([pictures.read_shape(images.read(row), images.name(row)) for row in rows]),
        )
        height, width, channels = map(int, shapes.max(0))
        if (shapes[:, :2] != (height, width)).any() or max(height, width) > _LARGEST_KEPT_SIDE:
            height = width = min(int(np.median(shapes[:, :2].min(1))), _DEFAULT_SIDE)
            if not config.image_size:
                log.info("Resizing images to %dx%d; data.image_size chooses another size", height, width)
    return config.image_size or height, config.image_size or width, config.channels or channels


def reshape_arrays(images: np.ndarray, shape: Shape, crop_fraction: float) -> np.ndarray:
    if images.shape[1:] == shape:
        return images
    if images.dtype != np.uint8 or images.shape[-1] not in (1, 3):
        raise InputError(
            f"cannot turn {images.dtype} images of shape {images.shape[1:]} into {shape}: "
            "only 8-bit grey or RGB images are resized"
        )
    mode, plain = "L" if shape[2] == 1 else "RGB", images[..., 0] if images.shape[-1] == 1 else images
    return np.stack([pictures.fit(Image.fromarray(one).convert(mode), shape, crop_fraction) for one in plain])


def to_shape(images: np.ndarray | Encoded, shape: Shape, config: DataConfig) -> np.ndarray | LazyImages:
    if isinstance(images, np.ndarray) and images.shape[1:] == shape:
        return images
    if isinstance(images, Encoded) and config.stream:
        return LazyImages(images, shape, config.crop_fraction)
    check_size(config.source, len(images) * np.prod(shape, dtype=float), config.max_unpacked_gb * 1e9)
    if isinstance(images, np.ndarray):
        key = [
            sha256(np.ascontiguousarray(images).data).hexdigest(),
            images.shape,
            shape,
            config.crop_fraction,
        ]
        return cached_array(key, lambda: reshape_arrays(images, shape, config.crop_fraction))

    def decode_all() -> np.ndarray:
        log.info("Decoding %d images, once", len(images))
        return LazyImages(images, shape, config.crop_fraction)[np.arange(len(images))]

    return cached_array([images.signature, shape, config.crop_fraction], decode_all)
