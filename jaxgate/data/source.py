"""What every reader returns, and the one rule by which they all tell which set is which split."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from jaxtyping import Integer, Shaped

from jaxgate._io.storage import digest
from jaxgate.config.values import SplitName
from jaxgate.data import notes
from jaxgate.errors import InputError, suggestion

Images: TypeAlias = Shaped[np.ndarray, "count height width channels"]
"""Once on a scale, uint8 pixels or float32 on the scale of pixels / 255."""
Labels: TypeAlias = Integer[np.ndarray, " count"]
Indices: TypeAlias = Integer[np.ndarray, " chosen"]
ImageFile: TypeAlias = str | Path | IO[bytes]
ValueRange: TypeAlias = tuple[float, float]
"""The stored values that mean black and white."""
Splits: TypeAlias = Mapping[SplitName, str]
"""For each split, the name that it has in the source."""

PLAIN_NAMES: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_OTHER_SPELLINGS: dict[SplitName, str] = {
    "train": "train(ing|val)?|trn|learn(ing)?",
    "validation": "val|valid(at(e|ion|ing))?|dev(elopment)?|eval(uat(e|ion))?",
    "test": "test(ing|s)?|tst|holdout|heldout",
}
_ENDINGS = "(set|data|dataset|images?|imgs?|split|files)?"  # as in "trainset"
_SET_ASIDE = "unlabell?ed|unsupervised|unknown|extra|pred(ict(ions?)?)?|infer(ence)?|samples?"


@dataclass(frozen=True)
class Encoded:
    """Image files, or their bytes, that are decoded on demand."""

    count: int
    read: Callable[[int], ImageFile]
    name: Callable[[int], str]  # what messages call the image in a row
    signature: str  # changes whenever a file does, and so keys the cache
    identity: str  # stays the same when the files are moved

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class Part:
    """One split as the files hold it: of any size and number type, with nothing held out."""

    images: Images | Encoded
    labels: Labels
    origin: str  # such as "the folder seg_train"


@dataclass(frozen=True)
class Source:
    """The splits that exist, and the names of the classes unless the files only number them."""

    parts: dict[str, Part]
    class_names: tuple[str, ...] | None = None

    @property
    def main(self) -> Part:
        """The split that stands for the whole source."""
        return self.parts.get("train") or next(iter(self.parts.values()))


def describe_files(files: Iterable[Path | str]) -> tuple[str, str]:
    """The signature and the identity of `Encoded`, from the names, sizes and times of its files."""
    stats = [(file, os.stat(file)) for file in files]
    signature = digest([(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats])
    return signature, digest([(os.path.basename(file), s.st_size) for file, s in stats])


def is_hidden(name: str) -> bool:
    """Whether a file or folder is one that operating systems and editors leave among data."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def check_link(path: Path | str) -> None:
    """Refuses a link to nothing or to an empty folder, which is all that an unmounted disk leaves."""
    if os.path.islink(path) and (not os.path.exists(path) or (os.path.isdir(path) and not os.listdir(path))):
        state = "is empty" if os.path.exists(path) else "cannot be reached"
        raise InputError(
            f"{path} is a link to {os.readlink(path)}, which {state}. Restore that, or remove the link"
        )


def visible_entries(folder: Path) -> list[Path]:
    """What a folder of data holds, in order of name. A broken link may have been any of it."""
    entries = sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name))
    for entry in entries:
        check_link(entry)
    return entries


def check_size(what: object, size: float, limit: float) -> None:
    """Refuses data that would unpack to more than the limit."""
    if size > limit:
        raise InputError(
            f"{what} unpacks to more than the limit of {limit / 1e9:g} GB; raise data.max_unpacked_gb, "
            "or set data.stream=true for a folder of images"
        )


def without_unlabelled(parts: dict[str, Part]) -> dict[str, Part]:
    """Drops splits whose labels are all negative, as benchmarks often publish their test split."""
    kept = {}
    for name, part in parts.items():
        if name == "train" or (part.labels >= 0).any():
            kept[name] = part
        else:
            notes.warn(f"the {name} split, {part.origin}, has no labels, so it is not used")
    return kept


def words(name: str) -> list[str]:
    """The words of a name in lower case, however they are joined.

    >>> words("seg_trainSet2")
    ['seg', 'train', 'set']
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall("t10k|[a-z]+", re.sub(r"(h[oe]ld).out", r"\1out", spaced))


def plain_word(name: str) -> str | None:
    """The first word of a name that is one of `PLAIN_NAMES`."""
    return next((word for word in words(name) if word in PLAIN_NAMES), None)


def split_of(name: str) -> SplitName | None:
    """The split that a word in a name stands for.

    >>> split_of("seg_train"), split_of("DevSet"), split_of("contest")
    ('train', 'validation', None)
    """
    if word := plain_word(name):
        return PLAIN_NAMES[word]
    for word in words(name):
        for split, spellings in _OTHER_SPELLINGS.items():
            if re.fullmatch(f"({spellings}){_ENDINGS}", word):
                return split
    return None


def is_set_aside(name: str) -> bool:
    """Whether a name, such as "unlabeled" or "extra", marks images that belong to none of the splits."""
    return any(re.fullmatch(_SET_ASIDE, word) for word in words(name))


def choose_splits(
    found: Mapping[str, str], asked: Splits, where: object, unlike: Collection[str] = ()
) -> dict[SplitName, str]:
    """Chooses the splits among a source's sets: as `data.splits` asks, then by name, then by what is left.

    `found` maps the name of each set to what messages call it. The sets in `unlike` lack the classes of the
    others, so only its name can make one of them a split.

    >>> choose_splits({"train": "train", "test": "test"}, {}, "photos")
    {'test': 'test', 'train': 'train'}
    """
    for split, name in asked.items():
        if name not in found:
            raise InputError(f"data.splits.{split}: {where} has no split {name!r}. {suggestion(name, found)}")
    chosen = dict(asked)
    plainest_first = sorted(found, key=lambda name: (name.lower() not in PLAIN_NAMES, len(name), name))
    for name in plainest_first:
        if (named := split_of(name)) and name not in chosen.values():
            chosen.setdefault(named, name)
    by_name = set(chosen)

    # One spare set beside a test split is for training, and beside a training split for testing.
    spare = [name for name in found if name not in (*chosen.values(), *unlike)]
    if len(spare) == 1 and not is_set_aside(spare[0]):
        named = split_of(spare[0])
        if "train" not in chosen and named is None:
            chosen["train"] = spare[0]
        elif named == "validation" or (named is None and "validation" not in chosen):
            chosen.setdefault("test", spare[0])
    if not chosen and len(found) == 1:
        chosen["train"] = next(iter(found))
    if not chosen:
        raise InputError(
            f"{where} holds {notes.listed(found.values())}, and no name shows which is for training; "
            "name it in data.splits.train"
        )

    for split, name in chosen.items():
        if split in asked or name.lower() in PLAIN_NAMES or len(found) == 1:
            continue
        if split in by_name:
            notes.guess(f"Taking {found[name]} as the {split} split, by its name")
        else:
            notes.warn(
                f"{where}: taking {found[name]} as the {split} split, since no other is named so; "
                "data.splits chooses otherwise"
            )
    for name, description in found.items():
        if name not in chosen.values():
            notes.warn(f"{where}: not using {description}; data.splits can choose it as a split")
    return chosen
