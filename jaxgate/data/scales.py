"""One scale for a whole dataset: choosing it, using a run's again, and noticing images that are off it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxgate._io.cache import cached_array
from jaxgate.config import DataConfig
from jaxgate.data import notes
from jaxgate.data.dataset import Preprocessing, Split
from jaxgate.data.decoding import LazyImages, PixelScale, check_finite, surveyed_rows
from jaxgate.data.images import is_missing, read_deep
from jaxgate.data.source import Encoded, Images, Part, ValueRange
from jaxgate.errors import InputError

_USUAL_WHITES = (1, 255, 4095, 65535)
_IMAGES_COMPARED = 64
_LEAST_SHARED_SPAN = 0.6  # -1 to 1 and 0 to 1 share half of what they cover
_FAR_OFF = 8  # in standard deviations of the training pixels, or as a ratio of two of them
_FAR_OFF_IF_STANDARDISED = 2
_HOW_TO_GIVE_A_RANGE = "data.value_range, or --value-range for predict, gives the values of black and white"


def _is_standardised(array: Images) -> bool:
    return bool(array.min() < 0 or array.max() > 65535)


def _white_of_array(array: Images) -> float:
    high = array.max()
    return 1.0 if high <= 1 or _is_standardised(array) else 255.0 if high <= 255 else 65535.0


def _is_off_scale(array: Images, white: float, brightest_known: float = 0.0) -> bool:
    high = float(array.max())
    too_bright = _white_of_array(array) > white and high > _FAR_OFF * max(white, brightest_known)
    return too_bright or high <= 1 < white


def _scale_of_arrays(parts: Mapping[str, Part], config: DataConfig) -> PixelScale:
    arrays = {name: np.asarray(part.images) for name, part in parts.items()}
    deep = {name: array for name, array in arrays.items() if array.dtype != np.uint8}
    for name, array in deep.items():
        check_finite(array, f"{config.source}: {name}")
    if config.value_range or not deep:
        return PixelScale(config.value_range, is_deep=bool(deep))
    first_name, first = next(iter(deep.items()))
    white, standardised = _white_of_array(first), _is_standardised(first)
    for name, array in deep.items():
        if _is_off_scale(array, white, float(first.max())):
            raise InputError(
                f"{config.source}: {name} reaches {array.max():g}: not the training images' scale"
            )
    reading = "they are kept as they are" if standardised else f"{white:g} is taken as white"
    notes.guess(
        f"The {first_name} values run from {first.min():g} to {first.max():g}, so {reading}; "
        "data.value_range chooses otherwise"
    )
    return PixelScale((0.0, white), standardised=standardised, is_deep=True)


class _File(NamedTuple):
    """A file that is more than one 8-bit picture. All is floats, as the cache holds it."""

    row: float
    has_more: float
    is_float: float = False
    low: float = np.nan
    high: float = np.nan
    has_missing: float = False


def _survey(images: Encoded, stream: bool) -> tuple[list[_File], int]:
    """The deep files, and the number of 8-bit ones. It warns of whatever in them is not used."""
    rows = surveyed_rows(images, stream)

    def look() -> np.ndarray:
        files = []
        for row in rows:
            deep, has_more = read_deep(images.read(row), images.name(row))
            if deep:
                known = deep.values[~is_missing(deep.values)]
                low, high = (known.min(), known.max()) if known.size else (np.nan, np.nan)
                is_float, has_missing = deep.values.dtype.kind == "f", known.size < deep.values.size
                files.append(_File(row, has_more, is_float, low, high, has_missing))
            elif has_more:
                files.append(_File(row, True))
        return np.array(files, np.float64)

    files = [*map(_File._make, cached_array(["deep files", images.signature, rows.step], look).tolist())]
    if names := [images.name(int(file.row)) for file in files if file.has_more]:
        notes.warn(f"using only the first page or frame, and at most three bands, of {notes.listed(names)}")
    if names := [images.name(int(file.row)) for file in files if file.has_missing]:
        notes.warn(f"NaN, infinite and no-data pixels are read as black, in {notes.listed(names)}")
    deep_files = [file for file in files if not np.isnan(file.low)]
    return deep_files, len(rows) - len(deep_files)


def _extremes(files: Sequence[_File]) -> ValueRange:
    return min(file.low for file in files), max(file.high for file in files)


def _range_of_files(files: Sequence[_File]) -> ValueRange:
    """The first usual range that the values fit and fill a fair part of, or else their own."""
    low, high = _extremes(files)
    are_whole = not any(file.is_float for file in files)
    for white in _USUAL_WHITES:
        if low >= 0 and high <= white and (are_whole or high > white / 16):
            return 0.0, float(white)
    return (low, high) if low < high else (low, low + 1)


def _suit_their_types(files: Sequence[_File]) -> bool:
    """Whether no harm comes of reading 16 bits as 0 to 65535, and floats as 0 to 1 or 0 to 255."""
    whole, floats = [file for file in files if not file.is_float], [file for file in files if file.is_float]
    whole_fit = not whole or _range_of_files(whole) == (0, 65535)
    floats_fit = all(file.high <= 1 for file in floats) or all(1 < file.high <= 255 for file in floats)
    return whole_fit and floats_fit and all(file.low >= 0 and not file.has_missing for file in floats)


def choose_scale(parts: Mapping[str, Part], config: DataConfig) -> PixelScale:
    """The scale of all the splits of a source. `data.value_range` decides, or else the first split."""
    encoded = [part.images for part in parts.values() if isinstance(part.images, Encoded)]
    if not encoded:
        return _scale_of_arrays(parts, config)
    surveys = [_survey(images, config.stream) for images in encoded]
    training, shallow_in_training = surveys[0]
    deep, shallow = [file for files, _ in surveys for file in files], sum(count for _, count in surveys)
    is_mostly_deep = len(training) >= shallow_in_training
    if config.value_range or not deep:
        return PixelScale(config.value_range, as_floats=is_mostly_deep, is_deep=bool(deep))
    if _suit_their_types(deep) and not (is_mostly_deep and len({file.is_float for file in training}) == 1):
        strays = notes.counted(len(deep), "deep image")
        notes.guess(f"Bringing {strays} to 8 bits, by the full range of each type")
        return PixelScale(is_deep=True)

    where, (low, high) = config.source, _extremes(training or deep)
    black, white = _range_of_files(training or deep)
    notes.guess(
        f"The images' values run from {low:g} to {high:g}, so {black:g} is taken as black and {white:g} as "
        "white; data.value_range chooses otherwise"
    )
    if shallow:
        notes.warn(
            f"{where} mixes deep images with {notes.counted(shallow, '8-bit image')}, whose white is 255"
        )
    dim = sum(file.low >= 0 and 0 < file.high <= 1 and bool(file.is_float) for file in deep)
    if dim and white > 16:
        notes.warn(f"{where} has {notes.counted(dim)} from 0 to 1, where others reach {_extremes(deep)[1]:g}")
    return PixelScale((black, white), as_floats=is_mostly_deep, is_deep=True)


def scale_of_run(part: Part, known: Preprocessing, config: DataConfig) -> PixelScale:
    """The scale on which a trained network is shown these images: its own, unless the config sets one."""
    value_range = config.value_range or known.value_range
    if isinstance(part.images, Encoded):
        deep, _ = _survey(part.images, config.stream)
        if value_range is None and not _suit_their_types(deep):
            low, high = _extremes(deep)
            notes.warn(
                f"{config.source} has values from {low:g} to {high:g}, and the run has no scale for deep "
                "images. Whole numbers are read from 0 to 65535, and floats from 0 to 1 or 255; the rest "
                f"is clipped. {_HOW_TO_GIVE_A_RANGE}"
            )
        return PixelScale(value_range, as_floats=bool(deep and value_range), is_deep=bool(deep))
    if part.images.dtype == np.uint8:
        return PixelScale()
    check_finite(part.images, config.source)
    is_guessed = not config.value_range and not known.standardised
    if value_range and is_guessed and _is_off_scale(part.images, value_range[1]):
        notes.warn(f"{config.source} is not on the run's scale, whose white is {value_range[1]:g}")
        value_range = None
    return (
        PixelScale(value_range, is_deep=True) if value_range else _scale_of_arrays({"scored": part}, config)
    )


def _unit_sample(split: Split) -> Images:
    images = split.sample(_IMAGES_COMPARED)
    return images / np.float32(255) if images.dtype == np.uint8 else images


def _span(split: Split) -> ValueRange:
    """The range of a split's pixels, without the few most extreme."""
    low, high = np.percentile(_unit_sample(split), (1, 99))
    return float(low), float(high)


