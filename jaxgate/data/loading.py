"""From a data config to splits: for a new network, or in the shape, scale and classes of a trained one."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from jaxgate.config import DataConfig
from jaxgate.data import notes, scales
from jaxgate.data.classes import Labelling, Names, names_of, relabel, warn_of_lookalikes
from jaxgate.data.dataset import NO_LABEL, Dataset, Preprocessing, Split
from jaxgate.data.decoding import LazyImages, PixelScale, choose_shape, to_shape
from jaxgate.data.formats import read_source
from jaxgate.data.images import Resizing, Shape
from jaxgate.data.overlap import without_copies
from jaxgate.data.source import Encoded, Indices, Labels, Part, Source
from jaxgate.errors import InputError

_PIXELS_FOR_MOMENTS = 10_000_000


def _choose(labels: Labels, count: int, seed: int) -> Indices:
    """A random choice of examples that has the classes in their overall proportions."""
    random = np.random.RandomState(seed)  # NumPy promises never to change this generator's stream
    shuffled = random.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, class_starts, class_sizes = np.unique(labels[by_class], return_index=True, return_counts=True)
    rank_in_class = np.arange(len(labels)) - np.repeat(class_starts, class_sizes)
    # Each class is spread evenly from 0 to 1, so sorting interleaves the classes.
    position = (rank_in_class + 0.5) / np.repeat(class_sizes, class_sizes)
    order = np.argsort(position, kind="stable")
    # Sorting breaks ties by label. Where that would decide which classes appear at all, even steps from a
    # random start give each class a chance in step with its size.
    passed_over = order[count:][position[order[count:]] == position[order[:count][-1]]]
    if count < len(class_sizes) or (rank_in_class[passed_over] == 0).any():
        return by_class[(np.arange(count) * len(labels) + random.randint(len(labels))) // count]
    return by_class[order[:count]]


def hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    """A share of the examples, at least one, and the rest."""
    count = max(1, round(fraction * len(split)))
    if count >= len(split):
        raise InputError(f"holding out {fraction:g} of {len(split)} images leaves none to train on")
    chosen = np.sort(_choose(split.labels, count, seed))
    held_out = replace(split.subset(chosen), origin=f"held out of {split.origin.removeprefix('from ')}")
    return held_out, split.subset(np.delete(np.arange(len(split)), chosen))


def at_most(split: Split, count: int | None, seed: int) -> Split:
    """A sample of the examples in their former order, if there are more than `count`."""
    if count is None or count >= len(split):
        return split
    chosen = split.subset(np.sort(_choose(split.labels, count, seed)))
    return replace(chosen, origin=f"{split.origin} (a sample of {len(split):,})")


def _divide(splits: dict[str, Split], config: DataConfig) -> tuple[Split, Split | None, Split]:
    """The training, validation and test splits. Those that are missing are held out of training."""
    if "train" not in splits:
        raise InputError(f"{config.source} has no training split")
    seed = config.split_seed
    train, validation, test = splits["train"], splits.get("validation"), splits.get("test")
    if test is None:  # as in ImageNet, a lone validation split is reported, so it must not also choose
        test, validation = validation, None
    if test is None:
        test, train = hold_out(train, config.test_fraction, seed)
    test, train = at_most(test, config.test_limit, seed), at_most(train, config.train_limit, seed)
    if not config.validation_fraction:
        validation = None
    elif validation is None:
        validation, train = hold_out(train, config.validation_fraction, seed)
    return train, validation, test


def _apart_from(train: Split, scored: list[Split | None], trained_on: Collection[str]) -> Split:
    """`train` without its copies of scored images, unless a stored run was started with them."""
    kept = without_copies(train, [split for split in scored if split is not None])
    if len(kept) == len(train) or (trained_on and train.fingerprint in trained_on):
        return train
    return replace(kept, origin=f"{train.origin}, less {len(train) - len(kept):,} that are also scored")


def _class_names(source: Source, where: str) -> Names:
    """The names of the classes, once each label is known to stand for one."""
    names = names_of(Labelling(source.main.labels, source.class_names), where)
    for name, part in source.parts.items():
        outside = part.labels[(part.labels < 0) | (part.labels >= len(names))]
        if outside.size:
            raise InputError(
                f"{where}: {name} has the label {outside[0]}, outside the classes 0 to {len(names) - 1}"
            )
    return names


def _shaped(part: Part, shape: Shape, scale: PixelScale, config: DataConfig) -> Split:
    whole = Split.whole(to_shape(part.images, shape, scale, config), part.labels)
    return replace(whole, origin=f"from {part.origin}")


def _channel_moments(train: Split, config: DataConfig) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and standard deviation that the config gives, or else those of some training images."""
    _, height, width, channels = train.store.shape
    mean, std = config.mean, config.std
    if mean is None or std is None:
        count = max(32, _PIXELS_FOR_MOMENTS // (height * width))
        sample = train.sample(min(count, 256) if isinstance(train.store, LazyImages) else count)
        white = 255 if sample.dtype == np.uint8 else 1
        planes = [sample[..., channel] for channel in range(channels)]
        mean = mean or tuple(float(plane.mean(dtype=np.float64)) / white for plane in planes)
        # A constant channel must not divide by zero.
        std = std or tuple(float(plane.std(dtype=np.float64)) / white or 1.0 for plane in planes)
    for key, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, channels):
            raise InputError(f"data.{key} has {len(values)} values, but the images have {channels} channels")
    return mean, std


