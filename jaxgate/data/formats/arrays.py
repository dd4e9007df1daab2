"""Arrays in an .npz file, and scikit-learn's digits."""

import zipfile
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from jaxgate.data.source import SPLIT_NAMES, Images, Part, Source, check_size, main_part_name
from jaxgate.errors import InputError

_CHANNEL_COUNTS = (1, 3, 4)
_NUMBER_KINDS = "buif"  # NumPy's codes for bool, unsigned, signed and float


def read_digits() -> Source:
    """Reads the handwritten digits that come with scikit-learn.

    Returns:
      One training split of 1,797 grey images, each 8x8.
    """
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return Source({"train": Part(pixels[..., None], digits.target)})


def _guess_layout(shape: tuple[int, ...], name: str) -> str:
    channels_first = shape[1] in _CHANNEL_COUNTS
    channels_last = shape[3] in _CHANNEL_COUNTS
    if channels_first == channels_last:
        how_many = "both" if channels_first else "neither"
        raise InputError(
            f"{name} has shape {shape}, where {how_many} of axes 1 and 3 "
            "could be the channels; set data.layout to NHWC or NCHW"
        )
    return "NCHW" if channels_first else "NHWC"


def to_nhwc(
    images: Shaped[np.ndarray, "count ..."], layout: str | None, name: str
) -> Shaped[np.ndarray, "count height width channels"]:
    """Puts the channels of some images last.

    Args:
      images: Numbers of shape (N, H, W), (N, H, W, C) or (N, C, H, W).
      layout: "NHWC" or "NCHW", or None to tell from the shape.
      name: What error messages call the array.

    Returns:
      The same values, of shape (N, H, W, C).

    Raises:
      InputError: The array does not hold images, or its shape does not show where the channels are.
    """
    if images.dtype.kind not in _NUMBER_KINDS or images.ndim not in (3, 4) or 0 in images.shape:
        raise InputError(
            f"{name} must be numbers of shape (N, H, W), (N, H, W, C) or (N, C, H, W); "
            f"got {images.dtype} of shape {images.shape}"
        )
    if images.ndim == 3:
        return images[..., None]
    if layout is None:
        layout = _guess_layout(images.shape, name)
    if layout == "NCHW":
        return np.ascontiguousarray(images.transpose(0, 2, 3, 1))
    return images


def full_scale(images: Shaped[np.ndarray, "count height width channels"]) -> float:
    """Guesses the value that means white.

    Args:
      images: Images of any numeric type.

    Returns:
      1, 255 or 65535. Standardised data gets 1, and so stays as it is.
    """
    if images.dtype == np.uint8:
        return 255
    low, high = images.min(), images.max()
    if low < 0 or high <= 1 or high > 65535:
        return 1
    return 255 if high <= 255 else 65535


def to_unit_or_bytes(
    images: Shaped[np.ndarray, "count height width channels"], scale: float, name: str
) -> Images:
    """Converts images to one of the two types that the trainer takes.

    Args:
      images: Images of any numeric type.
      scale: The value that means white.
      name: What error messages call the array.

    Returns:
      The images as uint8 where that loses nothing, and otherwise as float32 divided by `scale`.

    Raises:
      InputError: An image holds NaN or infinity.
    """
    if images.dtype == np.uint8 and scale == 255:
        return images
    unit = images.astype(np.float32) / np.float32(scale)
    if not np.isfinite(unit).all():
        first_bad = np.argwhere(~np.isfinite(unit))[0, 0]
        raise InputError(f"{name} holds NaN or infinity, first in image {first_bad}")
    pixels = np.rint(unit * 255).clip(0, 255)
    rounding_error = np.abs(unit * 255 - pixels).max()
    return pixels.astype(np.uint8) if rounding_error < 1e-3 else unit