def _brightest_byte(split: Split) -> int:
    return round(255 * float(_unit_sample(split).max()))


def check_splits_agree(splits: Mapping[str, Split], scale: PixelScale, where: str) -> None:
    """Warns of a split whose values are unlike training's, and refuses if only one is standardised."""
    train = splits["train"]
    others = {name: split for name, split in splits.items() if name != "train"}
    if not scale.is_deep:
        # 8-bit splits differ where only one was divided by 255. That is not worth decoding a stream for.
        for name, split in () if isinstance(train.store, LazyImages) else others.items():
            own, theirs = _brightest_byte(split), _brightest_byte(train)
            if 0 < _FAR_OFF * min(own, theirs) < max(own, theirs):
                notes.warn(
                    f"{where}: {name} is not on the training images' scale. "
                    f"Its pixels reach {own}, and theirs reach {theirs}"
                )
        return
    low, high = _span(train)
    for name, split in others.items():
        its_low, its_high = _span(split)
        shared, covered = min(high, its_high) - max(low, its_low), max(high, its_high) - min(low, its_low)
        if shared >= _LEAST_SHARED_SPAN * covered:
            continue
        message = (
            f"{where}: {name} is not on the training images' scale. On one scale, most of its pixels lie "
            f"from {its_low:.3g} to {its_high:.3g}, and most of theirs from {low:.3g} to {high:.3g}"
        )
        if scale.standardised and np.uint8 in (train.store.dtype, split.store.dtype):
            raise InputError(f"{message}. Save both alike, or give data.value_range")
        notes.warn(message)


