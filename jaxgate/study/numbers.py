"""Reads the numbers in a table of scores, as spreadsheets, pandas and R write them."""

import math
import re
from collections.abc import Mapping

from jaxgate.errors import InputError

_NOT_FINITE = {
    *("", "nan", "na", "n/a", "<na>", "null", "none", "inf", "infinity", "∞"),
    *("#n/a", "#nv", "#num!", "#div/0!", "#value!"),
}
_OTHER_MARK = {".": ",", ",": "."}
_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,20})(?:[.,]0+)?")


def _pattern(decimal_mark: str) -> re.Pattern[str]:
    mark = re.escape(decimal_mark)
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[decimal_mark]} '][0-9]{{3}})+"
    digits = rf"(?:{grouped}|[0-9]+)(?:{mark}[0-9]*)?|{mark}[0-9]+"
    return re.compile(rf"(?P<number>[+-]?(?:{digits})(?:[eE][+-]?[0-9]+)?) ?(?P<percent>%?)")


_NUMBER = {mark: _pattern(mark) for mark in _OTHER_MARK}


def _plain(cell: str) -> str:
    """The cell, with typographic signs and spaces as their ASCII forms."""
    text = cell.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return " ".join(text.split())


def _is_not_finite(text: str) -> bool:
    return text.casefold().lstrip("+-") in _NOT_FINITE and text not in ("+", "-")


def _read(text: str, decimal_mark: str) -> float | None:
    """None if the text is no number with this decimal mark."""
    match = _NUMBER[decimal_mark].fullmatch(text)
    if match is None:
        return None
    ungrouped = re.sub(f"[{_OTHER_MARK[decimal_mark]} ']", "", match["number"])
    value = float(ungrouped.replace(decimal_mark, "."))
    return value / 100 if match["percent"] else value


def _marks_that_read(text: str) -> list[str]:
    return [mark for mark in _NUMBER if _NUMBER[mark].fullmatch(text)]


def is_number(cell: str) -> bool:
    """With either decimal mark."""
    return bool(_marks_that_read(_plain(cell)))


def is_text(cell: str) -> bool:
    """Whether it is neither a number nor the mark of a failed run."""
    return not is_number(cell) and not _is_not_finite(_plain(cell))


def read_seed(cell: str) -> int | str:
    """A whole number, which pandas may have written as "3.0", or else any label."""
    text = _plain(cell)
    match = _WHOLE_NUMBER.fullmatch(text)
    return text if match is None or _COULD_BE_THOUSANDS.fullmatch(text) else int(match[1])


def _find_decimal_mark(texts: Mapping[int, str], delimiter: str) -> str:
    """The mark that the column's own numbers show, or else the one that goes with the delimiter."""
    shown_on_line: dict[str, int] = {}
    for line, text in texts.items():
        marks = _marks_that_read(text)
        if len(marks) == 1:
            shown_on_line.setdefault(marks[0], line)
    if len(shown_on_line) == 2:
        point, comma = shown_on_line["."], shown_on_line[","]
        raise InputError(
            f"line {point} has a decimal point ({texts[point]!r}), and line {comma} has a decimal comma "
            f"({texts[comma]!r}); write every score in one way"
        )
    mark = next(iter(shown_on_line), "," if delimiter == ";" else ".")

    shows_thousands = any("." in text and "," in text for text in texts.values())
    for line, text in texts.items():
        digits = text.rstrip("% ")
        if _OTHER_MARK[mark] in text and _COULD_BE_THOUSANDS.fullmatch(digits) and not shows_thousands:
            whole, fraction = re.split("[.,]", digits)
            raise InputError(
                f"line {line}: {text!r} could be {whole}.{fraction} or {whole}{fraction}; name the file's "
                "decimal mark with --decimal point or --decimal comma"
            )
    return mark


def read_scores(
    cells: Mapping[int, str], delimiter: str, decimal_mark: str | None
) -> dict[int, float | None]:
    """Reads a column of scores. The whole column has one decimal mark. None stands for a failed run.

    >>> read_scores({2: "0,931", 3: "1,250", 4: "NaN"}, delimiter=";", decimal_mark=None)
    {2: 0.931, 3: 1.25, 4: None}
    """
    texts = {line: _plain(cell) for line, cell in cells.items()}
    numbers = {line: text for line, text in texts.items() if not _is_not_finite(text)}
    mark = decimal_mark or _find_decimal_mark(numbers, delimiter)
    in_percent = [line for line, text in numbers.items() if text.endswith("%")]

    scores: dict[int, float | None] = dict.fromkeys(cells)
    for line, text in numbers.items():
        score = _read(text, mark)
        if score is None:
            written = f" with {mark!r} as its decimal mark" if is_number(text) else ""
            raise InputError(
                f"line {line}: the score {cells[line]!r} is not a number{written}; write NaN for a failed run"
            )
        if in_percent and not text.endswith("%"):
            raise InputError(
                f"line {in_percent[0]} is a percentage, and line {line} ({text!r}) is not; "
                "write every score in one way"
            )
        scores[line] = score if math.isfinite(score) else None
    return scores
