"""Images in one folder per class. Names and contents tell which folders are splits, and which classes."""

import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxgate.config.values import SplitName
from jaxgate.data import notes
from jaxgate.data.classes import Labelling, in_label_order, relabel
from jaxgate.data.images import SUFFIXES, is_image
from jaxgate.data.source import (
    PLAIN_NAMES,
    Encoded,
    Part,
    Source,
    Splits,
    check_link,
    choose_splits,
    describe_files,
    is_hidden,
    is_set_aside,
    split_of,
    visible_entries,
)
from jaxgate.errors import InputError

MAX_NESTING = 8
WHOLE_SOURCE = "."  # in data.splits: the source's own subfolders are the classes
_WRAPPER_NAMES = ("images", "imgs", "data")
_HOW_TO_SAY_CLASSES = f'If they are classes, set data.splits.train="{WHOLE_SOURCE}"'
# Files that hold images in a form that is not read. Text and other stray files are skipped without a word.
_UNREAD_SUFFIX = re.compile(
    r"\.(heic|heif|jp2|j2k|jxl|jpe|jif|pnm|pfm|tga|pcx|ico|psd|svg|exr|hdr"  # pictures
    "|dng|cr2|cr3|nef|arw|orf|raf|rw2|raw"  # cameras
    "|dcm|dicom|nii|mha|nrrd|fits|czi|nd2|lsm|svs"  # instruments
    "|npy|npz|mat|h5|zip|tar|gz|tgz|rar|7z)"  # containers
)
_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx", ".parquet")
_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json")  # there is often one for each image, so they are not opened


@dataclass
class Folder:
    """A folder that has images in it or below it. Paths stay text: a million Paths weigh half a gigabyte."""

    name: str  # as a class would have it
    path: str
    images: list[str] = field(default_factory=list)  # those of its subfolders too
    subfolders: list["Folder"] = field(default_factory=list)

    @cached_property
    def classes(self) -> set[str]:
        return {folder.name.casefold() for folder in self.subfolders}

    @property
    def loose_images(self) -> int:
        return len(self.images) - sum(len(folder.images) for folder in self.subfolders)

    def is_like(self, classes: set[str]) -> bool:
        """Whether most of its subfolders are among these classes."""
        return 2 * len(self.classes & classes) > len(self.classes)


def _scan(path: str, depth: int, unread: list[str]) -> Folder:
    """Walks a tree, in order of name. Images that cannot be read are added to `unread`."""
    if depth > MAX_NESTING:
        raise InputError(f"{path} is nested more than {MAX_NESTING} folders deep; is there a looping link?")
    # macOS spells accents as separate characters, and old archives are not UTF-8 at all.
    name = os.fsencode(os.path.basename(path)).decode("utf-8", "backslashreplace")
    folder = Folder(unicodedata.normalize("NFC", name), path)
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        if is_hidden(entry.name):
            continue
        if entry.is_symlink():
            check_link(entry.path)
        suffix = os.path.splitext(entry.name)[1].lower()
        if entry.is_dir():
            subfolder = _scan(entry.path, depth + 1, unread)
            if subfolder.images:
                folder.subfolders.append(subfolder)
                folder.images += subfolder.images
        elif suffix in SUFFIXES:
            folder.images.append(entry.path)
        elif (
            _UNREAD_SUFFIX.fullmatch(suffix)
            or not entry.is_file()
            or (suffix not in _ANNOTATION_SUFFIXES and is_image(entry.path))
        ):
            unread.append(entry.path)
    return folder


def image_files(folder: Path) -> list[Path]:
    """The images in a folder and below it, in order of name."""
    return [Path(file) for file in _scan(str(folder), 0, unread=[]).images]


def has_images(folder: Path) -> bool:
    """Whether any image lies in a folder or below it. The search ends at the first."""
    files = (Path(name) for _, _, names in os.walk(folder) for name in names if not is_hidden(name))
    return any(file.suffix.lower() in SUFFIXES for file in files)


