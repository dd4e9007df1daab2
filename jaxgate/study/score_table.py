"""Reads a table of scores as people have it: a row for each run, or a column for each arm."""

import csv
import io
import json
import os
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice, zip_longest

from bs4 import UnicodeDammit

from jaxgate._io.storage import as_path
from jaxgate._types import Json
from jaxgate.config.tables import check_depth, flatten
from jaxgate.errors import InputError, suggestion
from jaxgate.report.markup import one_line
from jaxgate.report.metrics import direction_of, words_in
from jaxgate.report.record import Seed, TrialResult
from jaxgate.study import numbers

MAX_BYTES = 50_000_000
MAX_ROWS = 100_000
MAX_SCORES = 400_000  # with a column for each arm, a row has several
UNNAMED = "score"  # the metric of a table with a column for each arm

_MOST_TITLE_ROWS = 50
_MOST_OTHER_METRICS = 10
_INDEX = re.compile(r"|#|index|level_\d+|unnamed: \d+|__index_level_\d+__")
_PREFIX = re.compile(r"^(metrics|params|tags|config|summary)\.")  # as MLflow and W&B name their columns
_SEEDS = ("seed", "random_seed", "fold")
_TASKS = {"dataset", "task", "env", "environment", "benchmark", "split"}
_BOOKKEEPING = {
    *(
        "id",
        "uri",
        "status",
        "state",
        "created",
        "updated",
        "start",
        "end",
        "date",
        "timestamp",
        "user",
        "host",
    ),
    *("hostname", "note", "notes", "tags", "sweep", "run"),
}


@dataclass(frozen=True)
class Columns:
    """What the user has said about a table. `judge_scores` describes each field."""

    baselines: Sequence[str]
    metric: str | None = None
    guards: Sequence[str] = ()
    arm: str | None = None
    seed: str | None = None
    task: str | None = None
    pool: Sequence[str] = ()
    decimal: str | None = None


@dataclass
class Scores:
    """A table's scores, by arm and task. Without labels, a run's seed is its place among its arm's."""

    metric: str
    trials: dict[tuple[str, str | None], list[TrialResult]]
    can_be_paired: bool
    in_percent: bool  # whether they were written with "%". They are held as shares
    task_column: str = ""
    warnings: list[str] = field(default_factory=list)
    paired_by_row: bool = False


@cache
def clean_name(text: str) -> str:
    """An arm's or a column's name, in the form in which names are matched."""
    return one_line(unicodedata.normalize("NFC", text).replace("\N{ZERO WIDTH NO-BREAK SPACE}", ""))


def _key(title: str) -> str:
    return clean_name(title).casefold()


@dataclass
class _Sheet:
    """A table's cells, as text."""

    titles: list[str]
    rows: dict[int, Sequence[str]]  # by line
    delimiter: str = ","
    decimal: str | None = None

    def cells(self, column: int) -> list[str]:
        return [row[column] if column < len(row) else "" for row in self.rows.values()]

    def find(self, title: str) -> int | None:
        for name in (_key, lambda text: _PREFIX.sub("", _key(text))):
            matches = [index for index, own in enumerate(self.titles) if name(own) == _key(title)]
            if len(matches) > 1:
                raise InputError(f"{len(matches)} columns are called {title!r}; rename or delete all but one")
            if matches:
                return matches[0]
        return None

    def column(self, title: str) -> int:
        if (index := self.find(title)) is None:
            raise InputError(f"there is no column {title!r}. {suggestion(title, filter(None, self.titles))}")
        return index

    def has_numbers(self, column: int) -> bool:
        cells = [cell for cell in self.cells(column) if cell.strip()][:100]
        return sum(map(numbers.is_number, cells)) >= max(1, sum(map(numbers.is_text, cells)))

    def scores(self, column: int) -> list[float | None]:
        cells = dict(zip(self.rows, self.cells(column), strict=True))
        return list(numbers.read_scores(cells, self.delimiter, self.decimal).values())


