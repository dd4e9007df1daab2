"""From a data config to splits."""

import numpy as np

from jaxgate.config import DataConfig
from jaxgate.data.dataset import NO_LABEL, Dataset, Preprocessing, Split
from jaxgate.data.decoding import LazyImages, choose_shape, to_shape
from jaxgate.data.images import Shape
from jaxgate.data.recognise import read_source
from jaxgate.data.source import MAX_CLASSES, Source
from jaxgate.errors import InputError

_PIXELS_FOR_MOMENTS = 10_000_000


def _balanced_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """A shuffle in which every prefix has the classes in their overall proportions."""
    random = np.random.RandomState(seed)  # NumPy promises never to change this generator's stream
    shuffled = random.permutation(len(labels))
    grouped = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[grouped], return_index=True, return_counts=True)
    rank = np.arange(len(labels)) - np.repeat(starts, counts)
    return grouped[np.argsort((rank + 0.5) / np.repeat(counts, counts), kind="stable")]


def _carve(split: Split, count: int, seed: int) -> tuple[Split, Split]:
    """`count` examples, stratified by class, and the rest."""
    order = _balanced_order(split.labels, seed)
    return split.subset(np.sort(order[:count])), split.subset(np.sort(order[count:]))


def _hold_out(split: Split, fraction: float, seed: int) -> tuple[Split, Split]:
    count = max(1, round(fraction * len(split)))
    if count >= len(split):
        raise InputError(f"holding out {fraction:g} of {len(split)} images leaves none to train on")
    return _carve(split, count, seed)


def _limit(split: Split, count: int | None, seed: int) -> Split:
    return split if count is None else _carve(split, count, seed)[0]


def _class_names(source: Source, where: str) -> tuple[str, ...]:
    known = source.parts.get("train") or next(iter(source.parts.values()))
    count = len(source.class_names) if source.class_names else int(known.labels.max()) + 1
    if count > MAX_CLASSES:
        raise InputError(f"{where} has labels up to {count - 1}; the limit is {MAX_CLASSES:,} classes")
    for name, part in source.parts.items():
        outside = part.labels[(part.labels < 0) | (part.labels >= count)]
        if outside.size:
            raise InputError(
                f"{where}: {name} has the label {outside[0]}, outside the classes 0 to {count - 1}"
            )
    return source.class_names or tuple(map(str, range(count)))


def _split(source: Source, name: str, shape: Shape, config: DataConfig) -> Split:
    part = source.parts[name]
    return Split.whole(to_shape(part.images, shape, config), part.labels)


def _channel_moments(train: Split, config: DataConfig) -> tuple[tuple[float, ...], tuple[float, ...]]:
    _, height, width, channels = train.store.shape
    mean, std = config.mean, config.std
    if mean is None or std is None:
        count = min(len(train), max(32, _PIXELS_FOR_MOMENTS // (height * width)))
        count = min(count, 256) if isinstance(train.store, LazyImages) else count
        sample = train.images(np.linspace(0, len(train) - 1, count).astype(int))
        scale = 255 if sample.dtype == np.uint8 else 1
        planes = [sample[..., channel] for channel in range(channels)]
        mean = mean or tuple(float(plane.mean(dtype=np.float64)) / scale for plane in planes)
        std = std or tuple(float(plane.std(dtype=np.float64)) / scale or 1.0 for plane in planes)
    for key, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, channels):
            raise InputError(f"data.{key} has {len(values)} values, but the images have {channels} channels")
    return mean, std


def _foreign(config: DataConfig, train: Split, shape: Shape) -> Split | None:
    if not (config.mix_ratio and config.mix_source):
        return None
    other = config.model_copy(update={"source": config.mix_source, "layout": None})
    source = read_source(other)
    split = _split(source, "train" if "train" in source.parts else next(iter(source.parts)), shape, other)
    if split.store.dtype != train.store.dtype:
        raise InputError(f"data.mix_source holds {split.store.dtype} and data.source {train.store.dtype}")
    return Split.whole(split.store, np.full(len(split), NO_LABEL))


def load_dataset(config: DataConfig) -> Dataset:
    """Reads `config.source`, and holds out whichever of the test and validation splits it lacks.

    The shape, the classes and the normalisation come from the training images alone.
    """
    source = read_source(config)
    if "train" not in source.parts:
        raise InputError(f"{config.source} has no training split")
    class_names = _class_names(source, config.source)
    if len(class_names) < 2:
        raise InputError(f"{config.source} has one class; classification needs at least two")
    shape = choose_shape(source.parts["train"].images, config)
    splits = {name: _split(source, name, shape, config) for name in source.parts}
    train, seed = splits["train"], config.split_seed
    if config.stream and not isinstance(train.store, LazyImages):
        raise InputError(f"data.stream is for image folders, Parquet and TFDS; {config.source} holds arrays")

    # As in ImageNet, a lone "validation" split is what gets reported, so it must not also choose.
    test = splits.get("test") or splits.pop("validation", None)
    if test is None:
        test, train = _hold_out(train, config.test_fraction, seed)
    train = _limit(train, config.train_limit, seed)
    validation = splits.get("validation") if config.validation_fraction else None
    if validation is None and config.validation_fraction:
        validation, train = _hold_out(train, config.validation_fraction, seed)

    mean, std = _channel_moments(train, config)
    preprocessing = Preprocessing(
        image_shape=shape, mean=mean, std=std, crop_fraction=config.crop_fraction, class_names=class_names
    )
    test = _limit(test, config.test_limit, seed)
    return Dataset(train, validation, test, preprocessing, _foreign(config, train, shape))


def load_labelled(config: DataConfig, preprocessing: Preprocessing) -> Split:
    """Images to score a trained network on: a source's test split, or else validation, or else all.

    Classes are matched by name, or by position where either side only numbers them.
    """
    config = config.model_copy(update={"crop_fraction": preprocessing.crop_fraction})
    source = read_source(config)
    names, known = _class_names(source, config.source), preprocessing.class_names
    part = next(name for name in ("test", "validation", "train") if name in source.parts)
    split = _limit(
        _split(source, part, preprocessing.image_shape, config), config.test_limit, config.split_seed
    )
    if set(names) <= set(known):
        index = {name: label for label, name in enumerate(known)}
        return Split(
            split.store, split.rows, np.array([index[name] for name in names], np.int32)[split.labels]
        )
    numbered = any(side == tuple(map(str, range(len(side)))) for side in (names, known))
    if not numbered or len(names) != len(known):
        stranger = next(name for name in names if name not in known)
        raise InputError(
            f"{config.source} has {len(names)} classes; {stranger!r} is not among the run's {len(known)}"
        )
    return split