def encoded_files(files: Sequence[Path | str]) -> Encoded:
    paths = [str(file) for file in files]
    return Encoded(len(paths), paths.__getitem__, paths.__getitem__, *describe_files(paths))


def warn_of_tables(root: Path, skipped: Collection[str]) -> None:
    """Names what may give labels or splits, in `root` and those of its subfolders that are not `skipped`."""
    subfolders = [entry for entry in visible_entries(root) if entry.is_dir() and str(entry) not in skipped]
    tables = sorted(
        file.relative_to(root)
        for folder in (root, *subfolders)
        for file in visible_entries(folder)
        if (suffix := file.suffix.lower()) in _TABLE_SUFFIXES
        or (suffix in (".txt", ".json") and split_of(file.stem))
    )
    if tables:
        notes.warn(
            f"{root}: not reading {notes.listed(tables)}; classes and splits come from the folders alone"
        )


def read(root: Path, asked: Splits) -> Source:
    """Finds the images of each split and class, without decoding them, and names whatever is left out."""
    unread: list[str] = []
    top = _scan(str(root), -2, unread)  # the limit on nesting starts below a split's class
    if not top.subfolders:
        raise InputError(f"{root} has no images in class folders (looked for {' '.join(sorted(SUFFIXES))})")
    warn_of_tables(root, skipped={folder.path for folder in top.subfolders if not split_of(folder.name)})
    holder, *others = top.subfolders  # such as Food-101's images, whose neighbours hold only annotations
    if others or len(holder.subfolders) < 2 or split_of(holder.name) or holder.name in asked.values():
        holder = top
    else:
        notes.guess(f"Reading {holder.path}, since no folder beside it has images")
    splits = _find_splits(holder, asked)

    for path, folder in {f.path: f for f in (top, holder, *splits.values()) if f.loose_images}.items():
        first = next(file for file in folder.images if os.path.dirname(file) == path)
        count = notes.counted(folder.loose_images)
        notes.warn(f"{path}: not using {count} outside its class folders, such as {first}")
    parents = {Path(folder.path) for folder in (holder, *splits.values())}
    below = [entry for parent in parents if parent.is_dir() for entry in visible_entries(parent)]
    if empty := sorted(
        entry.relative_to(root) for entry in below if entry.is_dir() and not os.listdir(entry)
    ):
        notes.warn(f"{root}: not using {notes.listed(empty)}, with nothing inside")  # a mount point, perhaps
    if in_classes := [os.path.relpath(file, root) for file in unread if os.path.dirname(file) != top.path]:
        notes.warn(
            f"{root}: not using {notes.counted(len(in_classes), 'file')} without the suffix of an image "
            f"that jaxgate reads: {notes.listed(in_classes)}"
        )
    with_classes = [splits["train"]] if "train" in splits else splits.values()
    names = in_label_order(folder.name for split in with_classes for folder in split.subfolders)
    return Source({name: _part(split, names, root) for name, split in splits.items()}, names)


def _part(split: Folder, known: tuple[str, ...], root: Path) -> Part:
    classes = sorted(split.subfolders, key=lambda folder: folder.name)
    names = in_label_order(folder.name for folder in classes)
    label_of = {name: label for label, name in enumerate(names)}
    labels = np.repeat([label_of[folder.name] for folder in classes], [len(f.images) for f in classes])
    files = [file for folder in classes for file in folder.images]
    origin = os.path.relpath(split.path, root)
    return Part(
        encoded_files(files),
        relabel(Labelling(labels, names), known, split.path),
        origin="the class folders" if origin == "." else f"the folder {origin}",
    )