def _labels(labels: Shaped[np.ndarray, "count ..."], name: str) -> Shaped[np.ndarray, " count"]:
    """One class number or class name for each image."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind in _NUMBER_KINDS:
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
        if not one_hot:
            raise InputError(
                f"{name} has rows that are not one-hot: soft or multiple labels name no one class"
            )
        return labels.argmax(1)
    if labels.ndim != 1:
        raise InputError(f"{name} must have shape (N,), (N, 1) or (N, classes); got {labels.shape}")
    if labels.dtype.kind in "SU":
        return labels.astype(str)
    if not np.isfinite(labels).all() or (labels != np.rint(labels)).any():
        raise InputError(f"{name} must hold whole numbers or class names")
    return labels.astype(np.int64)


def numbered(parts: dict[str, Part], where: Path) -> Source:
    """Replaces labels that are names by their place among the training split's sorted names.

    Args:
      parts: The splits, by name. Their labels are numbers or names.
      where: The path to name in error messages.

    Returns:
      A source whose labels are numbers. It has class names if the labels were names.

    Raises:
      InputError: A split has a class that the training split lacks.
    """
    known = parts[main_part_name(parts)].labels
    if known.dtype.kind != "U":
        return Source(parts)
    names = np.unique(known)
    indexed = {}
    for split, part in parts.items():
        if strangers := set(part.labels.tolist()) - set(names.tolist()):
            raise InputError(f"{where}: {split} has the class {min(strangers)!r}, which training lacks")
        indexed[split] = Part(part.images, np.searchsorted(names, part.labels))
    return Source(indexed, tuple(names.tolist()))


def load_npz(path: Path, limit: float) -> dict[str, np.ndarray]:
    """Reads all the arrays in an .npz file, without unpickling anything.

    Args:
      path: The file.
      limit: The most bytes that the data may unpack to.

    Returns:
      The arrays, by name.

    Raises:
      InputError: The file is damaged, too large, or holds Python objects.
    """
    try:
        with zipfile.ZipFile(path) as zipped:
            check_size(path, sum(entry.file_size for entry in zipped.infolist()), limit)
        with np.load(path, allow_pickle=False) as file:
            return {key: file[key] for key in file.files}
    except InputError:
        raise
    except Exception as error:
        cause = str(error)
        if "allow_pickle" in cause:
            cause = "it holds Python objects, which are never unpickled"
        raise InputError(f"cannot read {path} as .npz: {cause}") from error


def _check_scale(images: Shaped[np.ndarray, "count height width channels"], scale: float, name: str) -> None:
    brightest = images.max()
    too_bright = full_scale(images) > scale and brightest > 8 * scale
    too_dark = brightest <= 1 < scale
    if too_bright or too_dark:
        raise InputError(f"{name} reaches {brightest:g}: not the training images' scale")


def read_npz(path: Path, layout: str | None, limit: float) -> Source:
    """Reads an .npz file with pairs of arrays such as `x_train` and `y_train`.

    Args:
      path: The file.
      layout: "NHWC" or "NCHW", or None to tell from the images' shape.
      limit: The most bytes that the data may unpack to.

    Returns:
      One split for each pair of arrays.

    Raises:
      InputError: The file cannot be read, or its arrays are not images and labels on one scale.
    """
    arrays = {key.lower(): value for key, value in load_npz(path, limit).items()}
    parts = {}
    scale = None  # the first split that is not uint8 sets it for the others
    for suffix, split in SPLIT_NAMES.items():
        x, y = f"x_{suffix}", f"y_{suffix}"
        if x not in arrays and y not in arrays:
            continue
        if y not in arrays:
            raise InputError(f"{path} has {x} but no {y}")
        if x not in arrays:
            raise InputError(f"{path} has {y} but no {x}")
        images = to_nhwc(arrays[x], layout, f"{x} in {path}")
        if images.dtype != np.uint8:
            scale = scale or full_scale(images)
            _check_scale(images, scale, f"{x} in {path}")
            images = to_unit_or_bytes(images, scale, x)
        parts[split] = Part(images, _labels(arrays[y], f"{y} in {path}"))
    if not parts:
        raise InputError(f"{path} must hold x_train, y_train, x_test and y_test; it has {', '.join(arrays)}")
    return numbered(parts, path)
