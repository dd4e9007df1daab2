"""Chooses the images that `jaxgate eval` scores, and checks them against the run's training images."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxgate.config import DataConfig
from jaxgate.config.tables import Table
from jaxgate.config.validation import validate
from jaxgate.data import Dataset, Split, load_labelled, notes
from jaxgate.data.formats.folders import WHOLE_SOURCE
from jaxgate.data.loading import load_again
from jaxgate.data.overlap import ImageIndex, Overlap
from jaxgate.errors import InputError
from jaxgate.runs import StoredRun
from jaxgate.runs.claims import read_index
from jaxgate.runs.reading import has_earlier_reader, read_description


@dataclass(frozen=True)
class ScoredImages:
    """What `eval` scores.

    Attributes:
      source: the data's name or path.
      split: the images.
      is_runs_test_split: whether they are the ones that the run's own test score comes from.
      overlap: how many of them the run was trained on, or None if that is not known.
    """

    source: str
    split: Split
    is_runs_test_split: bool
    overlap: Overlap | None


def _is_runs_own(stored: StoredRun, name: str, split: Split | None) -> bool:
    return split is not None and split.fingerprint == stored.inputs.get(name, {}).get("fingerprint")


def _divided_as_the_run(stored: StoredRun, changes: Table) -> Dataset:
    own = stored.config.data.model_dump() | {"mix_ratio": 0}
    trained_on = [stored.inputs["train"]["fingerprint"]]
    return load_again(validate(DataConfig, own | changes, "data."), stored.preprocessing, trained_on)


def _if_same_data(stored: StoredRun, changes: Table) -> Dataset | None:
    """The splits that these settings give, if they are the run's own."""
    with suppress(InputError), notes.held_back():
        dataset = _divided_as_the_run(stored, changes)
        if _is_runs_own(stored, "train", dataset.train):
            return dataset
    return None


def _own_source(stored: StoredRun, changes: Table) -> Dataset:
    """The run's own data. If an earlier release took its splits for classes, it is read that way again."""
    try:
        return _divided_as_the_run(stored, changes)
    except InputError:
        if not has_earlier_reader(read_description(stored.folder)):
            raise
        as_classes = _if_same_data(stored, changes | {"splits": {"train": WHOLE_SOURCE}})
        if as_classes is None:
            raise
    notes.warn(
        "the run took the folders of its data's splits for classes, as an earlier release of jaxgate did, "
        "and it is scored on those classes. Train again to learn the true ones"
    )
    return as_classes


def _training_index(stored: StoredRun, at_hand: Dataset | None) -> ImageIndex | None:
    """From the run's folder, or else from its data, if that is still as it was."""
    if index := read_index(stored.folder):
        return index
    if at_hand is None or not _is_runs_own(stored, "train", at_hand.train):
        at_hand = _if_same_data(stored, {})
    return at_hand.train.index if at_hand else None


def _test_split_of(dataset: Dataset) -> Split:
    assert dataset.test is not None  # only tuning hides it
    return dataset.test


def _other_source(stored: StoredRun, config: DataConfig, changes: Table) -> tuple[Split, ImageIndex | None]:
    """The images to score, and the index of the run's training images.

    A copy of the run's own data, wherever it lies, gives the run's own test split.
    """
    index = _training_index(stored, None)
    try:
        with notes.held_back() as said:
            split = load_labelled(config, stored.preprocessing)
    except InputError:
        # A copy may be readable only with the run's own settings, such as data.layout.
        if copy := _if_same_data(stored, changes):
            return _test_split_of(copy), index or copy.train.index
        raise
    may_be_a_copy = index is None or index.overlap_of(split.index).identical > 0
    if may_be_a_copy and (copy := _if_same_data(stored, changes)):
        return _test_split_of(copy), index or copy.train.index
    said.release()
    return split, index


def choose_images(stored: StoredRun, changes: Table) -> ScoredImages:
    """Finds the images to score, and warns if the run was trained on any of them.

    Args:
      stored: the run.
      changes: the `data` keys that the user has set.

    Raises:
      InputError: if the data cannot be read, or does not suit the run.
    """
    config, own_source = validate(DataConfig, changes, "data."), stored.config.data.source
    if "imported" in stored.inputs:
        if "source" not in changes:
            raise InputError("an imported run has no data of its own; name some with --data")
        return ScoredImages(config.source, load_labelled(config, stored.preprocessing), False, None)

    source = config.source if "source" in changes else own_source
    is_own_source = source == own_source or Path(source).expanduser().resolve() == Path(own_source).resolve()
    if is_own_source:
        dataset = _own_source(stored, changes)
        split, index = _test_split_of(dataset), _training_index(stored, dataset)
    else:
        split, index = _other_source(stored, config, changes)

    is_runs_test_split = _is_runs_own(stored, "test", split)
    if is_own_source and changes.keys() <= {"source"} and not is_runs_test_split:
        notes.warn(f"the test split of {source} is not the one that the run was scored on")
    overlap = index.overlap_of(split.index) if index else None
    if overlap and (said := overlap.describe("scored")):
        notes.warn(said)
    elif overlap is None and not is_runs_test_split:
        notes.warn(
            "the scored images may include training images: the run keeps no record of those, "
            f"and {own_source} does not give them any more"
        )
    return ScoredImages(source, split, is_runs_test_split, overlap)