def _find_splits(root: Folder, asked: Splits) -> dict[SplitName, Folder]:
    """For each split, a folder of its classes. The layouts are tried in turn, and the last has no splits."""
    where = root.path
    if WHOLE_SOURCE in asked.values():
        if dict(asked) != {"train": WHOLE_SOURCE}:
            raise InputError(f'data.splits: "{WHOLE_SOURCE}" can only be the training split, with no other')
        return {"train": root}
    if _has_splits_within_classes(root):
        notes.guess(f"Taking the folders within each class of {where} as its splits")
        return _as_splits(_with_splits_on_top(root), asked, where)
    if not asked and (gathered := _with_training_classes_gathered(root)):
        names = notes.listed(folder.name for folder in gathered[1:])
        notes.warn(f"{where}: taking the class folders beside {names} as the train split")
        return _as_splits(gathered, asked, where)
    classes = {name for folder in root.subfolders if len(folder.classes) > 1 for name in folder.classes}
    folders = [_unwrapped(folder, classes) for folder in root.subfolders]
    if asked or _named_ones_are_splits(folders):
        return _as_splits(folders, asked, where)
    if by_size := _splits_by_size(folders):
        notes.warn(
            f"{where}: {by_size['train']} and {by_size['test']} hold the same class folders, so the larger "
            f"is taken as the train split and the smaller as the test split. {_HOW_TO_SAY_CLASSES}"
        )
        return _as_splits(folders, by_size, where)
    _check_classes(root, where)
    return {"train": root}


def _as_splits(folders: list[Folder], asked: Splits, where: str) -> dict[SplitName, Folder]:
    labelled = {folder.name: folder for folder in folders if folder.classes}
    for bare in (folder for folder in folders if not folder.classes):
        notes.warn(f"{bare.path} has no class folders, so it is not used ({notes.counted(len(bare.images))})")
    classes = _classes_of_named(folders).union(*(f.classes for f in folders if f.name in asked.values()))
    unlike = [name for name, folder in labelled.items() if not folder.is_like(classes)]
    found = {name: f"the folder {name} ({notes.counted(len(f.images))})" for name, f in labelled.items()}
    splits = {split: labelled[name] for split, name in choose_splits(found, asked, where, unlike).items()}
    if (train := splits.get("train")) and _are_all_alike(train.subfolders):  # as in train/site1/cat
        names = notes.listed(folder.name for folder in train.subfolders)
        below = notes.listed(folder.name for folder in train.subfolders[0].subfolders)
        notes.warn(
            f"{train.path}: taking the folders {names} as the classes, though each holds the folders "
            f"{below}. If those are the classes, they must lie directly in a folder for each split"
        )
    return splits


def _has_splits_within_classes(root: Folder) -> bool:
    """Whether the layout is CLASS/train and CLASS/test, for most of the images."""
    if all(split_of(folder.name) for folder in root.subfolders):
        return False
    named = [inner for folder in root.subfolders for inner in folder.subfolders if split_of(inner.name)]
    splits = {split_of(inner.name) for inner in named}
    classes = [folder for folder in root.subfolders if "train" in map(split_of, folder.classes)]
    holds_most = 2 * sum(len(inner.images) for inner in named) > len(root.images)
    return len(classes) > 1 and len(splits) > 1 and holds_most


def _with_splits_on_top(root: Folder) -> list[Folder]:
    """Turns CLASS/train and CLASS/test into train/CLASS and test/CLASS."""
    splits: dict[str, Folder] = {}
    for folder in root.subfolders:
        if folder.loose_images:
            notes.warn(f"{folder.path}: not using {notes.counted(folder.loose_images)} outside its splits")
        for inner in folder.subfolders:
            name = inner.name.lower()
            meaning = PLAIN_NAMES.get(name, name)  # one class's "training" is another's "train"
            split = splits.setdefault(meaning, Folder(name, f"{root.path}/*/{inner.name}"))
            split.images += inner.images
            split.subfolders.append(Folder(folder.name, inner.path, inner.images, inner.subfolders))
    return list(splits.values())


def _with_training_classes_gathered(root: Folder) -> list[Folder]:
    """Turns cat, dog and test/cat, test/dog into a training and a test folder. Other layouts give nothing."""
    scored = [f for f in root.subfolders if split_of(f.name) in ("validation", "test") and f.classes]
    classes = [folder for folder in root.subfolders if folder not in scored]
    names = {folder.name.casefold() for folder in classes}
    is_training_named = any(split_of(folder.name) == "train" and folder.is_like(names) for folder in classes)
    if not scored or len(classes) < 2 or is_training_named or not all(f.classes <= names for f in scored):
        return []
    images = [image for folder in classes for image in folder.images]
    return [Folder("train", root.path, images, classes), *scored]


