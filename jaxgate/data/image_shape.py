"""Chooses the one shape that a source's images are brought to."""

import numpy as np

from jaxgate._io.cache import cached_array
from jaxgate.config import DataConfig
from jaxgate.data import images as pictures
from jaxgate.data import notes
from jaxgate.data.decoding import PixelScale
from jaxgate.data.deep_images import read_content
from jaxgate.data.images import Shape
from jaxgate.data.source import Encoded, Images

_LARGEST_KEPT_SIDE = 512
_DEFAULT_SIDE = 224
_SHAPES_SAMPLED_FOR_STREAMING = 256


def _read_shape(images: Encoded, row: int, scale: PixelScale) -> Shape:
    if scale.value_range and (deep := read_content(images.read(row), images.name(row)).deep):
        return deep.shape
    return pictures.read_shape(images.read(row), images.name(row))


def _shape_from_headers(images: Encoded, scale: PixelScale, config: DataConfig) -> Shape:
    stride = max(1, len(images) // _SHAPES_SAMPLED_FOR_STREAMING) if config.stream else 1

    def read_shapes() -> np.ndarray:
        rows = range(0, len(images), stride)
        return np.array([_read_shape(images, row, scale) for row in rows])

    shapes = cached_array(["shapes", images.signature, stride], read_shapes)
    height, width, channels = map(int, shapes.max(axis=0))
    sizes = shapes[:, :2]
    all_one_size = (sizes == (height, width)).all()
    if all_one_size and max(height, width) <= _LARGEST_KEPT_SIDE:
        return height, width, channels

    typical_short_side = int(np.median(sizes.min(axis=1)))
    side = min(typical_short_side, _DEFAULT_SIDE)
    if not config.image_size:
        notes.guess(f"Resizing images to {side}x{side}; data.image_size chooses another size")
    return side, side, channels


def choose_shape(images: Images | Encoded, scale: PixelScale, config: DataConfig) -> Shape:
    """Chooses the one shape that all images are brought to.

    Args:
      images: The training images.
      scale: How their values become pixels.
      config: The data settings. `image_size` and `channels` decide, where they are set.

    Returns:
      The images' own shape. For image files that are large or differ in size, it is a square of their
      typical size.
    """
    if isinstance(images, np.ndarray):
        height, width, channels = images.shape[1:]
    elif config.image_size and config.channels:
        return config.image_size, config.image_size, config.channels
    else:
        height, width, channels = _shape_from_headers(images, scale, config)
    return config.image_size or height, config.image_size or width, config.channels or channels
