"""Images in one folder per class, with or without train, val and test folders above them."""

import logging
import os
import unicodedata
from pathlib import Path
from typing import TypeAlias

import numpy as np

from jaxgate.data.images import SUFFIXES
from jaxgate.data.source import SPLIT_NAMES, Encoded, Part, Source, describe_files, is_hidden
from jaxgate.errors import InputError

MAX_NESTING = 8

_FilesByClass: TypeAlias = dict[str, list[Path]]

log = logging.getLogger(__name__)


def image_files(folder: Path, depth: int = 0) -> list[Path]:
    """Lists the images in a folder and in the folders below it. Hidden files are skipped.

    Args:
      folder: The folder to search.
      depth: How many folders deep the search already is.

    Returns:
      The files that have an image's suffix, in order of name.

    Raises:
      InputError: Folders are nested more than `MAX_NESTING` deep.
    """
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


def _classes(folder: Path) -> _FilesByClass:
    classes: _FilesByClass = {}
    for subfolder in _subfolders(folder):
        if files := image_files(subfolder):
            # macOS spells accents as separate characters, and old archives are not UTF-8 at all.
            name = os.fsencode(subfolder.name).decode("utf-8", "backslashreplace")
            classes.setdefault(unicodedata.normalize("NFC", name), []).extend(files)
    return classes


def encoded_files(files: list[Path]) -> Encoded:
    """Wraps image files for decoding on demand.

    Args:
      files: The image files.

    Returns:
      The images, with one row for each file.
    """
    paths = [str(file) for file in files]  # a million Path objects would weigh half a gigabyte
    signature, identity = describe_files(files)
    return Encoded(
        count=len(paths),
        read=lambda row: Path(paths[row]),
        name=paths.__getitem__,
        signature=signature,
        identity=identity,
    )


def _files_by_split(root: Path) -> dict[str, _FilesByClass]:
    subfolders = _subfolders(root)
    named_like_splits = [folder for folder in subfolders if folder.name.lower() in SPLIT_NAMES]
    by_split: dict[str, _FilesByClass] = {}
    without_classes = []
    for folder in named_like_splits:
        classes = _classes(folder)
        split = SPLIT_NAMES[folder.name.lower()]
        if not classes:  # a class may itself be called "train": it holds images, and no class folders
            without_classes.append(folder)
        elif split in by_split:
            raise InputError(f"{root} has two folders for the {split} split; remove one")
        else:
            by_split[split] = classes
    if by_split:
        for folder in without_classes:
            log.warning("%s has no class folders, so it is not used", folder)
        return by_split
    if named_like_splits == subfolders:
        raise InputError(
            f"{subfolders[0]} holds no class folders; put each class's images in a folder of its own"
        )
    return {"train": _classes(root)}


def _part(classes: _FilesByClass, names: list[str]) -> Part:
    files: list[Path] = []
    counts = []
    for name in names:
        members = classes.get(name, [])
        files += members
        counts.append(len(members))
    labels = np.repeat(np.arange(len(names)), counts)
    return Part(encoded_files(files), labels)


def read(root: Path) -> Source:
    """Finds the images of each class, without decoding them.

    Args:
      root: A folder of class folders, or of split folders that hold class folders.

    Returns:
      The splits, with the sorted names of the class folders as the classes.

    Raises:
      InputError: There are no class folders, a split has two folders, or training lacks a class.
    """
    by_split = _files_by_split(root)
    if "train" in by_split:
        names = sorted(by_split["train"])
    else:
        names = sorted({name for classes in by_split.values() for name in classes})
    if not names:
        raise InputError(f"{root} has no images in class folders (looked for {' '.join(sorted(SUFFIXES))})")
    parts = {}
    for split, classes in by_split.items():
        if strangers := classes.keys() - set(names):
            raise InputError(f"{root}: {split} has the class {min(strangers)!r}, which training lacks")
        parts[split] = _part(classes, names)
    return Source(parts, tuple(names))