def _unwrapped(folder: Folder, classes: set[str]) -> Folder:
    """Steps through folders such as seg_train/seg_train or test/images, which are not classes."""
    while len(folder.subfolders) == 1 and not folder.loose_images:
        inner = folder.subfolders[0]
        name = inner.name.casefold()
        is_wrapper = name in (folder.name.casefold(), *_WRAPPER_NAMES) or is_set_aside(name)
        holds_the_classes = len(inner.subfolders) > 1 and (not classes or inner.is_like(classes))
        if name in classes or not (is_wrapper or holds_the_classes):
            break
        folder = Folder(folder.name, inner.path, inner.images, inner.subfolders)
    return folder


def _classes_of_named(folders: list[Folder]) -> set[str]:
    return {name for folder in folders if split_of(folder.name) for name in folder.classes}


def _named_ones_are_splits(folders: list[Folder]) -> bool:
    """A class may be called "train" or "test_tube", so the folders beside it have a vote."""
    classes = _classes_of_named(folders)
    if not classes:
        return False
    plainly_named = [folder for folder in folders if folder.name.lower() in PLAIN_NAMES and folder.classes]
    # A class seldom has more subfolders than the source has classes.
    if len(plainly_named) > 1 or len(classes) > len(folders):
        return True
    # A folder votes against, unless it could be a split itself.
    against = [folder for folder in folders if not (split_of(folder.name) or is_set_aside(folder.name))]
    twins = [folder for folder in against if folder.is_like(classes)]
    if len(twins) == 1:  # one more split, under a name that is not known
        against.remove(twins[0])
    votes_for = len(folders) - len(against)
    if votes_for == len(against):  # beside a split, a folder without subfolders holds unlabelled images
        return not any(folder.classes for folder in against)
    return votes_for > len(against)


def _are_all_alike(folders: list[Folder]) -> bool:
    first = folders[0].classes
    return len(folders) > 1 and len(first) > 1 and all(folder.classes == first for folder in folders)


def _splits_by_size(folders: list[Folder]) -> dict[SplitName, str]:
    """Two like folders are splits if one has at least twice the other's images of every class."""
    if len(folders) != 2 or not _are_all_alike(folders):
        return {}
    small, large = sorted(folders, key=lambda folder: len(folder.images))
    sizes = {folder.name.casefold(): len(folder.images) for folder in large.subfolders}
    if any(sizes[folder.name.casefold()] < 2 * len(folder.images) for folder in small.subfolders):
        return {}
    return {"train": large.name, "test": small.name}


def _check_classes(root: Folder, where: str) -> None:
    """Speaks up if folders that are taken as classes could be splits."""
    folders = root.subfolders
    names = notes.listed(folder.name for folder in folders)
    named = [folder for folder in folders if split_of(folder.name)]
    splits = {split_of(folder.name) for folder in named}
    are_all_named = all(split_of(folder.name) or is_set_aside(folder.name) for folder in folders)
    are_all_plain = all(folder.name.lower() in PLAIN_NAMES for folder in folders)
    if are_all_plain or (are_all_named and len(splits) > 1):
        raise InputError(
            f"{named[0].path} holds no class folders; put each class's images in a folder of its own. "
            f"The folders {names} look like splits. {_HOW_TO_SAY_CLASSES}"
        )
    plain_splits = {PLAIN_NAMES.get(folder.name.lower()) for folder in named} - {None}
    if _are_all_alike(folders) or len(plain_splits) > 1 or any(len(f.classes) > 1 for f in named):
        notes.warn(
            f"{where}: taking the folders {names} as the classes, though they could be splits. "
            f"If they are, name them in data.splits.train and data.splits.test. {_HOW_TO_SAY_CLASSES}"
        )