def _from_columns(columns: Mapping[object, Iterable[object]]) -> _Sheet:
    def text(cell: object) -> str:
        return {"True": "1", "False": "0"}.get(str(cell), str(cell))

    rows = islice(
        zip_longest(*([text(cell) for cell in each] for each in columns.values()), fillvalue=""), MAX_ROWS + 1
    )
    return _Sheet([clean_name(str(title)) for title in columns], dict(enumerate(rows, 1)), decimal=".")


def _from_json_lines(text: str) -> _Sheet:
    records = []
    for line, content in enumerate(islice(filter(str.strip, text.split("\n")), MAX_ROWS + 1), 1):
        try:
            check_depth(record := json.loads(content), f"line {line}")
            records.append(flatten(record))
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"line {line} is not a JSON object ({error})") from None
    titles = dict.fromkeys(key for record in records for key in record)
    return _from_columns({title: [record.get(title, "") for record in records] for title in titles})


def _from_csv(text: str) -> _Sheet:
    def reader(delimiter: str) -> Json:
        return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)

    def fit(delimiter: str) -> tuple[int, int, int, str]:
        """The rows that are as wide as the header, its width and its place. Title rows have fewer cells."""
        top = list(islice(reader(delimiter), _MOST_TITLE_ROWS))
        filled = [sum(bool(cell.strip()) for cell in row) for row in top]
        full = (place for place, count in enumerate(filled) if count >= max(2, max(filled) - 1))
        place = next(
            (place for place, row in enumerate(top) if {"arm", "seed"} <= set(map(_key, row))),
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
    return _Sheet(list(map(clean_name, header)), rows, delimiter)


def _read_sheet(table: Json) -> _Sheet:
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


def read_scores(table: Json, asked: Columns) -> Scores:
    """Raises InputError, which lists the columns, wherever the table could be read in more than one way."""
    where, titles = f"{table}: " * isinstance(table, str | os.PathLike), []
    try:
        sheet = _read_sheet(table)
        sheet.decimal, titles = sheet.decimal or asked.decimal, list(filter(None, sheet.titles))
        if not 0 < len(sheet.rows) <= MAX_ROWS:
            raise InputError(f"it has over {MAX_ROWS:,} rows" if sheet.rows else "it has no scores")
        if not asked.baselines:
            raise InputError("name the arm that the others face with --baseline")
        arm = sheet.column(asked.arm) if asked.arm else sheet.find("arm")
        if arm is None and clean_name(asked.baselines[0]) in sheet.titles:
            return _by_column(sheet, asked)
        return _by_row(
            sheet, asked, _column_of_the_baseline(sheet, asked.baselines[0]) if arm is None else arm
        )
    except InputError as error:
        listed = f" The columns are: {', '.join(titles[:60])}{', ...' * (len(titles) > 60)}" * bool(titles)
        raise InputError(f"{where}{str(error).removesuffix('.')}{'.' * bool(listed)}{listed}") from error
    finally:
        clean_name.cache_clear()


def _column_of_the_baseline(sheet: _Sheet, baseline: str) -> int:
    columns = {index: tuple(map(clean_name, sheet.cells(index))) for index in range(len(sheet.titles))}
    holding = {cells: index for index, cells in columns.items() if clean_name(baseline) in cells}
    if len(holding) != 1:
        what = "no column holds" if not holding else "several columns hold"
        raise InputError(
            f"{what} the baseline {baseline!r}. Check its name, or name the arms' column with --arm-column"
        )
    return next(iter(holding.values()))


def _labels(sheet: _Sheet, asked: Columns) -> tuple[int | None, int | None]:
    """The columns of the seeds and of the tasks."""
    found = (index for index in map(sheet.find, _SEEDS) if index is not None)
    seed = sheet.column(asked.seed) if asked.seed else next(found, None)
    return seed, sheet.column(asked.task) if asked.task else None


def _by_column(sheet: _Sheet, asked: Columns) -> Scores:
    """Turns a table with a column for each arm into one with a row for each run. Its rows are the pairs."""
    if asked.guards:
        raise InputError("a guard needs a row for each run, with a column for each metric")
    seed, task = _labels(sheet, asked)
    others = [
        i
        for i, title in enumerate(sheet.titles)
        if i not in (seed, task) and not _INDEX.fullmatch(_key(title))
    ]
    named = set(map(clean_name, asked.baselines))
    is_label = {"run", "trial", "repeat", "id", "question", "example", *_TASKS}
    labels = [
        index
        for index in others
        if sheet.titles[index] not in named
        and (
            _key(sheet.titles[index]) in is_label
            or any(numbers.is_text(cell) for cell in sheet.cells(index)[:1])
        )
    ]
    arms, kept = (
        [index for index in others if index not in labels],
        [i for i in (seed, task, *labels) if i is not None],
    )
    if len(arms) * len(sheet.rows) > MAX_SCORES:
        raise InputError(f"it has over {MAX_SCORES:,} scores")
    rows: list[tuple[int, list[str]]] = []
    for arm in arms:
        sheet.scores(arm)  # so that a fault is named with its line
        cells = sheet.cells(arm)
        while not kept and cells and not cells[-1].strip():  # a column that ends early has fewer runs
            cells.pop()
        sheet.column(sheet.titles[arm])
        for (line, row), cell in zip(sheet.rows.items(), cells or [""] * len(sheet.rows), strict=False):
            rows.append((line, [sheet.titles[arm], cell, *(row[i] if i < len(row) else "" for i in kept)]))
    titles = ["", asked.metric or UNNAMED, *(sheet.titles[index] for index in kept)]
    long = _Sheet(titles, dict(enumerate(row for _, row in rows)), sheet.delimiter, sheet.decimal)
    scores = _by_row(
        long,
        Columns(asked.baselines, titles[1], seed=asked.seed, task=asked.task, pool=asked.pool),
        0,
        [line for line, _ in rows],
    )
    lists = [[trial["metrics"][scores.metric] or 0 for trial in trials] for trials in scores.trials.values()]
    were_sorted = all(len(set(each)) > 4 and each in (sorted(each), sorted(each)[::-1]) for each in lists)
    if not scores.can_be_paired and not were_sorted and len(set(map(len, lists))) == 1:
        scores.can_be_paired, scores.paired_by_row = True, True
    return scores


def _by_row(sheet: _Sheet, asked: Columns, arm: int, lines: list[int] | None = None) -> Scores:
    seed, task = _labels(sheet, asked)
    lines, titles = lines or list(sheet.rows), sheet.titles
    others = [
        i
        for i, title in enumerate(titles)
        if i not in (arm, seed, task) and not _INDEX.fullmatch(_key(title))
    ]
    settings = [
        i
        for i in others
        if _key(titles[i]).startswith(("params.", "tags.")) or words_in(titles[i]) & _BOOKKEEPING
    ]
    numeric = [index for index in others if index not in settings and sheet.has_numbers(index)]
    guards = {name: sheet.column(name) for name in asked.guards}
    if asked.metric:
        metric = sheet.column(asked.metric)
    elif len(choices := [i for i in numeric if i not in guards.values()] or numeric or others) == 1:
        (metric,) = choices
    else:
        found = ", ".join(titles[index] for index in choices)
        raise InputError(
            f"choose the column of scores with --metric: {found}" if found else "it has no column of scores"
        )
    if metric in (arm, seed, task):
        raise InputError(f"--metric names the column of scores, which cannot be {titles[metric]!r}")
    for line, row in zip(lines, sheet.rows.values(), strict=True):
        if len(row) <= max(arm, metric) or not row[arm].strip():
            fault = (
                "names no arm" if len(row) > max(arm, metric) else "ends too soon; write NaN for a failed run"
            )
            raise InputError(f"line {line} {fault}")

    measured = {
        titles[metric]: sheet.scores(metric),
        **{name: sheet.scores(index) for name, index in guards.items()},
    }
    known = [i for i in numeric if direction_of(titles[i]) or _key(titles[i]).startswith("metrics.")]
    for index in [i for i in known if i not in (metric, *guards.values())][:_MOST_OTHER_METRICS]:
        with suppress(InputError):  # it is only shown
            measured[titles[index]] = sheet.scores(index)
    tasks = map(clean_name, sheet.cells(task)) if task is not None else [None] * len(lines)
    groups: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for place, key in enumerate(zip(map(clean_name, sheet.cells(arm)), tasks, strict=True)):
        groups[key].append(place)
    if task is not None and all(len(places) == 1 for places in groups.values()):  # the tasks are the pairs
        return _by_row(
            sheet,
            replace(
                asked,
                seed=asked.task,
                task=None,
                pool=[*asked.pool, *(titles[i] for i in [seed] if i is not None)],
            ),
            arm,
            lines,
        )

    pooled = set(map(sheet.column, asked.pool))
    unused = [
        i
        for i in others
        if i not in (metric, *guards.values(), *known, *pooled) and not words_in(titles[i]) & _BOOKKEEPING
    ]
    seed, warnings = _check_pooling(sheet, groups, unused, seed)
    labels = list(map(numbers.read_seed, sheet.cells(seed))) if seed is not None else []
    trials = {}
    for key, places in groups.items():
        seeds: Sequence[Seed] = [labels[place] for place in places] if labels else range(len(places))
        for label, count in Counter(seeds).items():
            if count > 1 or label == "":
                where = " and ".join([str(lines[place]) for place in places if labels[place] == label][:2])
                raise InputError(
                    f"seed {label} of {key[0]!r} is repeated, on lines {where}"
                    if label != ""
                    else f"line {where} has no seed"
                )
        rows = sorted(zip(seeds, places, strict=True), key=lambda row: (isinstance(row[0], str), row[0]))
        trials[key] = [
            TrialResult(seed=label, metrics={name: each[place] for name, each in measured.items()})
            for label, place in rows
        ]
    in_percent = any("%" in cell for cell in sheet.cells(metric))
    return Scores(
        titles[metric], trials, bool(labels), in_percent, "" if task is None else titles[task], warnings
    )


def _check_pooling(
    sheet: _Sheet, groups: dict[tuple[str, str | None], list[int]], unused: list[int], seed: int | None
) -> tuple[int | None, list[str]]:
    """An arm's rows must differ by chance alone. Returns the column of seeds, which it may find."""
    warnings = []
    for index in unused:
        title, cells = sheet.titles[index], sheet.cells(index)
        counts = [Counter(cells[place].strip() for place in places) for places in groups.values()]
        varies, shared = max(map(len, counts)) > 1, set.intersection(*map(set, counts)) - {""}
        once_each, alike = (
            all(max(each.values()) == 1 for each in counts),
            all(each.keys() == shared for each in counts),
        )
        names_tasks = bool(words_in(title) & _TASKS) and len(set(cells)) > 1
        if seed is None and varies and once_each and 2 * len(shared) > max(map(len, counts)):
            seed = index
            warnings.append(f"The runs are matched by the column {title!r}, as if its values were seeds.")
        elif names_tasks or (varies and alike and all(min(each.values()) > 1 for each in counts)):
            raise InputError(
                f"the rows differ in {title!r}, so they cannot be pooled. For a verdict on each of its "
                f"values and one overall, add --task-column {shlex.quote(title)}. If it is only chance, add "
                f"--pool {shlex.quote(title)}"
            )
        elif varies and not once_each and (not sheet.has_numbers(index) or _key(title).startswith("params.")):
            warnings.append(
                f"An arm's rows differ in {title!r}, and are pooled. If that is more than chance, use "
                "--task-column."
            )
    return seed, warnings
