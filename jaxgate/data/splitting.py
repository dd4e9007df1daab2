"""Divides a split at random, keeping the classes in proportion."""

import numpy as np

from jaxgate.data.dataset import Split
from jaxgate.data.source import Indices, Labels
from jaxgate.errors import InputError


def _balanced_order(labels: Labels, seed: int) -> Indices:
    """A shuffle in which every prefix has the classes in their overall proportions."""
    random = np.random.RandomState(seed)  # NumPy promises never to change this generator's stream
    shuffled = random.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, class_starts, class_sizes = np.unique(labels[by_class], return_index=True, return_counts=True)
    rank_in_class = np.arange(len(labels)) - np.repeat(class_starts, class_sizes)
    # Each class is spread evenly from 0 to 1, so sorting interleaves the classes.
    position = (rank_in_class + 0.5) / np.repeat(class_sizes, class_sizes)
    return by_class[np.argsort(position, kind="stable")]


def _carve(split: Split, count: int, seed: int) -> tuple[Split, Split]:
    order = _balanced_order(split.labels, seed)
    chosen = split.subset(np.sort(order[:count]))
    rest = split.subset(np.sort(order[count:]))
    return chosen, rest


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """Sets a share of the examples aside.

    Args:
      split: The examples to divide.
      fraction: The share to hold out. At least one example is held out.
      seed: The seed of the random choice.

    Returns:
      The held-out examples, and the rest.

    Raises:
      InputError: No example would be left.
    """
    count = max(1, round(fraction * len(split)))
    if count >= len(split):
        raise InputError(f"holding out {fraction:g} of {len(split)} images leaves none to train on")
    return _carve(split, count, seed)


def at_most(split: Split, count: int | None, seed: int) -> Split:
    """Limits the size of a split.

    Args:
      split: The examples to choose from.
      count: The most examples to keep, or None to keep them all.
      seed: The seed of the random choice.

    Returns:
      The chosen examples, in their former order.
    """
    if count is None:
        return split
    chosen, _ = _carve(split, count, seed)
    return chosen
