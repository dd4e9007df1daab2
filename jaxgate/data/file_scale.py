"""Chooses the one scale on which all of a dataset's deep image files are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxgate._io.cache import cached_array
from jaxgate.data import notes
from jaxgate.data.deep_images import is_missing, read_content
from jaxgate.data.source import Encoded, ValueRange

_FILES_SAMPLED_FOR_STREAMING = 256
_USUAL_WHITES = (1, 255, 4095, 65535)


def is_usual(value_range: ValueRange | None) -> bool:
    """Whether a range is one that an 8-bit copy of an image is commonly made from."""
    return value_range is None or (value_range[0] == 0 and value_range[1] in _USUAL_WHITES)


class _Finding(NamedTuple):
    """One file that is more than a single 8-bit picture."""

    row: float
    has_more: float
    is_deep: float = False
    is_float: float = False
    low: float = np.nan
    high: float = np.nan
    has_missing: float = False


@dataclass(frozen=True)
class Survey:
    """What a look at some image files has found.

    Attributes:
      files: The number of files that were looked at.
      deep: Those that are deep, and have at least one value.
    """

    files: int
    deep: list[_Finding]

    @property
    def is_mostly_deep(self) -> bool:
        """Whether at least half of the files are deep."""
        return 2 * len(self.deep) >= self.files

    @property
    def extremes(self) -> ValueRange:
        """The lowest and the highest value in the deep files."""
        return min(file.low for file in self.deep), max(file.high for file in self.deep)

    def usual_range(self) -> ValueRange:
        """The first usual range that the values fit and fill a fair part of, or else their own."""
        low, high = self.extremes
        are_whole = not any(file.is_float for file in self.deep)
        for white in _USUAL_WHITES:
            if low >= 0 and high <= white and (are_whole or high > white / 16):
                return 0.0, float(white)
        return (low, high) if low < high else (low, low + 1)

    def suits_its_types(self) -> bool:
        """Whether no harm comes of reading 16 bits as 0 to 65535, and floats as 0 to 1 or 0 to 255."""
        whole = Survey(self.files, [file for file in self.deep if not file.is_float])
        floats = [file for file in self.deep if file.is_float]
        whole_fit = not whole.deep or whole.usual_range() == (0, 65535)
        floats_fit = all(file.high <= 1 for file in floats) or all(1 < file.high <= 255 for file in floats)
        return whole_fit and floats_fit and all(file.low >= 0 and not file.has_missing for file in floats)


def _look_at(images: Encoded, row: int) -> _Finding | None:
    content = read_content(images.read(row), images.name(row))
    if content.deep is None:
        return _Finding(row, True) if content.has_more else None
    values = content.deep.values
    known = values[~is_missing(values)]
    low, high = (known.min(), known.max()) if known.size else (np.nan, np.nan)
    return _Finding(
        row, content.has_more, True, values.dtype.kind == "f", low, high, known.size < values.size
    )


def survey(images: Encoded, stream: bool = False) -> Survey:
    """Finds the deep files and their values, and warns of whatever in them is not used.

    Args:
      images: The files.
      stream: Whether they will be streamed, in which case only some are looked at.
    """
    rows = range(0, len(images), max(1, len(images) // _FILES_SAMPLED_FOR_STREAMING) if stream else 1)

    def look() -> np.ndarray:
        return np.array([finding for row in rows if (finding := _look_at(images, row))], np.float64)

    findings = [
        _Finding(*fields) for fields in cached_array(["survey", images.signature, rows.step], look).tolist()
    ]
    if names := [images.name(int(file.row)) for file in findings if file.has_more]:
        notes.warn(f"using only the first page or frame, and at most three bands, of {notes.listed(names)}")
    if names := [images.name(int(file.row)) for file in findings if file.has_missing]:
        notes.warn(f"NaN, infinite and no-data pixels are read as black, in {notes.listed(names)}")
    return Survey(len(rows), [file for file in findings if not np.isnan(file.low)])


def _warn_of_mixed_scales(found: Survey, white: float, where: str) -> None:
    shallow = found.files - len(found.deep)
    if shallow:
        notes.warn(
            f"{where} mixes deep images with {notes.counted(shallow, '8-bit image')}, whose white is 255"
        )
    dim = sum(file.low >= 0 and 0 < file.high <= 1 and bool(file.is_float) for file in found.deep)
    if dim and white > 16:
        notes.warn(f"{where} has {notes.counted(dim)} from 0 to 1, where others reach {found.extremes[1]:g}")


def choose_range(training: Survey, others: Sequence[Survey], where: str) -> ValueRange | None:
    """Chooses the values that mean black and white in deep files, from the training split if it has any.

    Args:
      training: What the training files hold.
      others: What the files of each other split hold.
      where: What messages call the source.

    Returns:
      The two values. None if there are no deep files, or only strays that their own types describe.
    """
    deep = training.deep + [file for other in others for file in other.deep]
    everything = Survey(training.files + sum(other.files for other in others), deep)
    if not deep:
        return None
    is_of_one_type = len({file.is_float for file in training.deep}) == 1
    if everything.suits_its_types() and not (training.is_mostly_deep and is_of_one_type):
        notes.guess(
            f"Bringing {notes.counted(len(deep), 'deep image')} to 8 bits, by the full range of each type"
        )
        return None
    found = training if training.deep else everything
    (low, high), (black, white) = found.extremes, found.usual_range()
    notes.guess(
        f"The images' values run from {low:g} to {high:g}, so {black:g} is taken as black and {white:g} as "
        "white; data.value_range chooses otherwise"
    )
    _warn_of_mixed_scales(everything, white, where)
    return black, white
