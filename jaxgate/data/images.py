"""One image: reading its file, and cropping and resizing it.

Pillow reads ordinary files. A *deep* image has pixels of any other type than unsigned bytes. Pillow keeps
only the high byte of 16-bit colour and cannot open most float TIFFs, so imagecodecs and tifffile read those.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Shaped
from PIL import ExifTags, Image, ImageOps

from jaxgate.config.values import Interpolation
from jaxgate.data.source import ImageFile
from jaxgate.errors import InputError

Shape = tuple[int, int, int]  # height, width, channels
Pixels: TypeAlias = Shaped[np.ndarray, "height width channels"]
"""One image: uint8, or float32 from 0 for black to 1 for white."""

MAX_PIXELS = 100_000_000
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # the shares of red, green and blue in grey
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm"}
# Named, because Pillow would otherwise hand a file that holds PostScript to Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_ORIENTATION = ExifTags.Base.Orientation
_PNG_DEPTH_AT = 24
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # TIFF's photometric interpretations
_ALPHA_SAMPLES = (1, 2)

# tifffile complains of GDAL's own spelling of the lowest float, each time that it opens such a file.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


@dataclass(frozen=True)
class Planes:
    """An image of floats. Pillow has no such mode for colour, so each channel is an image of its own."""

    channels: tuple[Image.Image, ...]

    @classmethod
    def of(cls, values: Float[np.ndarray, "height width channels"]) -> "Planes":
        """The image that has these values."""
        return cls(tuple(Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(values, -1, 0)))

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height, as Pillow gives them."""
        return self.channels[0].size

    def map(self, change: Callable[[Image.Image], Image.Image]) -> "Planes":
        """Makes the same change to each channel."""
        return Planes(tuple(map(change, self.channels)))

    def with_channels(self, count: int) -> "Planes":
        """Converts between grey and RGB, with Pillow's weights."""
        if count == len(self.channels):
            return self
        return Planes(self.channels * 3) if count == 3 else Planes.of(to_pixels(self) @ LUMA[:, None])

    def to_eight_bits(self) -> "Picture":
        """Rounds a grey or RGB image to bytes. What lies outside 0 to 1 is clipped."""
        pixels = np.rint(to_pixels(self) * 255).clip(0, 255).astype(np.uint8)
        return from_pixels(pixels, len(self.channels))


Picture: TypeAlias = Image.Image | Planes
"""A decoded image at its own size."""


def to_pixels(image: Picture) -> Pixels:
    """Converts an image to an array."""
    if isinstance(image, Planes):
        return np.stack([np.asarray(channel) for channel in image.channels], -1)
    return np.asarray(image).reshape(image.height, image.width, -1)


def from_pixels(pixels: Pixels, channels: int) -> Picture:
    """Converts a grey or RGB array to an image with 1 or 3 channels."""
    if pixels.dtype != np.uint8:
        return Planes.of(pixels).with_channels(channels)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)  # grey has no channel axis
    return image.convert("L" if channels == 1 else "RGB")


def _too_large(name: str) -> InputError:
    return InputError(f"the image {name} is larger than the limit of {MAX_PIXELS:,} pixels")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(name) from None
    except Exception as error:  # the decoders raise a dozen types
        raise InputError(f"cannot read the image {name}: {error}") from error


