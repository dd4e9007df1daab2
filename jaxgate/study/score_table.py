"""Reads a table of scores as people have it: a row for each run, or a column for each arm."""

import os
import re
import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import permutations

from jaxgate._types import Json
from jaxgate.errors import InputError
from jaxgate.report.metrics import direction_of, words_in
from jaxgate.report.record import Seed, TrialResult
from jaxgate.study import numbers
from jaxgate.study.sheets import MAX_ROWS, Sheet, clean_name, name_key, read_sheet

MAX_SCORES = 400_000  # with a column for each arm, a row has several
UNNAMED = "score"  # the metric of a table with a column for each arm

_MOST_OTHER_METRICS = 10
_INDEX = re.compile(r"|#|index|level_\d+|unnamed: \d+|__index_level_\d+__")
_SEEDS = ("seed", "random_seed", "fold")
_TASKS = words_in("dataset task env environment benchmark split")
_TUNED = words_in("lr learning decay dropout batch optimizer")
_BOOKKEEPING = words_in(
    "id uri status state created updated start end date timestamp user host hostname note notes tags "
    "sweep run"
)
_SUMMARIES = words_in(
    "mean average avg std sd stdev stddev deviation variance sem median "
    "min minimum max maximum total sum count"
)
_OR_IN_SUMMARIES = _SUMMARIES | words_in("standard dev var se err error ci")  # alone, these may be names
_DIFFERENCES = words_in("diff difference delta gain gap improvement change ratio")
_OR_IN_DIFFERENCES = _DIFFERENCES | words_in("abs absolute rel relative in pp pts points acc accuracy score")
_NUMBERED = re.compile(r"(run|seed|fold|rep|repeat|trial)?[ _#-]*[0-9]+([.,]0+)?")
_SUMS_UP = "sums up other runs, or is of no arm,"
_FAILED, _UNFINISHED = words_in("failed killed crashed"), words_in("running scheduled pending preempted")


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


def read_scores(table: Json, asked: Columns) -> Scores:
    """Raises InputError, which lists the columns, wherever the table could be read in more than one way."""
    where, titles = f"{table}: " * isinstance(table, str | os.PathLike), []
    try:
        sheet = read_sheet(table)
        sheet.decimal, titles = sheet.decimal or asked.decimal, list(filter(None, sheet.titles))
        if not 0 < len(sheet.rows) <= MAX_ROWS:
            raise InputError(f"it has over {MAX_ROWS:,} rows" if sheet.rows else "it has no scores")
        if not asked.baselines:
            raise InputError("name the arm that the others face with --baseline")
        arm = sheet.column(asked.arm) if asked.arm else sheet.find("arm")
        if arm is None and clean_name(asked.baselines[0]) in sheet.titles:
            return _by_column(sheet, asked)
        arm = _column_of_the_baseline(sheet, asked.baselines[0]) if arm is None else arm
        warnings = _keep_ended_runs(sheet, asked, arm)
        scores = _by_row(sheet, asked, arm)
        return replace(scores, warnings=warnings + scores.warnings)
    except InputError as error:
        listed = f" The columns are: {', '.join(titles[:60])}{', ...' * (len(titles) > 60)}" * bool(titles)
        raise InputError(f"{where}{str(error).removesuffix('.')}{'.' * bool(listed)}{listed}") from error
    finally:
        clean_name.cache_clear()


def _column_of_the_baseline(sheet: Sheet, baseline: str) -> int:
    columns = {index: tuple(map(clean_name, sheet.cells(index))) for index in range(len(sheet.titles))}
    holding = {cells: index for index, cells in columns.items() if clean_name(baseline) in cells}
    if len(holding) != 1:
        what = "no column holds" if not holding else "several columns hold"
        raise InputError(
            f"{what} the baseline {baseline!r}. Check its name, or name the arms' column with --arm-column"
        )
    return next(iter(holding.values()))


def _labels(sheet: Sheet, asked: Columns) -> tuple[int | None, int | None]:
    """The columns of the seeds and of the tasks."""
    found = (index for index in map(sheet.find, _SEEDS) if index is not None)
    seed = sheet.column(asked.seed) if asked.seed else next(found, None)
    return seed, sheet.column(asked.task) if asked.task else None


def _states(sheet: Sheet) -> list[str]:
    """Each run's, as MLflow and W&B give it."""
    return sheet.labels(
        next((i for i, title in enumerate(sheet.titles) if name_key(title) in ("status", "state")), None)
    )


def _drop_summaries(sheet: Sheet, column: int | None) -> int:
    """Rows such as "Mean" or "Std. dev.". Among numbered rows, any other word might be one too."""
    labels = sheet.labels(column)
    words = {label: words_in(label) for label in set(labels)}
    are_numbered = 2 * sum(bool(_NUMBERED.fullmatch(label)) for label in words) >= len(words)
    count = sheet.drop(
        own & _OR_IN_SUMMARIES if are_numbered else own & _SUMMARIES and own <= _OR_IN_SUMMARIES
        for own in (words[label] for label in labels)
    )
    for line, label in zip(sheet.rows, sheet.labels(column), strict=True):
        if are_numbered and numbers.is_text(label) and not re.search("[0-9]", label):
            raise InputError(
                f"line {line} is labelled {label!r}, among numbered rows. Delete it if it sums them up, "
                "or else give it a number"
            )
    return count


