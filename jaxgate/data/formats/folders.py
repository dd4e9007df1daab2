"""Images in one folder per class, with or without train, val and test folders above them."""

import logging
import os
import unicodedata
from pathlib import Path

import numpy as np

from jaxgate.data.images import SUFFIXES
from jaxgate.data.source import SPLIT_NAMES, Encoded, Part, Source, describe_files, is_hidden
from jaxgate.errors import InputError

MAX_NESTING = 8

log = logging.getLogger(__name__)


def image_files(folder: Path, depth: int = 0) -> list[Path]:
    if depth > MAX_NESTING:
        raise InputError(f"{folder} is nested more than {MAX_NESTING} folders deep; is there a looping link?")
    files = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_hidden(entry.name):
            continue
        if entry.is_dir():
            files += image_files(folder / entry.name, depth + 1)
        elif os.path.splitext(entry.name)[1].lower() in SUFFIXES:
            files.append(folder / entry.name)
    return files


def _subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not is_hidden(entry.name))


def _classes(folder: Path) -> dict[str, list[Path]]:
    classes: dict[str, list[Path]] = {}
    for subfolder in _subfolders(folder):
        if files := image_files(subfolder):
            # macOS spells accents as separate characters, and old archives are not UTF-8 at all.
            name = os.fsencode(subfolder.name).decode("utf-8", "backslashreplace")
            classes.setdefault(unicodedata.normalize("NFC", name), []).extend(files)
    return classes


def encoded_files(files: list[Path]) -> Encoded:
    paths = [str(file) for file in files]  # a million Path objects would weigh half a gigabyte
    return Encoded(len(paths), lambda row: Path(paths[row]), paths.__getitem__, *describe_files(files))


def read(root: Path) -> Source:
    by_split: dict[str, dict[str, list[Path]]] = {}
    named = [folder for folder in _subfolders(root) if folder.name.lower() in SPLIT_NAMES]
    # A class may itself be called "train": a split holds class folders, and a class holds images.
    split_classes = {folder: classes for folder in named if (classes := _classes(folder))}
    for folder, classes in split_classes.items():
        split = SPLIT_NAMES[folder.name.lower()]
        if split in by_split:
            raise InputError(f"{root} has two folders for the {split} split; remove one")
        by_split[split] = classes
    if by_split:
        for folder in set(named) - split_classes.keys():
            log.warning("%s has no class folders, so it is not used", folder)
    elif len(named) == len(_subfolders(root)):
        raise InputError(f"{named[0]} holds no class folders; put each class's images in a folder of its own")
    else:
        by_split = {"train": _classes(root)}

    names = sorted(by_split.get("train") or {name for classes in by_split.values() for name in classes})
    if not names:
        raise InputError(f"{root} has no images in class folders (looked for {' '.join(sorted(SUFFIXES))})")
    parts = {}
    for split, classes in by_split.items():
        if strangers := classes.keys() - set(names):
            raise InputError(f"{root}: {split} has the class {min(strangers)!r}, which training lacks")
        files = [file for name in names for file in classes.get(name, ())]
        labels = np.repeat(np.arange(len(names)), [len(classes.get(name, ())) for name in names])
        parts[split] = Part(encoded_files(files), labels)
    return Source(parts, tuple(names))
