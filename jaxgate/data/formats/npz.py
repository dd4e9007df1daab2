"""Pairs of image and label arrays in an .npz file."""

import re
import zipfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from jaxgate.config import DataConfig
from jaxgate.data import notes
from jaxgate.data.classes import Names, labelling_of, relabel, shared_names
from jaxgate.data.source import PLAIN_NAMES, Images, Part, Source, check_size, choose_splits, split_of, words
from jaxgate.errors import InputError

NUMBER_KINDS = "buif"  # NumPy's codes for bool, unsigned, signed and float
# The earlier word wins, where a key has two of them or two keys stand for the same array.
_KIND_WORDS = {
    "x": "x",
    **dict.fromkeys(("y", "labels", "label", "targets", "target", "lbls"), "y"),
    **dict.fromkeys(("images", "image", "imgs", "img", "inputs", "features", "data"), "x"),
}
_CLASS_NAME_KEYS = ("class_names", "classes", "label_names", "target_names", "list_classes")
_DIVISION_WORDS = {"split", "splits", "fold", "folds", "usage", "subset", "partition"}
_UNNAMED = "x"  # the name in data.splits of a pair whose keys name no split, such as x and y
_RUN_TOGETHER = "|".join([*PLAIN_NAMES, "dev", "eval"])  # the splits in keys such as xtrain


def load_npz(path: Path, limit: float) -> dict[str, np.ndarray]:
    """Reads all the arrays in an .npz file, without unpickling anything."""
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


def _parse(key: str) -> tuple[int, str, str] | None:
    """The rank of the word, "x" or "y", and the split, in keys such as x_train, trainX and train_images."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower()
    spaced = re.sub(f"^([xy])({_RUN_TOGETHER})$|^({_RUN_TOGETHER})([xy])$", r"\1\3_\2\4", spaced)
    pieces = re.split(r"[\W_]+", spaced)
    for rank, (word, kind) in enumerate(_KIND_WORDS.items()):
        if word in pieces:
            pieces.remove(word)
            return rank, kind, "_".join(pieces) or _UNNAMED
    return None


def _pairs(keys: list[str], path: Path) -> dict[str, dict[str, str]]:
    """By the name of each split, the keys of its "x" and its "y"."""
    parsed = {key: meaning for key in keys if (meaning := _parse(key))}
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for key, (_, kind, split) in sorted(parsed.items(), key=lambda item: item[1]):
        found[split].setdefault(kind, key)
    for split, pair in found.items():
        if len(pair) == 1 and split in PLAIN_NAMES:
            ((kind, key),) = pair.items()
            raise InputError(f"{path} has {key} but no {'y' if kind == 'x' else 'x'}_{split}")
    return {split: pair for split, pair in found.items() if len(pair) == 2}


def _channels_last(images: np.ndarray, layout: str | None, name: str) -> Images:
    if images.dtype.kind not in NUMBER_KINDS or images.ndim not in (3, 4) or 0 in images.shape:
        raise InputError(
            f"{name} must be numbers of shape (N, H, W), (N, H, W, C) or (N, C, H, W); "
            f"got {images.dtype} of shape {images.shape}"
        )
    if images.ndim == 3:
        return images[..., None]
    if layout is None:
        first, last = (images.shape[axis] in (1, 3, 4) for axis in (1, 3))
        if first == last:
            raise InputError(
                f"{name} has shape {images.shape}, where {'both' if first else 'neither'} of axes 1 and 3 "
                "could be the channels; set data.layout to NHWC or NCHW"
            )
        if first:
            notes.guess(f"Taking axis 1 of {name} as its channels")
            layout = "NCHW"
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1)) if layout == "NCHW" else images


def _as_text(names: Shaped[np.ndarray, " count"]) -> Shaped[np.ndarray, " count"]:
    return np.strings.decode(names) if names.dtype.kind == "S" else names


def _label_values(labels: Shaped[np.ndarray, "count ..."], name: str) -> Shaped[np.ndarray, " count"]:
    """One class number or class name for each image."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind in NUMBER_KINDS:
        one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
        if not one_hot:
            raise InputError(
                f"{name} has rows that are not one-hot: soft or multiple labels name no one class"
            )
        return labels.argmax(1)
    if labels.ndim != 1:
        raise InputError(f"{name} must have shape (N,), (N, 1) or (N, classes); got {labels.shape}")
    if labels.dtype.kind in "SU":
        return _as_text(labels)
    if not np.isfinite(labels).all() or (labels != np.rint(labels)).any():
        raise InputError(f"{name} must hold whole numbers or class names")
    return labels.astype(np.int64)


def _declared_names(arrays: dict[str, np.ndarray], labels: list[np.ndarray]) -> Names | None:
    """The names in an array such as `class_names`, if there is one for every label that is a number."""
    count = 1 + max((values.max(initial=0) for values in labels if values.dtype.kind != "U"), default=0)
    for key, names in arrays.items():
        if key.lower() in _CLASS_NAME_KEYS and names.dtype.kind in "SU" and names.ndim == 1:
            if len(names) >= count:
                return tuple(_as_text(names).tolist())
            notes.warn(f"not using {key}: it has {len(names)} names, and the labels reach {count - 1}")
    return None


def _warn_of_unused(unpaired: dict[str, np.ndarray], path: Path) -> None:
    """Names the arrays that may hold images, and those that may say which image is in which split."""
    images = [key for key, array in unpaired.items() if array.ndim >= 3 or (array.ndim == 2 and _parse(key))]
    if images:
        notes.warn(f"{path}: not using {notes.listed(images)}, for want of a pair of images and labels")
    divisions = [
        key
        for key in unpaired
        if key not in images and (split_of(key) or _DIVISION_WORDS.intersection(words(key)))
    ]
    if divisions:
        notes.warn(f"{path}: not using {notes.listed(divisions)}; only a pair of arrays makes a split")


def read(path: Path, config: DataConfig) -> Source:
    """Reads an .npz file with pairs of arrays such as `x_train` and `y_train`."""
    arrays = load_npz(path, config.max_unpacked_gb * 1e9)
    pairs = _pairs(list(arrays), path)
    if not pairs:
        raise InputError(f"{path} must hold x_train, y_train, x_test and y_test; it has {', '.join(arrays)}")
    paired = {key for pair in pairs.values() for key in pair.values()}
    _warn_of_unused({key: array for key, array in arrays.items() if key not in paired}, path)
    found = {name: f"the arrays {pair['x']} and {pair['y']}" for name, pair in pairs.items()}
    chosen = choose_splits(found, config.splits, path)

    keys = {split: pairs[name] for split, name in chosen.items()}
    values = {split: _label_values(arrays[key["y"]], f"{key['y']} in {path}") for split, key in keys.items()}
    declared = _declared_names(arrays, list(values.values()))
    labellings = {split: labelling_of(labels, declared) for split, labels in values.items()}
    training = [labellings["train"]] if "train" in labellings else []
    names = shared_names(training, list(labellings.values()))
    parts: dict[str, Part] = {}
    for split, key in keys.items():
        images = _channels_last(arrays[key["x"]], config.layout, f"{key['x']} in {path}")
        labelling = labellings[split]
        labels = relabel(labelling, names, f"{path}: {key['y']}") if names else labelling.labels
        parts[split] = Part(images, labels, found[chosen[split]])
    return Source(parts, names)