def _left_out(dropped: dict[str, int]) -> list[str]:
    return [f"Any row that {why} is left out ({count} in all)." for why, count in dropped.items() if count]


def _keep_ended_runs(sheet: Sheet, asked: Columns, arm: int) -> list[str]:
    """Drops the rows that are not the last word on a run. Returns a warning for each kind."""
    seed, task = _labels(sheet, asked)
    parents, ids = set(sheet.labels(sheet.find("mlflow.parentRunId"))), sheet.find("run_id")
    of_no_arm = (
        run and (run in parents or not name) for run, name in zip(*map(sheet.labels, (ids, arm)), strict=True)
    )
    count = sheet.drop(of_no_arm) + _drop_summaries(sheet, seed)
    rows_of = Counter(sheet.labels(arm))
    count += sheet.drop(name in _SUMMARIES and rows_of[name] == 1 for name in sheet.labels(arm))
    dropped = {
        _SUMS_UP: count,
        "has not ended": sheet.drop(state in _UNFINISHED for state in _states(sheet)),
    }
    runs = list(zip(*map(sheet.labels, (seed, arm, task)), strict=True))
    failed = [state in _FAILED for state in _states(sheet)]
    finished = {run for run, has_failed in zip(runs, failed, strict=True) if run[0] and not has_failed}
    dropped["failed and was run again"] = sheet.drop(
        has_failed and run in finished for run, has_failed in zip(runs, failed, strict=True)
    )
    return _left_out(dropped)


def _refuse_differences(arms: list[str], baselines: set[str]) -> None:
    """A column such as "Gain (%)" or "new - old" would be judged as an arm that scores about zero."""
    pairs = (pair for arm in arms for name in baselines for pair in permutations((arm, name)))
    formulas = {name_key("-".join(pair)).replace(" ", "") for pair in pairs}
    for title in (arm for arm in arms if arm not in baselines):
        words = words_in(re.sub("[\N{GREEK CAPITAL LETTER DELTA}\N{INCREMENT}]", " delta ", title))
        parts = re.split("[()]", name_key(title).replace("\N{MINUS SIGN}", "-").replace(" ", ""))
        if formulas.intersection(parts) or (words & _DIFFERENCES and words <= _OR_IN_DIFFERENCES):
            raise InputError(
                f"the column {title!r} seems to compare arms. Delete it, or if it is an arm, rename it"
            )


def _by_column(sheet: Sheet, asked: Columns) -> Scores:
    """Turns a table with a column for each arm into one with a row for each run. Its rows are the pairs."""
    if asked.guards:
        raise InputError("a guard needs a row for each run, with a column for each metric")
    seed, task = _labels(sheet, asked)
    others = [
        i
        for i, title in enumerate(sheet.titles)
        if i not in (seed, task) and not _INDEX.fullmatch(name_key(title))
    ]
    named = set(map(clean_name, asked.baselines))
    warnings = _left_out({_SUMS_UP: _drop_summaries(sheet, seed or 0)})
    counting = [[str(first + place) for place in range(len(sheet.rows))] for first in (0, 1)]
    is_label = {"run", "trial", "repeat", "id", "question", "example", *_TASKS}
    labels = [
        index
        for index in others
        if sheet.titles[index] not in named
        and (
            name_key(sheet.titles[index]) in is_label
            or (index == others[0] and sheet.labels(index) in counting)
            or (not sheet.has_numbers(index) and any(map(numbers.is_text, sheet.cells(index))))
        )
    ]
    arms, kept = (
        [index for index in others if index not in labels],
        [i for i in (seed, task, *labels) if i is not None],
    )
    _refuse_differences([sheet.titles[index] for index in arms], named)
    if len(arms) * len(sheet.rows) > MAX_SCORES:
        raise InputError(f"it has over {MAX_SCORES:,} scores")
    rows: list[tuple[int, list[str]]] = []
    for arm in arms:
        sheet.scores(arm)  # so that a fault is named with its line
        cells = sheet.cells(arm)
        filled = max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)
        # A column that ends early has fewer runs. Beside a label, one empty cell is more likely a failure.
        if task is None and len(cells) - filled > bool(kept):
            del cells[filled:]
        sheet.column(sheet.titles[arm])
        for (line, row), cell in zip(sheet.rows.items(), cells or [""] * len(sheet.rows), strict=False):
            rows.append((line, [sheet.titles[arm], cell, *(row[i] if i < len(row) else "" for i in kept)]))
    titles = ["", asked.metric or UNNAMED, *(sheet.titles[index] for index in kept)]
    long = Sheet(titles, dict(enumerate(row for _, row in rows)), sheet.delimiter, sheet.decimal)
    scores = _by_row(
        long,
        Columns(asked.baselines, titles[1], seed=asked.seed, task=asked.task, pool=asked.pool),
        0,
        [line for line, _ in rows],
    )
    lists = [[trial["metrics"][scores.metric] or 0 for trial in trials] for trials in scores.trials.values()]
    were_sorted = all(len(set(each)) > 3 and each in (sorted(each), sorted(each)[::-1]) for each in lists)
    if not scores.can_be_paired and not were_sorted and len(set(map(len, lists))) == 1:
        scores.can_be_paired, scores.paired_by_row = True, True
    return replace(scores, warnings=warnings + scores.warnings)