def _mixed_in(config: DataConfig, train: Split, known: Preprocessing) -> Split | None:
    if not (config.mix_ratio and config.mix_source):
        return None
    own_keys: dict[str, object] = {"layout": None, "splits": {}, "value_range": None}
    other = config.model_copy(update={"source": config.mix_source, **own_keys})
    part = read_source(other).main
    if known.value_range:
        scale = scales.scale_of_run(part, known, other)
    else:
        scale = scales.choose_scale({"mixed-in": part}, other)
    split = _shaped(part, known.image_shape, replace(scale, as_floats=train.store.dtype != np.uint8), other)
    if split.store.dtype != train.store.dtype:
        raise InputError(f"data.mix_source holds {split.store.dtype} and data.source {train.store.dtype}")
    return replace(split, labels=np.full(len(split), NO_LABEL, np.int32), origin=f"from {config.mix_source}")


def load_dataset(config: DataConfig, trained_on: Collection[str] = ()) -> Dataset:
    """Reads `config.source`, and holds out whichever of the test and validation splits it lacks.

    The shape, the classes, the scale and the normalisation come from the training images alone. Where more
    than a few validation or test images are also training images, training goes without them. Guesses are
    logged, and so are warnings of data that is left out.

    Args:
      config: The data settings.
      trained_on: The `Split.fingerprint` of the training images of stored runs that are to go on. A run that
        was started with copies of scored images gets them again.

    Returns:
      The splits, with the preprocessing that a network trained on them needs.

    Raises:
      InputError: The source is missing, damaged, too large, or does not suit the settings, or all the
        training images of a class are also scored.

    Example:
      >>> dataset = load_dataset(DataConfig(source="digits"))
      >>> len(dataset.train), len(dataset.validation), len(dataset.test)
      (1294, 144, 359)
      >>> dataset.train.images().shape, dataset.num_classes
      ((1294, 8, 8, 1), 10)
    """
    source, where = read_source(config), config.source
    if "train" not in source.parts:
        raise InputError(f"{where} has no training split")
    names = _class_names(source, where)
    if len(names) < 2:
        raise InputError(f"{where} has one class; classification needs at least two")
    scale = scales.choose_scale(source.parts, config)
    shape = choose_shape(source.main.images, scale, config)
    splits = {name: _shaped(part, shape, scale, config) for name, part in source.parts.items()}
    if config.stream and not isinstance(splits["train"].store, LazyImages):
        raise InputError(f"data.stream is for image folders, Parquet and TFDS; {where} holds arrays")
    scales.check_splits_agree(splits, scale, where)

    offered, validation, test = _divide(splits, config)
    train = _apart_from(offered, [test, validation], trained_on)
    if lost := [repr(names[label]) for label in np.setdiff1d(offered.labels, train.labels)]:
        raise InputError(
            f"{where}: every training image of the class {notes.listed(lost)} is also a validation or test "
            "image, so no score would say how it does on new ones. Remove the copies, and jaxgate holds out "
            "any split that is then missing"
        )
    if len(train) < len(offered):
        copies = notes.counted(len(offered) - len(train))
        notes.warn(f"{where}: leaving {copies} out of training, as copies of validation or test images")
    mean, std = _channel_moments(train, config)
    preprocessing = Preprocessing(
        image_shape=shape,
        mean=mean,
        std=std,
        **Resizing.of(config)._asdict(),
        value_range=scale.value_range,
        standardised=scale.standardised,
        class_names=names,
    )
    warn_of_lookalikes(names, where)
    if empty := [repr(names[label]) for label in np.setdiff1d(np.arange(len(names)), train.labels)]:
        hint = "; its labels seem to count from 1" if empty == ["'0'"] and not config.train_limit else ""
        notes.warn(f"{where} leaves no training image of the class {notes.listed(empty)}{hint}")
    for kind, split in (("validation", validation), ("test", test)):
        if split is not None and (said := train.index.overlap_of(split.index).describe(kind)):
            notes.warn(f"{where}: {said}")
    return Dataset(train, validation, test, preprocessing, _mixed_in(config, train, preprocessing), where)


