"""Reads the cells of a table, from CSV, JSON lines, Parquet, a DataFrame or a mapping."""

import ast
import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import compress, islice, zip_longest

from bs4 import UnicodeDammit

from jaxgate._io.storage import as_path
from jaxgate._types import Json
from jaxgate.config.tables import check_depth, flatten
from jaxgate.errors import InputError, suggestion
from jaxgate.report.markup import one_line
from jaxgate.study import numbers

MAX_BYTES = 50_000_000
MAX_ROWS = 100_000
_MOST_TITLE_ROWS = 50
_PREFIX = re.compile(r"^(metrics|params|tags|config|summary)\.")  # as MLflow and W&B name their columns


@cache
def clean_name(text: str) -> str:
    """An arm's or a column's name, in the form in which names are matched."""
    return one_line(unicodedata.normalize("NFC", text).replace("\N{ZERO WIDTH NO-BREAK SPACE}", ""))


def name_key(title: str) -> str:
    """A column's name, whatever its case."""
    return clean_name(title).casefold()


@dataclass
class Sheet:
    """A table's cells, as text."""

    titles: list[str]
    rows: dict[int, Sequence[str]]  # by line
    delimiter: str = ","
    decimal: str | None = None

    def cells(self, column: int) -> list[str]:
        """One for each row."""
        return [row[column] if column < len(row) else "" for row in self.rows.values()]

    def find(self, title: str) -> int | None:
        """The column with that name, with or without a tracker's prefix."""
        for name in (name_key, lambda text: _PREFIX.sub("", name_key(text))):
            matches = [index for index, own in enumerate(self.titles) if name(own) == name_key(title)]
            if len(matches) > 1:
                raise InputError(f"{len(matches)} columns are called {title!r}; rename or delete all but one")
            if matches:
                return matches[0]
        return None

    def column(self, title: str) -> int:
        """As `find`, for one that must be there."""
        if (index := self.find(title)) is None:
            raise InputError(f"there is no column {title!r}. {suggestion(title, filter(None, self.titles))}")
        return index

    def has_numbers(self, column: int) -> bool:
        """Going by its first cells."""
        cells = [cell for cell in self.cells(column) if cell.strip()][:100]
        return sum(map(numbers.is_number, cells)) >= max(1, sum(map(numbers.is_text, cells)))

    def labels(self, column: int | None) -> list[str]:
        """In the form in which they are matched. A column that is not there has empty ones."""
        return [""] * len(self.rows) if column is None else [name_key(cell) for cell in self.cells(column)]

    def drop(self, unwanted: Iterable[object]) -> int:
        """Takes a flag for each row, and returns how many went."""
        lines = list(compress(self.rows, unwanted))
        for line in lines:
            del self.rows[line]
        return len(lines)

    def scores(self, column: int) -> list[float | None]:
        """With None for a failed run."""
        cells = dict(zip(self.rows, self.cells(column), strict=True))
        try:
            return list(numbers.read_scores(cells, self.delimiter, self.decimal).values())
        except InputError as error:
            raise InputError(f"in the column {self.titles[column]!r}, {error}") from None


def _from_columns(columns: Mapping[object, Iterable[object]]) -> Sheet:
    def text(cell: object) -> str:
        return {"True": "1", "False": "0"}.get(str(cell), str(cell))

    rows = islice(
        zip_longest(*([text(cell) for cell in each] for each in columns.values()), fillvalue=""), MAX_ROWS + 1
    )
    return Sheet([clean_name(str(title)) for title in columns], dict(enumerate(rows, 1)), decimal=".")


def _from_records(records: list[dict[str, Json]]) -> Sheet:
    titles = dict.fromkeys(key for record in records for key in record)
    return _from_columns({title: [record.get(title, "") for record in records] for title in titles})


def _from_json_lines(text: str) -> Sheet:
    records = []
    for line, content in enumerate(islice(filter(str.strip, text.split("\n")), MAX_ROWS + 1), 1):
        try:
            check_depth(record := json.loads(content), f"line {line}")
            records.append(flatten(record))
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"line {line} is not a JSON object ({error})") from None
    return _from_records(records)


