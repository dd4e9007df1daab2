"""Decodes any ordinary image file to 8-bit grey or RGB pixels of one size."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from jaxgate.errors import InputError

MAX_PIXELS = 100_000_000
SUFFIXES = frozenset(
    (
        ".png",
        ".jpg",
        ".jpeg",
        ".jfif",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".avif",
        ".ppm",
        ".pgm",
        ".pbm",
    )
)
# Named, because Pillow would otherwise hand a file that holds PostScript to Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_EXIF_ORIENTATION = 0x0112

Shape = tuple[int, int, int]

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides


@contextmanager
def _opened(file: Path | IO[bytes], name: str) -> Iterator[Image.Image]:
    too_large = f"the image {name} is larger than the limit of {MAX_PIXELS:,} pixels"
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    except Exception as error:  # Pillow's decoders raise a dozen types
        raise InputError(f"cannot read the image {name}: {error}") from error


def _is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L"


def read_shape(file: Path | IO[bytes], name: str) -> Shape:
    """Height, width and channels, from the header."""
    with _opened(file, name) as image:
        width, height = image.size
        # Asking a PNG for EXIF decodes all of it, and a square is the same turned.
        turned = width != height and image.format != "TIFF" and image.getexif().get(_EXIF_ORIENTATION, 1) > 4
        return (*((width, height) if turned else (height, width)), 1 if _is_grey(image) else 3)


def decode(file: Path | IO[bytes], name: str, channels: int) -> Image.Image:
    """The upright image. Transparent pixels become white."""
    with _opened(file, name) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I") or image.mode == "F":
            # Pillow's own conversion clips these at 255.
            values = np.asarray(image, np.float64)
            scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
            image = Image.fromarray(np.rint(values * scale).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")


def to_pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image).reshape(image.height, image.width, -1)


def fit(image: Image.Image, shape: Shape, crop_fraction: float = 1.0) -> np.ndarray:
    """The central `crop_fraction` of the image, cut to the target's proportions and resized."""
    size = (shape[1], shape[0])
    if image.size != size:
        image = ImageOps.fit(image, size, Image.Resampling.BICUBIC, bleed=(1 - crop_fraction) / 2)
    return to_pixels(image)


def random_resized_crop(image: Image.Image, shape: Shape, random: np.random.RandomState) -> np.ndarray:
    """The ImageNet crop: 8% to 100% of the area, with sides between 3:4 and 4:3."""
    for _ in range(10):
        area = image.width * image.height * random.uniform(0.08, 1)
        ratio = np.exp(random.uniform(np.log(3 / 4), np.log(4 / 3)))
        width, height = round(np.sqrt(area * ratio)), round(np.sqrt(area / ratio))
        if 0 < width <= image.width and 0 < height <= image.height:
            left, top = random.randint(image.width - width + 1), random.randint(image.height - height + 1)
            box = (left, top, left + width, top + height)
            return to_pixels(image.resize((shape[1], shape[0]), Image.Resampling.BICUBIC, box))
    return fit(image, shape)