def _resized_as_known(config: DataConfig, known: Preprocessing) -> DataConfig:
    return config.model_copy(update=Resizing.of(known)._asdict())


def _for_network(part: Part, config: DataConfig, known: Preprocessing) -> Split:
    scale = scales.scale_of_run(part, known, config)
    split = _shaped(part, known.image_shape, scale, _resized_as_known(config, known))
    scales.warn_if_unlike_run(split, scale, known, config.source)
    return split


def _with_known_classes(source: Source, name: str, known: Preprocessing, where: str) -> Part:
    labelling = Labelling(source.parts[name].labels, _class_names(source, where))
    return replace(source.parts[name], labels=relabel(labelling, known.class_names, where, of_a_run=True))


def load_labelled(config: DataConfig, preprocessing: Preprocessing) -> Split:
    """Reads images to score a trained network on.

    Classes are matched by name. Where either side only numbers them, they are matched by position, and a
    warning says how.

    Args:
      config: The data settings, which name the source.
      preprocessing: The network's image shape, crop, scale and class names.

    Returns:
      The source's test split, or else its validation split, or else all of it. The labels are the
      network's class numbers.

    Raises:
      InputError: The source cannot be read, or has a class that the network does not know.

    Example:
      >>> from jaxgate.data import load_dataset
      >>> trained_on = load_dataset(DataConfig(source="digits")).preprocessing
      >>> len(load_labelled(DataConfig(source="digits", test_limit=100), trained_on))
      100
    """
    source = read_source(config)
    name = next(name for name in ("test", "validation", "train") if name in source.parts)
    if name == "train":
        notes.guess(f"{config.source} has no labelled test or validation split, so all of it is scored")
    part = _with_known_classes(source, name, preprocessing, config.source)
    return at_most(_for_network(part, config, preprocessing), config.test_limit, config.split_seed)


def load_again(config: DataConfig, known: Preprocessing, trained_on: Collection[str]) -> Dataset:
    """Divides a source as `load_dataset` does, but for a network that is already trained."""
    source, config = read_source(config), _resized_as_known(config, known)
    config = config.model_copy(update={"value_range": config.value_range or known.value_range})
    if config.value_range is None and isinstance(source.main.images, Encoded):
        scale = scales.scale_of_run(source.main, known, config)  # the run scales deep files by their types
    else:
        scale = scales.choose_scale(source.parts, config)
    parts = {name: _with_known_classes(source, name, known, config.source) for name in source.parts}
    splits = {name: _shaped(part, known.image_shape, scale, config) for name, part in parts.items()}
    train, validation, test = _divide(splits, config)
    return Dataset(_apart_from(train, [test, validation], trained_on), validation, test, known)


def load_unlabelled(images: Encoded, known: Preprocessing, config: DataConfig) -> Split:
    """Image files for a trained network, decoded on demand. `config.source` is what messages call them."""
    part = Part(images, np.full(len(images), NO_LABEL), config.source)
    return _for_network(part, config.model_copy(update={"stream": True}), known)