def _unlikeness(split: Split, scale: PixelScale, known: Preprocessing) -> str | None:
    if not scale.is_deep:
        if known.value_range is None:
            is_too_dark = 255 * max(known.mean) > _FAR_OFF and _brightest_byte(split) == 1
            return "its 8-bit pixels are all 0 or 1, where white is 255" if is_too_dark else None
        black, white = known.value_range
        if known.standardised or black or white not in _USUAL_WHITES:  # no usual source of an 8-bit copy
            return "it has 8-bit images, and the run was trained on values of another scale"
    low, high = _span(split)
    if known.standardised and low >= 0 and high <= 1:
        return "its values lie from 0 to 1, and the run was trained on standardised values"
    if not known.standardised and low < -0.25:
        return "many of its values lie below the run's black"
    seen = known.normalise(_unit_sample(split))
    mean, spread = float(seen.mean()), float(seen.std())
    factor = _FAR_OFF_IF_STANDARDISED if known.standardised else _FAR_OFF
    is_too_flat = scale.is_deep and spread < 1 / factor  # an 8-bit image may simply be blank
    if abs(mean) > factor or spread > factor or is_too_flat:
        return f"normalised, its pixels have a mean of {mean:.3g} and a spread of {spread:.3g}, not 0 and 1"
    return None


def warn_if_unlike_run(split: Split, scale: PixelScale, known: Preprocessing, where: str) -> None:
    """Warns if images would reach a network with values unlike those that it was trained on."""
    if cause := _unlikeness(split, scale, known):
        hint = f". {_HOW_TO_GIVE_A_RANGE}" if scale.is_deep else ""
        notes.warn(f"{where} may not be on the run's scale: {cause}{hint}")