def _by_row(sheet: Sheet, asked: Columns, arm: int, lines: list[int] | None = None) -> Scores:
    seed, task = _labels(sheet, asked)
    lines, titles = lines or list(sheet.rows), sheet.titles
    others = [
        i
        for i, title in enumerate(titles)
        if i not in (arm, seed, task) and not _INDEX.fullmatch(name_key(title))
    ]
    settings = [
        i
        for i in others
        if name_key(titles[i]).startswith(("params.", "tags.")) or words_in(titles[i]) & _BOOKKEEPING
    ]
    pooled = set(map(sheet.column, asked.pool))
    numeric = [index for index in others if index not in (*settings, *pooled) and sheet.has_numbers(index)]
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
    known = [i for i in numeric if direction_of(titles[i]) or name_key(titles[i]).startswith("metrics.")]
    for index in [i for i in known if i not in (metric, *guards.values())][:_MOST_OTHER_METRICS]:
        with suppress(InputError):  # it is only shown
            measured[titles[index]] = sheet.scores(index)
    for place, state in enumerate(_states(sheet)):
        for each in measured.values() if state in _FAILED else ():
            each[place] = None  # what it logged before it died is not its score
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

    unused = [
        i
        for i in others
        if i not in (metric, *guards.values(), *known, *pooled) and not _is_bookkeeping(sheet, i)
    ]
    seed, warnings = _check_pooling(sheet, groups, unused, seed)
    labels = list(map(numbers.read_seed, sheet.cells(seed))) if seed is not None else []
    pooled_values = list(zip(*map(sheet.labels, [None, *pooled]), strict=True))
    trials = {}
    for key, places in groups.items():
        seeds: Sequence[Seed] = [labels[place] for place in places] if labels else range(len(places))
        by_seed: dict[Seed, list[int]] = defaultdict(list)
        for label, place in zip(seeds, places, strict=True):
            by_seed[label].append(place)
        for label, own in by_seed.items():
            where = " and ".join(str(lines[place]) for place in own[:2])
            if label == "":
                raise InputError(f"line {where} has no seed")
            if len({pooled_values[place] for place in own}) < len(own):
                raise InputError(f"seed {label} of {key[0]!r} is repeated, on lines {where}")
        trials[key] = [
            TrialResult(
                seed=label, metrics={name: _mean([each[i] for i in own]) for name, each in measured.items()}
            )
            for label, own in sorted(by_seed.items(), key=lambda item: (isinstance(item[0], str), item[0]))
        ]
    in_percent = any("%" in cell for cell in sheet.cells(metric))
    return Scores(
        titles[metric], trials, bool(labels), in_percent, "" if task is None else titles[task], warnings
    )


def _mean(scores: list[Json]) -> float | None:
    """Of rows that share a seed, such as its folds: they are not independent runs."""
    return None if None in scores else statistics.fmean(scores)


def _is_bookkeeping(sheet: Sheet, column: int) -> bool:
    """Such as a run's id, but not an environment's."""
    words = words_in(sheet.titles[column])
    names_tasks = words & _TASKS and len(set(sheet.cells(column))) < len(sheet.rows)
    return bool(words & _BOOKKEEPING) and not names_tasks


def _check_pooling(
    sheet: Sheet, groups: dict[tuple[str, str | None], list[int]], unused: list[int], seed: int | None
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
        is_tuned = varies and bool(words_in(title) & _TUNED)
        if seed is None and varies and once_each and not is_tuned and 2 * len(shared) > max(map(len, counts)):
            seed = index
            warnings.append(f"The runs are matched by the column {title!r}, as if its values were seeds.")
        elif names_tasks or is_tuned or (varies and alike and all(min(each.values()) > 1 for each in counts)):
            raise InputError(
                f"the rows differ in {title!r}, so they cannot be pooled. For a verdict on each of its "
                f"values and one overall, add --task-column {shlex.quote(title)}. If it is only chance, add "
                f"--pool {shlex.quote(title)}"
            )
        elif varies and (
            name_key(title).startswith(("params.", "config.")) or 2 * len(set(cells)) <= len(cells)
            if sheet.has_numbers(index)
            else not once_each
        ):
            warnings.append(
                f"An arm's rows differ in {title!r}, and are pooled. If that is more than chance, use "
                "--task-column."
            )
    return seed, warnings
