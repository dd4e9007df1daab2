"""Puts classes in order, and matches one list of classes to another. Every format follows this one rule."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Shaped

from jaxgate.data import notes
from jaxgate.data.source import Labels
from jaxgate.errors import InputError

Names: TypeAlias = tuple[str, ...]
"""The name of each class, in label order."""

MAX_CLASSES = 100_000
_NUMBERED_NAME = re.compile(r"(\D*)([0-9]{1,18})")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")
_WORDNET_PREFIX = "n"  # ImageNet's folders, such as n01440764, are in the order of its labels


class Labelling(NamedTuple):
    """The labels of one file or split. `names` is None where the classes are only numbered."""

    labels: Labels
    names: Names | None


def number_names(count: int) -> Names:
    """The names of classes that their files only number."""
    return tuple(map(str, range(count)))


def in_label_order(names: Iterable[str]) -> Names:
    """Sorts names as text, or by value if they are all numbers.

    >>> in_label_order(["10", "9"]), in_label_order(["dog", "cat"])
    (('9', '10'), ('cat', 'dog'))
    """
    ordered = sorted(set(names))
    if all(map(_NUMBER.fullmatch, ordered)):
        ordered.sort(key=Decimal)
    return tuple(ordered)


def labelling_of(values: Shaped[np.ndarray, " count"], names: Names | None = None) -> Labelling:
    """Numbers labels that are names. Labels that are numbers keep `names`, which their file declares."""
    if values.dtype.kind != "U":
        return Labelling(values, names)
    distinct, places = np.unique(values, return_inverse=True)
    spelled = [unicodedata.normalize("NFC", name) for name in distinct.tolist()]
    ordered = in_label_order(spelled)
    label_of = {name: label for label, name in enumerate(ordered)}
    return Labelling(np.array([label_of[name] for name in spelled], np.int64)[places], ordered)


def names_of(labelling: Labelling, where: object) -> Names:
    """The names that a file gives its classes, or else their numbers."""
    count = len(labelling.names) if labelling.names else int(labelling.labels.max(initial=0)) + 1
    if count > MAX_CLASSES:
        raise InputError(f"{where} has labels up to {count - 1}; the limit is {MAX_CLASSES:,} classes")
    return labelling.names or number_names(count)


def shared_names(training: Sequence[Labelling], others: Sequence[Labelling] = ()) -> Names | None:
    """The classes of a source whose files each list their own. `others` serve if training names none."""
    lists = [file.names for file in training if file.names] or [file.names for file in others if file.names]
    if not lists:
        return None
    every_name = {name for names in lists for name in names}
    return lists[0] if every_name == set(lists[0]) else in_label_order(every_name)


def _loosely(name: str) -> str:
    """A name without what people spell in several ways: case, separators and leading zeros.

    A sign is no separator, and a zero after a decimal point does not lead: -1 is not 1, and 1.05 is not 1.5.
    """
    folded = unicodedata.normalize("NFC", name).casefold()
    hyphens_spaced = re.sub(r"(?<=.)-(?=.)", " ", folded.strip())
    spaced = re.sub(r"[\s_]+", " ", hyphens_spaced).strip()
    return re.sub(r"(?<![0-9])(?<![0-9]\.)0+(?=[0-9])", "", spaced)


def warn_of_lookalikes(names: Names, where: str) -> None:
    """Warns of classes that differ only in spelling. Single letters are let be, as in sets of characters."""
    words = [name for name in names if len(name) > 1]
    spellings = Counter(map(_loosely, words))
    if alike := [name for name in dict.fromkeys(words) if spellings[_loosely(name)] > 1]:
        notes.warn(f"{where}: {notes.listed(map(repr, alike))} are spelled alike, but are separate classes")


def _by_name(wanted: Iterable[str], known: Names) -> dict[str, int]:
    """The label of each wanted name that `known` has, in the same spelling or in just one other."""
    exact = {name: label for label, name in enumerate(known)}
    spellings = Counter(map(_loosely, known))
    loose = {_loosely(name): label for label, name in enumerate(known) if spellings[_loosely(name)] == 1}
    found = {name: exact.get(name, loose.get(_loosely(name))) for name in wanted}
    return {name: label for name, label in found.items() if label is not None}


def _numbering(names: Names) -> tuple[str | None, list[int]]:
    """The prefix and the numbers of names that differ only in the number that ends them, or else None."""
    matches = [match for name in names if (match := _NUMBERED_NAME.fullmatch(name))]
    if len(matches) < len(names) or len({match[1] for match in matches}) != 1:
        return None, []
    return matches[0][1], [int(match[2]) for match in matches]


def _counts_from_zero(names: Names) -> bool:
    prefix, numbers = _numbering(names)
    return prefix == "" and sorted(numbers) == list(range(len(names)))


def _in_order_of_numbers(names: Names) -> list[int]:
    """The labels in the order of the numbers in their names, as in "class_2" or "2_dog", if all have one."""
    labels = list(range(len(names)))
    if numbers := _numbering(names)[1]:
        return sorted(labels, key=numbers.__getitem__)
    leading = [Decimal(match[0]) for name in names if (match := _NUMBER.match(name))]
    return sorted(labels, key=leading.__getitem__) if len(set(leading)) == len(names) else labels


def _by_position(names: Names, known: Names) -> dict[str, int]:
    """Pairs the classes in order, if one side only numbers them. A numbered side goes by its numbers."""
    (our_prefix, our_numbers), (their_prefix, _) = _numbering(names), _numbering(known)
    their_order = _in_order_of_numbers(known)
    if len(names) == len(known) and (our_prefix in ("", _WORDNET_PREFIX) or their_prefix == ""):
        return dict(zip((names[label] for label in _in_order_of_numbers(names)), their_order, strict=True))
    if our_prefix == "" and their_prefix is None and max(our_numbers) < len(known):  # some are absent
        return {name: their_order[number] for name, number in zip(names, our_numbers, strict=True)}
    return {}


def _pairs(matched: dict[str, int], known: Names) -> str:
    return notes.listed(f"{name!r} is {known[label]!r}" for name, label in matched.items())


def _match(names: Names, present: list[str], known: Names, where: str, of_a_run: bool) -> dict[str, int]:
    owner = "the run" if of_a_run else "training"
    matched = _by_name(present, known)
    strangers = [name for name in present if name not in matched]
    if not strangers:
        uses = Counter(known)
        if repeated := [name for name in present if uses[name] > 1]:
            raise InputError(
                f"{where} has the class {repeated[0]!r}, and {owner} has several of that name; "
                "number the classes to match them by position"
            )
        if respelled := {name: label for name, label in matched.items() if name != known[label]}:
            notes.guess(f"{where} spells its classes in another way: {_pairs(respelled, known)}")
        return matched

    # Where some names agree, position would contradict them. But a run may count from 0 and data from 1.
    may_be_shifted = of_a_run and (_counts_from_zero(names) or _counts_from_zero(known))
    by_position = _by_position(names, known) if may_be_shifted or not matched else {}
    if not by_position:
        raise InputError(
            f"{where} has the class {strangers[0]!r}, which {owner} lacks: "
            f"{strangers[0]!r} is not among {notes.listed(map(repr, known))}"
        )
    notes.warn(
        f"{where} does not name its classes as {owner} does, so they are matched by position: "
        f"{_pairs(by_position, known)}"
    )
    return by_position


def relabel(labelling: Labelling, known: Names, where: str, of_a_run: bool = False) -> Labels:
    """Changes labels into places in `known`: by name, or by position where one side only numbers them.

    `of_a_run` says that `known` is a trained network's list. A negative label is left as it is.

    >>> relabel(Labelling(np.array([0, 1, 1]), ("dog", "cat")), ("cat", "dog"), "test").tolist()
    [1, 0, 0]
    """
    labels, names = labelling.labels, names_of(labelling, where)
    if labels.max(initial=0) >= len(names):
        raise InputError(f"{where} has the label {labels.max()}, outside the classes 0 to {len(names) - 1}")
    is_labelled = labels >= 0
    if names == known or not is_labelled.any():
        return labels
    present = [names[label] for label in np.unique(labels[is_labelled])]
    matched = _match(names, present, known, where, of_a_run)
    new_labels = np.array([matched.get(name, -1) for name in names])
    return np.where(is_labelled, new_labels[labels.clip(0)], labels)
