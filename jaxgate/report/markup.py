"""Writes a table as Markdown, CSV or LaTeX. Users' text stays text in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

_MARKDOWN_SYNTAX = re.compile(r"([\\`*_|<>\[\]&$~])")
_NUMBER = r"[+-]?[0-9][0-9,./]{0,15}(e[+-][0-9]+)?"
_NUMBER_CELL = re.compile(f"-|{_NUMBER}(( to | ± ){_NUMBER})?")
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Table(NamedTuple):
    """A table whose cells are already text."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def one_line(text: str) -> str:
    """A user's text, with one space for each run of spaces, line breaks and control characters."""
    return " ".join(_CONTROL_CHARACTERS.sub(" ", text).split())


def is_number_cell(text: str) -> bool:
    """Whether a cell holds a number, a count such as "4/5", an interval, or the dash that stands for none."""
    return bool(_NUMBER_CELL.fullmatch(text))


def markdown_text(text: str) -> str:
    """A user's text on one line, with all that Markdown would act on escaped."""
    return _MARKDOWN_SYNTAX.sub(r"\\\1", one_line(text))


def to_markdown(table: Table, notes: Sequence[str] = ()) -> str:
    """The table under its own heading, with a paragraph for each note."""
    header, *rows = (f"| {' | '.join(map(markdown_text, row))} |" for row in (table.header, *table.rows))
    body = "\n".join([header, "|---" * len(table.header) + "|", *rows])
    return "\n\n".join([f"## {markdown_text(table.title)}", body, *map(markdown_text, notes)]) + "\n"


def to_csv(records: Iterable[Mapping[str, object]], columns: Sequence[str]) -> str:
    """Unrounded values. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for record in records:
        cells = map(record.get, columns)
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell for cell in cells
        )
    return text.getvalue()


_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
_GREEK_LETTERS = "alpha beta gamma delta epsilon eta theta kappa lambda mu nu pi rho sigma tau phi psi omega"
_ESCAPES |= {
    unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('lambda', 'lamda')}"): f"$\\{name}$"
    for name in _GREEK_LETTERS.split()
}
# The accents that pdflatex has in its default font encoding, and the last letter that it knows them on.
_ACCENTED_LETTER = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_LAST_ACCENTED = "\N{LATIN SMALL LETTER Z WITH CARON}"

_SHORT = 14  # characters. A longer word may break, and a column with a longer cell wraps
_PIECE_OF_A_LONG_WORD = re.compile(r"[^_.,/=-]{1,5}[_.,/=-]?|.")
_LINE = 70  # the characters across an article's text
_MOST_LINES = 40  # a `tabular` cannot break across pages, so a longer table is written as several

# With these, a table compiles without booktabs and graphicx too, though it is then never scaled.
_OPENING = r"""\begingroup\footnotesize\setlength{\tabcolsep}{0.4em}
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}\providecommand{\bottomrule}{\hline}
\providecommand{\resizebox}[3]{#3}"""
_SHRINK_TO_FIT = r"\par\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def _can_be_set(character: str) -> bool:
    if character.isascii() or character in _ESCAPES:
        return True
    decomposed = unicodedata.normalize("NFD", character)
    return character <= _LAST_ACCENTED and bool(_ACCENTED_LETTER.fullmatch(decomposed))


def _settable(text: str) -> str:
    """A character that pdflatex lacks is named."""
    composed = unicodedata.normalize("NFC", one_line(text))
    return "".join(letter if _can_be_set(letter) else f"(U+{ord(letter):04X})" for letter in composed)


def _latex_text(text: str) -> str:
    words = []
    for word in _settable(text).split():
        pieces = [word] if len(word) <= _SHORT else _PIECE_OF_A_LONG_WORD.findall(word)
        words.append(r"\penalty500{}".join("".join(_ESCAPES.get(c, c) for c in piece) for piece in pieces))
    return re.sub("-(?=-)", "-{}", " ".join(words))  # two hyphens would become a dash


def to_latex(table: Table, notes: Sequence[str] = ()) -> str:
    """For `\\input`, in a float or not. Long text wraps, and a table that is still too wide shrinks."""
    columns = [list(map(_settable, column)) for column in zip(table.header, *table.rows, strict=True)]
    numeric = [all(map(is_number_cell, cells)) for _, *cells in columns]
    lengths = [max(map(len, column)) for column in columns]
    wraps = [
        len(c[0]) > _SHORT if n else size > _SHORT
        for c, n, size in zip(columns, numeric, lengths, strict=True)
    ]
    room = _LINE - sum(1.5 + size * (not wrapped) for size, wrapped in zip(lengths, wraps, strict=True))
    width = max(_SHORT - 2, room / max(1, sum(wraps)))  # of a column that wraps

    def line(cells: Sequence[str]) -> str:
        written = []
        for text, is_numeric, wrapped in zip(cells, numeric, wraps, strict=True):
            cell = _latex_text(text)
            if is_numeric and is_number_cell(text):
                cell = "--" if text == "-" else re.sub("(?<!e)-", "$-$", cell)
            written.append((r"\raggedleft " if is_numeric else r"\raggedright ") * wrapped + cell)
        return " & ".join(written) + r" \tabularnewline"

    pages: dict[int, list[str]] = {}
    height = 0.0
    for row in table.rows:
        height += max(1, 1.5 * max(len(_settable(text)) for text in row) / width)
        pages.setdefault(int(height // _MOST_LINES), []).append(line(row))
    specifiers = "".join(
        f"p{{{0.55 * min(width, size):.1f}em}}" if wrapped else "r" if is_numeric else "l"
        for size, is_numeric, wrapped in zip(lengths, numeric, wraps, strict=True)
    )
    lines = [f"% {one_line(table.title)}", _OPENING]
    for rows in pages.values():
        lines += [
            _SHRINK_TO_FIT,
            rf"\begin{{tabular}}{{@{{}}{specifiers}@{{}}}}",
            r"\toprule",
            line(table.header),
        ]
        lines += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}\par\smallskip"]
    lines += [rf"{{\raggedright {_latex_text(note)}\par}}" for note in notes]
    return "\n".join([*lines, r"\endgroup\medskip"]) + "\n"