def _from_csv(text: str) -> Sheet:
    def reader(delimiter: str) -> Json:
        return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)

    def fit(delimiter: str) -> tuple[int, int, int, str]:
        """The rows that are as wide as the header, its width and its place. Title rows have fewer cells."""
        top = list(islice(reader(delimiter), _MOST_TITLE_ROWS))
        filled = [sum(bool(cell.strip()) for cell in row) for row in top]
        full = (place for place, count in enumerate(filled) if count >= max(2, max(filled) - 1))
        place = next(
            (place for place, row in enumerate(top) if {"arm", "seed"} <= set(map(name_key, row))),
            next(full, None),
        )
        if place is None:
            return 0, 0, 0, delimiter
        is_titles = not all(numbers.is_number(cell) for cell in top[place][1:])
        return is_titles + sum(len(row) == len(top[place]) for row in top), len(top[place]), place, delimiter

    try:
        _, width, place, delimiter = max(map(fit, ",;\t|"))
        if not width:
            raise InputError(
                "it has no header. It should have one such as arm,seed,accuracy, and then a row for each run"
            )
        lines, rows = reader(delimiter), {}
        header = [cell.strip() for cell in next(islice(lines, place, None))]
        for cells in lines:
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"line {lines.line_num} has {len(cells)} cells, and the header has {width}; "
                    f"put quotes around a value that holds {delimiter!r}"
                )
            # Files that were joined repeat the header.
            if (
                "".join(cells).strip()
                and [cell.strip("\N{ZERO WIDTH NO-BREAK SPACE} ") for cell in cells] != header
            ):
                rows[lines.line_num] = cells
            if len(rows) > MAX_ROWS:
                break
    except csv.Error as error:
        raise InputError(f"it is not a CSV file ({error})") from error
    return Sheet(list(map(clean_name, header)), rows, delimiter)


def _with_dicts_spread(sheet: Sheet) -> Sheet:
    """W&B's API gives a run's config and summary as dicts, each in one cell."""
    for index, title in enumerate(list(sheet.titles)):
        if all(cell.startswith("{") for cell in sheet.cells(index)):
            with suppress(ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
                texts = (re.sub(r"(?<=: )-?(nan|inf)\b", "None", cell) for cell in sheet.cells(index))
                spread = _from_records([flatten({title: ast.literal_eval(text)}) for text in texts])
                width = len(sheet.titles)
                for (line, row), more in zip(sheet.rows.items(), spread.rows.values(), strict=True):
                    sheet.rows[line] = [*row[:width], *[""] * (width - len(row)), *more]
                sheet.titles += spread.titles
    return sheet


def _read(table: Json) -> Sheet:
    if isinstance(table, Mapping):
        return _from_columns(table)
    if hasattr(table, "columns"):  # a DataFrame, in which NaN also stands for an empty cell
        table = table.reset_index() if any(getattr(getattr(table, "index", None), "names", ())) else table
        sheet = _from_columns({title: table[title] for title in table.columns})
        sheet.rows = {
            line: ["" if cell in ("nan", "<NA>", "None") else cell for cell in row]
            for line, row in sheet.rows.items()
        }
        return sheet
    if not isinstance(table, str | os.PathLike):
        raise InputError(
            f"the scores must be a path, a DataFrame or {{arm: scores}}; got a {type(table).__name__}"
        )
    try:
        with as_path(table).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise InputError(
            f"it is over the limit of {MAX_BYTES // 10**6} MB; keep only the columns that are needed"
        )
    if data.startswith(b"PAR1"):
        import pyarrow.parquet

        try:
            parquet = pyarrow.parquet.ParquetFile(io.BytesIO(data))
            columns = (
                next(parquet.iter_batches(MAX_ROWS + 1)).to_pydict() if parquet.metadata.num_rows else {}
            )
        except (pyarrow.ArrowException, OSError) as error:
            raise InputError(f"it is a damaged Parquet file ({error})") from error
        return _from_columns(
            {title: ["" if cell is None else cell for cell in each] for title, each in columns.items()}
        )
    text = UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text or data.startswith(b"PK\x03\x04"):
        raise InputError(
            "it is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV, JSON lines or Parquet"
        )
    return (_from_json_lines if text.lstrip().startswith("{") else _from_csv)(text)


def read_sheet(table: Json) -> Sheet:
    """Takes a path, a DataFrame, or a mapping of columns."""
    return _with_dicts_spread(_read(table))
