"""Arrays in an .npz file, and scikit-learn's digits."""

import zipfile
from pathlib import Path

import numpy as np

from jaxgate.data.source import SPLIT_NAMES, Part, Source, check_size
from jaxgate.errors import InputError

_CHANNEL_COUNTS = (1, 3, 4)


def read_digits() -> Source:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)
    return Source({"train": Part(pixels[..., None], digits.target)})


def to_nhwc(images: np.ndarray, layout: str | None, name: str) -> np.ndarray:
    if images.dtype.kind not in "buif" or images.ndim not in (3, 4) or 0 in images.shape:
        raise InputError(
            f"{name} must be numbers of shape (N, H, W), (N, H, W, C) or (N, C, H, W); "
            f"got {images.dtype} of shape {images.shape}"
        )
    if images.ndim == 3:
        return images[..., None]
    if layout is None:
        first, last = (images.shape[axis] in _CHANNEL_COUNTS for axis in (1, 3))
        if first == last:
            raise InputError(
                f"{name} has shape {images.shape}, where {'both' if first else 'neither'} of axes 1 and 3 "
                "could be the channels; set data.layout to NHWC or NCHW"
            )
        layout = "NCHW" if first else "NHWC"
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1)) if layout == "NCHW" else images


def full_scale(images: np.ndarray) -> float:
    """The value that means white: 1, 255 or 65535. Standardised data gets 1, and so stays as it is."""
    if images.dtype == np.uint8:
        return 255
    low, high = images.min(), images.max()
    if low < 0 or high <= 1 or high > 65535:
        return 1
    return 255 if high <= 255 else 65535


def to_unit_or_bytes(images: np.ndarray, scale: float, name: str) -> np.ndarray:
    """uint8 where that loses nothing, and otherwise float32 divided by `scale`."""
    if images.dtype == np.uint8 and scale == 255:
        return images
    unit = images.astype(np.float32) / np.float32(scale)
    if not np.isfinite(unit).all():
        raise InputError(
            f"{name} holds NaN or infinity, first in image {np.argwhere(~np.isfinite(unit))[0, 0]}"
        )
    pixels = np.rint(unit * 255).clip(0, 255)
    return pixels.astype(np.uint8) if np.abs(unit * 255 - pixels).max() < 1e-3 else unit


def _labels(labels: np.ndarray, name: str) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind in "buif":
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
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
    """Replaces labels that are names by their place among the training split's sorted names."""
    known = (parts.get("train") or next(iter(parts.values()))).labels
    if known.dtype.kind != "U":
        return Source(parts)
    names = np.unique(known)
    for split, part in parts.items():
        if strangers := set(part.labels.tolist()) - set(names.tolist()):
            raise InputError(f"{where}: {split} has the class {min(strangers)!r}, which training lacks")
    indexed = {split: Part(p.images, np.searchsorted(names, p.labels)) for split, p in parts.items()}
    return Source(indexed, tuple(names.tolist()))


def load_npz(path: Path, limit: float) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as zipped:
            check_size(path, sum(entry.file_size for entry in zipped.infolist()), limit)
        with np.load(path, allow_pickle=False) as file:
            return {key: file[key] for key in file.files}
    except InputError:
        raise
    except Exception as error:
        cause = (
            "it holds Python objects, which are never unpickled" if "allow_pickle" in str(error) else error
        )
        raise InputError(f"cannot read {path} as .npz: {cause}") from error


def read_npz(path: Path, layout: str | None, limit: float) -> Source:
    arrays = {key.lower(): value for key, value in load_npz(path, limit).items()}
    parts, scale = {}, None
    for suffix, split in SPLIT_NAMES.items():
        x, y = f"x_{suffix}", f"y_{suffix}"
        if (x in arrays) != (y in arrays):
            raise InputError(f"{path} has {x if x in arrays else y} but no {y if x in arrays else x}")
        if x in arrays:
            images = to_nhwc(arrays[x], layout, f"{x} in {path}")
            if images.dtype != np.uint8:
                scale = scale or full_scale(images)
                if (full_scale(images) > scale and images.max() > 8 * scale) or images.max() <= 1 < scale:
                    raise InputError(
                        f"{x} in {path} reaches {images.max():g}: not the training images' scale"
                    )
            pixels = images if images.dtype == np.uint8 else to_unit_or_bytes(images, scale or 1, x)
            parts[split] = Part(pixels, _labels(arrays[y], f"{y} in {path}"))
    if not parts:
        raise InputError(f"{path} must hold x_train, y_train, x_test and y_test; it has {', '.join(arrays)}")
    return numbered(parts, path)