@contextmanager
def _opened(file: ImageFile, name: str) -> Iterator[Image.Image]:
    # Pillow warns from 89 million pixels, under the limit here. Appended, so a program's own filter wins.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning, append=True)
    with _reading(name), Image.open(file, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise _too_large(name)
        yield image


def is_image(file: str) -> bool:
    """Whether a file begins as an image does, whatever its name."""
    try:
        with _opened(file, file):
            return True
    except InputError:
        return False


def read_shape(file: ImageFile, name: str) -> Shape:
    """The shape of the upright image, from its header. It has 1 channel if it is grey, and 3 if not."""
    with _opened(file, name) as image:
        width, height = image.size
        # Asking a PNG for EXIF decodes all of it, so squares are not asked. A TIFF's size is already upright.
        if width != height and image.format != "TIFF" and image.getexif().get(_ORIENTATION, 1) > 4:
            width, height = height, width
        return height, width, 1 if Image.getmodebase(image.mode) == "L" else 3


def decode(file: ImageFile, name: str, channels: int) -> Image.Image:
    """The upright image in 8-bit grey or RGB. Transparent pixels become white."""
    with _opened(file, name) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):  # scaled by their type, where Pillow would clip them at 255
            values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
            scale = 1 / 257 if image.mode != "F" else 255 if values.max() <= 1 else 1
            image = Image.fromarray(np.rint(values * scale).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")


def is_missing(values: Shaped[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape"]:
    """Finds NaN, infinity, and the largest floats, which maps use to mark that there is no data."""
    return ~(np.abs(values.astype(np.float64)) < 1e38)


@dataclass(frozen=True)
class DeepImage:
    """A grey or RGB image with the values that its file holds."""

    values: Shaped[np.ndarray, "height width channels"]
    opacity: Float[np.ndarray, "height width 1"] | None = None
    orientation: int = 1  # as in EXIF, where 1 is upright

    @property
    def shape(self) -> Shape:
        height, width, channels = self.values.shape
        return (width, height, channels) if 4 < self.orientation <= 8 else (height, width, channels)

    def planes(self, black: float, white: float) -> Planes:
        """The upright image, from 0 for `black` to 1 for `white`. Nothing is clipped."""
        values = np.where(is_missing(self.values), black, self.values.astype(np.float64))
        unit = (values - black) / (white - black)
        if self.opacity is not None:
            unit = self.opacity * unit + (1 - self.opacity)  # on white, as in 8-bit images
        return Planes.of(unit).map(self._upright)

    def _upright(self, plane: Image.Image) -> Image.Image:
        plane.getexif()[_ORIENTATION] = self.orientation
        return ImageOps.exif_transpose(plane)


def _from_bands(bands: np.ndarray, has_alpha: bool, orientation: int) -> DeepImage:
    opacity = None
    if has_alpha:
        opaque = 1 if bands.dtype.kind == "f" else np.iinfo(bands.dtype).max
        bands, opacity = bands[..., :-1], (bands[..., -1:] / opaque).clip(0, 1)
    return DeepImage(bands[..., : 3 if bands.shape[-1] >= 3 else 1], opacity, orientation)


def _read_tiff(file: IO[bytes], name: str) -> tuple[DeepImage | None, bool]:
    import tifffile  # slow to import

    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        has_pages = any(not other.aspage().is_reduced for other in tiff.pages[1:4])  # not thumbnails
        has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA_SAMPLES
        colours = page.samplesperpixel - has_alpha
        if page.dtype == np.uint8:  # Pillow cannot read several grey bands, as satellite images have
            is_deep = page.photometric == _BLACK_IS_ZERO and colours > 1
        else:
            is_number = page.dtype is not None and page.dtype.kind in "uif"
            is_deep = is_number and page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        if not is_deep:
            return None, has_pages or (page.photometric == _RGB and colours > 3)
        if page.imagewidth * page.imagelength > MAX_PIXELS or page.size > 4 * MAX_PIXELS:
            raise _too_large(name)

        # The axes are separate bands, depth, height, width and interleaved bands.
        stored = page.asarray().reshape(page.shaped)[:, 0]
        bands = np.moveaxis(stored, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        if page.photometric == _WHITE_IS_ZERO and bands.dtype.kind == "u":
            bands = (2**page.bitspersample - 1) - bands
        deep = _from_bands(bands, has_alpha, int(page.tags.valueof(_ORIENTATION, 1)))
        # A map may declare a value, such as -9999, to mean that there is no data. Without that tag it is 0.
        if page.nodata and (has_no_data := deep.values == page.nodata).any():
            deep = replace(deep, values=np.where(has_no_data, np.nan, deep.values))
        return deep, has_pages or page.imagedepth > 1 or colours > deep.values.shape[-1]


def read_deep(file: ImageFile, name: str) -> tuple[DeepImage | None, bool]:
    """A file's first picture if that is deep, and whether it has more pages, frames or bands than are used.

    Of an ordinary PNG or JPEG, only the first bytes are read.
    """
    with _reading(name), open(file, "rb") if isinstance(file, str | Path) else nullcontext(file) as stream:
        start = stream.read(_PNG_DEPTH_AT + 1)
        stream.seek(0)
        if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
            return _read_tiff(stream, name)
        if start.startswith(b"\x89PNG") and start[_PNG_DEPTH_AT:] == bytes([16]):
            import imagecodecs  # slow to import

            with _opened(stream, name) as image:  # which checks the size
                orientation = image.getexif().get(_ORIENTATION, 1)
                stream.seek(0)
                bands = np.atleast_3d(imagecodecs.png_decode(stream.read()))
            return _from_bands(bands, bands.shape[-1] in (2, 4), orientation), False
        if start.startswith((b"P2", b"P5", b"Pf", b"GIF")):  # a grey PPM may be deep, and a GIF animated
            with _opened(stream, name) as image:
                deep = (
                    DeepImage(np.atleast_3d(np.array(image))) if image.mode.startswith(("I", "F")) else None
                )
                return deep, getattr(image, "is_animated", False)
        return None, False


def _changed(image: Picture, change: Callable[[Image.Image], Image.Image]) -> Pixels:
    return to_pixels(image.map(change) if isinstance(image, Planes) else change(image))


class Resizing(NamedTuple):
    """The `data.*` settings that bring an image to another size."""

    crop_fraction: float = 1.0
    interpolation: Interpolation = "bicubic"
    stretch: bool = False

    @classmethod
    def of(cls, settings: object) -> "Resizing":
        return cls(*attrgetter(*cls._fields)(settings))


_WHOLE_CENTRE = Resizing()


def fit(image: Picture, shape: Shape, resizing: Resizing = _WHOLE_CENTRE) -> Pixels:
    """Cuts out the centre, and resizes it to `shape`. An image of that size is kept whole."""
    size, method = (shape[1], shape[0]), Image.Resampling[resizing.interpolation.upper()]
    if image.size == size:
        return to_pixels(image)
    (width, height), edge = image.size, (1 - resizing.crop_fraction) / 2
    if resizing.stretch:
        box = (edge * width, edge * height, (1 - edge) * width, (1 - edge) * height)
        return _changed(image, lambda plane: plane.resize(size, method, box))
    return _changed(image, lambda plane: ImageOps.fit(plane, size, method, bleed=edge))


def random_resized_crop(
    image: Picture, shape: Shape, random: np.random.RandomState, interpolation: Interpolation = "bicubic"
) -> Pixels:
    """ImageNet's crop: 8% to 100% of the area, with sides from 3:4 to 4:3. After ten misses, the centre."""
    full_width, full_height = image.size
    for _ in range(10):
        area = full_width * full_height * random.uniform(0.08, 1)
        ratio = np.exp(random.uniform(np.log(3 / 4), np.log(4 / 3)))
        width, height = round(np.sqrt(area * ratio)), round(np.sqrt(area / ratio))
        if 0 < width <= full_width and 0 < height <= full_height:
            break
    else:
        return fit(image, shape, Resizing(interpolation=interpolation))
    left, top = random.randint(full_width - width + 1), random.randint(full_height - height + 1)
    box, method = (left, top, left + width, top + height), Image.Resampling[interpolation.upper()]
    return _changed(image, lambda plane: plane.resize((shape[1], shape[0]), method, box))
