"""Writes a table as Markdown, LaTeX or CSV. Users' text stays text in each."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}
_MARKDOWN_SYNTAX = re.compile(r"([\\`*_|<>\[\]&$~])")
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class Table(NamedTuple):
    """A table whose cells are already text."""

    title: str
    header: Sequence[str]
    rows: list[Sequence[str]]


def one_line(text: str) -> str:
    """Makes a user's text safe for a cell, a label or a terminal.

    Args:
      text: any text.

    Returns:
      The text, with one space for each run of spaces, line breaks and control characters.
    """
    return " ".join(_CONTROL_CHARACTERS.sub(" ", text).split())


def _markdown_text(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\1", one_line(text))


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_markdown_text, cells))} |"


def to_markdown(table: Table, notes: Sequence[str] = ()) -> str:
    """Writes a table under its own heading.

    Args:
      table: the table.
      notes: paragraphs to go under it.

    Returns:
      GitHub's Markdown.
    """
    lines = [f"## {_markdown_text(table.title)}", ""]
    lines += [_markdown_row(table.header), "|---" * len(table.header) + "|"]
    lines += map(_markdown_row, table.rows)
    for note in notes:
        lines += ["", _markdown_text(note)]
    return "\n".join(lines) + "\n"


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in one_line(text))


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(_latex_text, cells)) + r" \\"


def to_latex(table: Table, notes: Sequence[str] = ()) -> str:
    """Writes a `tabular`, which needs the booktabs package.

    Args:
      table: the table.
      notes: paragraphs to go under it. They are inside the `tabular`, so that a copy of it keeps them.

    Returns:
      LaTeX, with the title as a comment.
    """
    columns = len(table.header)
    lines = [f"% {one_line(table.title)}", rf"\begin{{tabular}}{{{'l' * columns}}}", r"\toprule"]
    lines += [_latex_row(table.header), r"\midrule", *map(_latex_row, table.rows), r"\bottomrule"]
    for note in notes:
        lines.append(rf"\multicolumn{{{columns}}}{{p{{0.9\linewidth}}}}{{{_latex_text(note)}}} \\")
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"


def _csv_cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA_START.match(value) else value


def to_csv(records: Sequence[Mapping[str, object]], columns: Sequence[str]) -> str:
    """Writes unrounded values. Text that a spreadsheet would run as a formula gets a leading apostrophe.

    Args:
      records: one for each row. A key that is absent or None gives an empty cell.
      columns: the keys to write.

    Returns:
      CSV, with a header.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for record in records:
        writer.writerow(_csv_cell(record.get(column)) for column in columns)
    return text.getvalue()
